"""Buffers for a job that began before they were free.

A large block takes a tenth of a second to decode, and needs buffers only after that. Holding them
from the start would take as much memory again as the workers' blocks do. So the loop may send a job
early, and later write each buffer's offset past the end of the plan's memory file.
"""

import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from wsiprof.hooks import meter
from wsiprof.units import SECOND

# A flag, then an offset. The flag is written last and read first, so no offset is seen half done.
_ENTRY = struct.Struct("=?q")
_POLL_SECONDS = (0.0005, 0.01)
_PARENT = os.getppid()


def promise(plan_bytes: int, batch: int) -> int:
    """What a ticket holds in place of this batch's offset: where to look for it, negated."""
    return -(plan_bytes + batch * _ENTRY.size)


def keep_promise(plan_fd: int, promised: int, offset: int) -> None:
    os.pwrite(plan_fd, _ENTRY.pack(False, offset), -promised)
    os.pwrite(plan_fd, b"\1", -promised)


class JobBuffers(Sequence[Any]):
    """Waits for promised buffers when the first is used. `waiting` has what that cost."""

    def __init__(self, offsets: list[int], plan_fd: int, view: Callable[[int], Any]) -> None:
        self._offsets = offsets
        self._plan_fd = plan_fd
        self._view = view
        self._buffers: list[Any] = []
        self.held_ns = 0
        self.waiting: dict[str, int | None] = {}

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: Any) -> Any:
        return (self._buffers or self.claim())[number]

    def claim(self) -> list[Any]:
        if not self._buffers:
            offsets = self._offsets if min(self._offsets) >= 0 else self._wait()
            self._buffers = list(map(self._view, offsets))
        return self._buffers

    def _wait(self) -> list[int]:
        began, before = time.monotonic_ns(), meter.read()
        while min(offsets := list(map(self._look_up, self._offsets))) < 0:
            if os.getppid() != _PARENT:
                os._exit(1)
            waited = (time.monotonic_ns() - began) / SECOND
            time.sleep(min(max(waited / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1]))
        self.held_ns, self.waiting = time.monotonic_ns() - began, meter.since(before)
        return offsets

    def _look_up(self, offset: int) -> int:
        if offset >= 0 or os.pread(self._plan_fd, 1, -offset) != b"\1":
            return offset
        return int(_ENTRY.unpack(os.pread(self._plan_fd, _ENTRY.size, -offset))[1])
