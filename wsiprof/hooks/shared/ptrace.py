"""Letting the recorder read this process's stacks."""

import os

TRACER_VARIABLE = "WSIPROF_RECORDER"
_PR_SET_PTRACER = 0x59616D61


def allow_stack_dumps(recorder: int = 0) -> None:
    """Yama lets only ancestors read a process, and py-spy is the recorder's child, not ours."""
    if recorder := recorder or int(os.environ.get(TRACER_VARIABLE, 0)):
        import ctypes

        arguments = map(ctypes.c_ulong, (recorder, 0, 0, 0))
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *arguments)
