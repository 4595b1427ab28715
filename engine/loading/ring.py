"""Batch buffers in memory that the workers share with the loop.

It is an anonymous memory file, so the size of /dev/shm does not matter and no crash can leave a
segment behind.
"""

import math
import mmap
import os
import struct
import time
from collections.abc import Callable, Sequence, Sized
from typing import Any, Protocol

import numpy as np

from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Pixels
from wsiprof.errors import InputError
from wsiprof.hooks.shared import meter
from wsiprof.system.cgroup import usable_memory
from wsiprof.units import GIB, MIB, SECOND

BUDGET_BYTES = 1280 * MIB
MIN_BUFFERS = 6
MAX_BUFFERS = 4096
_STAT_BLOCK = 512


def batch_bytes(batch_size: int, size: int) -> int:
    return batch_size * size * size * 3


def budget(batch_size: int, tile_size: int, usual: int = BUDGET_BYTES) -> int:
    """The most that a ring may take. It grows only for batches that the user made very large."""
    return max(usual, MIN_BUFFERS * batch_bytes(batch_size, tile_size))


def fit_batches(budget_bytes: int, batch_size: int, read_size: int) -> tuple[int, int]:
    """The batch size and the number of buffers that the budget allows at this read size."""
    batch_size = max(1, min(batch_size, budget_bytes // MIN_BUFFERS // batch_bytes(1, read_size)))
    buffers = budget_bytes // batch_bytes(batch_size, read_size)
    return batch_size, max(1, min(MAX_BUFFERS, buffers))


def default_prefetch(plan: ReadPlan, workers: int) -> int:
    """Enough batches for each worker to have a job in hand, and to go on past a slow one."""
    tiles_per_job = len(plan.job_of_tile) / max(1, len(plan.job_batches))
    return math.ceil(1.75 * workers * tiles_per_job / plan.batch_size) + 2


class Buffers(Protocol):
    """Bytes that are divided into batches: a `Ring`, or its like on a GPU."""

    @property
    def memory(self) -> Sized: ...

    def buffer(self, offset: int, batch_size: int, size: int) -> Any: ...


class Ring:
    def __init__(self, fd: int, eager: bool | None = None) -> None:
        self.fd = fd
        if eager is None:  # A worker does as the ring's maker did.
            eager = (status := os.fstat(fd)).st_blocks * _STAT_BLOCK >= status.st_size
        # Mapping every page now spares each process a fault on each page during the run.
        mapping = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | (mmap.MAP_POPULATE if eager else 0))
        self.memory = np.frombuffer(mapping, np.uint8)

    @classmethod
    def create(cls, size: int, eager: bool = True) -> "Ring":
        """Unless it is `eager`, it takes memory only as its buffers are first used."""
        if size > usable_memory() // 2:
            raise InputError(
                f"the batch buffers would take {size / GIB:,.0f} GiB, over half of this machine's"
                " or this job's memory; lower the batch size"
            )
        fd = os.memfd_create("wsiprof-ring")
        os.ftruncate(fd, size)
        return cls(fd, eager)

    def buffer(self, offset: int, batch_size: int, size: int) -> Pixels:
        return self.memory[offset : offset + batch_bytes(batch_size, size)].reshape(
            -1, size, size, 3
        )

    def close(self) -> None:
        os.close(self.fd)


# A flag, then an offset. The flag is written last and read first, so no offset is seen half done.
_ENTRY = struct.Struct("=?q")
_POLL_SECONDS = (0.0005, 0.01)
_PARENT = os.getppid()


def pending_offset(plan_bytes: int, batch: int) -> int:
    """What a ticket holds in place of this batch's offset: where to look for it, negated."""
    return -(plan_bytes + batch * _ENTRY.size)


def assign(plan_fd: int, pending: int, offset: int) -> None:
    os.pwrite(plan_fd, _ENTRY.pack(False, offset), -pending)
    os.pwrite(plan_fd, b"\1", -pending)


class JobBuffers(Sequence[Any]):
    """Waits for pending buffers when the first is used. `waiting` has what that cost."""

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
