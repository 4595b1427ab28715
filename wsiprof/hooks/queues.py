"""The waits of a loop that is fed by threads or processes of the script's own making."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from . import channel
from .guard import Hook
from .loop import LOOP

HOOK = Hook("queues")
#: A module, a class and its method that waits, with a test of whether it would return at once.
_WAITS: list[tuple[str, str, str, Callable[[Any], object]]] = [
    ("queue", "Queue", "get", lambda queue: queue.qsize()),
    ("concurrent.futures._base", "Future", "result", lambda future: future.done()),
    ("multiprocessing.queues", "Queue", "get", lambda _: False),
    ("multiprocessing.pool", "ApplyResult", "get", lambda result: result.ready()),
    ("multiprocessing.pool", "IMapIterator", "__next__", lambda results: results._items),
]


def install() -> None:
    """Called at each pass that such input fed. Other scripts' queues are never touched."""
    for wait in [wait for wait in _WAITS if wait[0] in sys.modules]:
        _WAITS.remove(wait)
        module, owner, method, is_ready = wait
        HOOK.patch(getattr(sys.modules[module], owner), method, partial(_begin, is_ready), _end)


def _begin(is_ready: Callable[[Any], object], args: tuple[Any, ...], _: object) -> int | None:
    # A turn's first wait marks the end of the work after the model, however short it is.
    if not LOOP.awaits_others() or (LOOP.has_waited and is_ready(args[0])):
        return None
    return LOOP.begin_wait(loose=True)


def _end(began: int, *_: object) -> None:
    channel.send("waited", t=channel.now(), start=began, queued=True)
