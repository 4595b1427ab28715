"""The time that Python's garbage collector takes."""

from __future__ import annotations

import gc
import os
import time
from collections import deque
from functools import partial

_starts: deque[int] = deque(maxlen=100_000)
_stops: deque[int] = deque(maxlen=100_000)


def _noting_time_in(times: deque[int]) -> property:
    return property(partial(next, map(times.append, iter(time.monotonic_ns, None))))


class _Phases:
    start, stop = _noting_time_in(_starts), _noting_time_in(_stops)


def install() -> None:
    """The collector calls this with its phase, and reading that attribute notes the time.

    No Python code runs. If any did, a Ctrl-C during a collection would be raised there, and the
    collector would swallow it.
    """
    gc.callbacks.append(partial(getattr, _Phases()))
    os.register_at_fork(after_in_child=take_ns)


def take_ns() -> int:
    """The time since this was last called."""
    spent = 0
    try:
        while _stops:
            spent += _stops.popleft() - _starts.popleft()
    except IndexError:  # Another thread took the last.
        pass
    return max(0, spent)
