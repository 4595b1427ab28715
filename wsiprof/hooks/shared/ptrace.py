"""Letting the recorder read this process's stacks."""

import functools
import os
from collections.abc import Callable

TRACER_VARIABLE = "WSIPROF_RECORDER"
_PR_SET_PTRACER = 0x59616D61


@functools.cache
def _prctl() -> Callable[..., int]:
    """Kept, so that each forked worker finds it ready."""
    import ctypes

    function = ctypes.CDLL(None).prctl
    function.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
    return function


def allow_stack_dumps(recorder: int = 0) -> None:
    """Yama lets only ancestors read a process, and py-spy is the recorder's child, not ours."""
    if recorder := recorder or int(os.environ.get(TRACER_VARIABLE, 0)):
        _prctl()(_PR_SET_PTRACER, recorder, 0, 0, 0)
