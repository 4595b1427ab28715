"""How much of one file is in the page cache, and putting it in or out. No other file is touched."""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from wsiprof.inputs.slide_files import MANY_FILES
from wsiprof.units import MIB, percent

# More than this left in the cache means that dropping did not work.
_DROPPED = 0.1


def _has_companions(path: str) -> bool:
    return path.lower().endswith(MANY_FILES)


def residency(path: str) -> float | None:
    """None where it cannot be checked: of a file that is not ours, the kernel says 100%."""
    if _has_companions(path):
        return None
    with suppress(OSError, ValueError), Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid() and not os.access(path, os.W_OK):
            return None
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            pointers = ctypes.c_void_p(address), ctypes.c_void_p(pages.ctypes.data)
            if not ctypes.CDLL(None).mincore(
                pointers[0], ctypes.c_size_t(len(mapping)), pointers[1]
            ):
                return float((pages & 1).mean())
    return None


def warm(path: str) -> None:
    buffer = bytearray(8 * MIB)
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def drop(path: str) -> str | None:
    """Returns a plain word if that had no effect, or cannot be checked."""
    if _has_companions(path):
        return "the slide was not dropped from the page cache, as its pixels are in other files"
    with suppress(OSError), Path(path).open("rb") as file:
        with suppress(OSError):
            os.fdatasync(file.fileno())  # Pages that are not yet on disk would stay.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (left := residency(path)) is None:
        return (
            "whether the slide was dropped from the page cache cannot be checked, as you neither"
            " own it nor may write to it"
        )
    if left > _DROPPED:
        return (
            f"dropping the slide had no effect: {percent(left)} stays in the page cache, as on"
            " tmpfs or where it is mapped"
        )
    return None
