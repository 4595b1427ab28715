"""Wrapping other people's functions so that nothing we do can reach them."""

from __future__ import annotations

import functools
import signal
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import channel


class Hook:
    """A group of measurements. At its first failure it is switched off, with one notice."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.on = True

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.on:
            return None
        try:
            return function(*arguments)
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        if _came_from_a_signal_handler(error):
            raise error
        self.on = False
        self.report_failure(f"{type(error).__name__}: {str(error)[:200]}")

    def report_failure(self, reason: str) -> None:
        channel.send("hook_failed", t=channel.now(), subject=self._subject, reason=reason)

    def wrap(
        self,
        original: Callable[..., Any],
        before: Callable[[tuple[Any, ...], dict[str, Any]], Any],
        after: Callable[[Any, Any, BaseException | None], None],
        unless: Callable[[], bool] = bool,
    ) -> Callable[..., Any]:
        """`before` sees the arguments. Unless it returns None, `after` gets that and the end.

        While `unless` is true nothing else is run, so that torch.compile sees none of it.
        """

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if unless():
                return original(*args, **kwargs)
            token = self.call(before, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if token is not None:
                    self.call(after, token, None, error)
                hide_frame(error)
                raise
            if token is not None:
                self.call(after, token, result, None)
            return result

        return wrapper

    def patch(self, owner: Any, name: str, before: Any, after: Any, unless: Any = bool) -> None:
        original = getattr(owner, name)
        wrapper = self.wrap(original, before, after, unless)
        setattr(owner, name, wrapper)
        # Pickle looks a function up where it was defined, and must find the same one there.
        home = sys.modules.get(original.__module__) if isinstance(owner, ModuleType) else None
        if getattr(home, name, None) is original:
            setattr(home, name, wrapper)


def hide_frame(error: BaseException) -> None:
    """Take the frame that caught this out of its traceback, which is the script's to print."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


def _came_from_a_signal_handler(error: Exception) -> bool:
    """A script's handler can run in the middle of a hook, and what it raises is the script's."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
