"""What every Python of the command does from its start: it says so, and times its imports.

Like `channel`, this imports nothing that Python has not already loaded.
"""

import _thread
import sys

from . import channel
from .shared.ptrace import allow_stack_dumps

_LEAST_NS = 1_000_000
#: For each thread that is importing, its outermost import and when that began.
_importing: "dict[int, tuple[object, int]]" = {}


def begin() -> None:
    channel.send("python_started", t=channel.now())
    bootstrap = sys.modules["_frozen_importlib"]

    # An import holds this lock while it runs. Unlike a wrapper, the lock puts no frame of ours in
    # a traceback or a warning.
    class TimedLock(bootstrap._ModuleLockManager):  # type: ignore[name-defined, misc]
        def __enter__(self) -> None:
            super().__enter__()
            _importing.setdefault(_thread.get_ident(), (self, channel.now()))

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            outermost, began = _importing.get(_thread.get_ident(), (None, 0))
            if outermost is self:
                del _importing[_thread.get_ident()]
                if channel.now() - began >= _LEAST_NS:
                    channel.send("part", t=channel.now(), start=began, name="imports")

    vars(bootstrap)["_ModuleLockManager"] = TimedLock


def hook(ctypes: object) -> None:
    """Letting py-spy in takes ctypes, which the script has now imported."""
    allow_stack_dumps()
    channel.send("traceable", t=channel.now())
