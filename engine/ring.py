"""Batch buffers in memory that the workers share with the loop.

It is an anonymous memory file, so the size of /dev/shm does not matter and no crash can leave a
segment behind.
"""

import math
import mmap
import os
from collections.abc import Sized
from typing import Any, Protocol

import numpy as np

from wsiprof.cgroup import usable_memory
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides import Pixels
from wsiprof.errors import InputError
from wsiprof.units import GIB, MIB

BUDGET_BYTES = 1280 * MIB
MIN_BUFFERS = 6
MAX_BUFFERS = 4096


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
    def __init__(self, fd: int) -> None:
        self.fd = fd
        # Mapping every page now spares each process a fault on each page during the run.
        mapping = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = np.frombuffer(mapping, np.uint8)

    @classmethod
    def create(cls, size: int) -> "Ring":
        if size > usable_memory() // 2:
            raise InputError(
                f"the batch buffers would take {size / GIB:,.0f} GiB, over half of this machine's"
                " or this job's memory; lower the batch size"
            )
        fd = os.memfd_create("wsiprof-ring")
        os.ftruncate(fd, size)
        return cls(fd)

    def buffer(self, offset: int, batch_size: int, size: int) -> Pixels:
        return self.memory[offset : offset + batch_bytes(batch_size, size)].reshape(
            -1, size, size, 3
        )

    def close(self) -> None:
        os.close(self.fd)
