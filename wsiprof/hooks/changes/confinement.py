"""Has the kernel keep this process from changing files and shared memory, for good.

Python's own guards would miss what native code does, as in `torch.save` or `cv2.imwrite`.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import signal
import struct
from collections.abc import Callable

# By machine: the calls that open a file, each with the place of its flags, and those that make,
# rename, cut or remove one.
_CALLS = {
    "x86_64": ({2: 1, 257: 2}, (76, *range(82, 89), 258, *range(263, 267), 316)),
    "aarch64": ({56: 2}, (*range(34, 39), 45, 276)),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_TRAP, _ALLOW = 0x0003_0000, 0x7FFF_0000
_FIRST_ARGUMENT = 16
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_Word = ctypes.c_ulong


def confine(on_new_file: Callable[..., None]) -> None:
    """Writing to a file then fails, and writing to shared memory ends the process quietly."""
    libc = ctypes.CDLL(None, use_errno=True)
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    libc.signal(signal.SIGSEGV, libc._exit)
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split()[0] for line in maps if line.split()[1] == b"rw-s"]
    for span in shared:
        start, end = (int(address, 16) for address in span.split(b"-"))
        libc.mprotect(_Word(start), _Word(end - start), mmap.PROT_READ)
    signal.signal(signal.SIGSYS, on_new_file)
    steps = _filter(*_CALLS[os.uname().machine])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(_Word, (1, 0, 0, 0)))
    if libc.prctl(_SET_SECCOMP, _Word(_FILTER), program, _Word(0), _Word(0)):
        raise OSError(ctypes.get_errno(), "seccomp is refused")


def _filter(opening: dict[int, int], changing: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """For seccomp. A step is an operation, how far to jump if so and if not, and a value."""
    trap, allow, steps = (_RETURN, 0, 0, _TRAP), (_RETURN, 0, 0, _ALLOW), [(_LOAD, 0, 0, 0)]
    for call in changing:
        steps += [(_IF_EQUAL, 0, 1, call), trap]
    for call, place in opening.items():
        steps += [(_IF_EQUAL, 0, 4, call), (_LOAD, 0, 0, _FIRST_ARGUMENT + 8 * place)]
        steps += [(_IF_ANY_BIT, 0, 1, os.O_CREAT | os.O_TRUNC), trap, allow]
    return [*steps, allow]
