"""Finds out from the job's source whether pinning its batches could change what it does.

A copy from pinned memory need not wait, so the loop could change a batch before the GPU has it.
And the thread that pins uses CUDA, which spoils the capture of a graph.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType

from .fingerprints import is_installed

_HAZARDS = {
    "copies without waiting": re.compile(
        rb"non_blocking|\.(to|cuda|copy_|type)\((?:[^()=]|\([^()]*\))*,\s*True\b"
    ),
    "may capture a CUDA graph": re.compile(
        rb"(?i)cuda[._]?graph|graphed_callables|begin_?capture|capture_begin"
        rb"|from torch\.cuda import[^\n]*graph"
    ),
}
# These are on the way to any loop, and do neither for it.
_PASSED_OVER = ("torch", "wsiprof", __name__.partition(".")[0])


def pinning_hazard() -> str | None:
    return next(filter(None, map(_hazard_in, dict.fromkeys(_sources()))), None)


def _sources() -> Iterator[str]:
    """The files of the loop and its callers, and of every module that is not installed."""
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if not (_is_passed_over(frame.f_globals.get("__name__")) or path.startswith("<frozen ")):
            yield path
        frame = frame.f_back
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not _is_passed_over(name):
            # Any other way of asking would load a lazy module.
            path = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and path.endswith(".py") and not is_installed(path):
                yield path


def _is_passed_over(module: object) -> bool:
    return str(module).partition(".")[0] in _PASSED_OVER


@functools.cache
def _hazard_in(path: str) -> str | None:
    name = os.path.basename(path)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError:
        return f"the job's code in {name} cannot be read, and may copy without waiting"
    found = (hazard for hazard, words in _HAZARDS.items() if words.search(source))
    return next((f"{name} {hazard}, which pinning could upset" for hazard in found), None)
