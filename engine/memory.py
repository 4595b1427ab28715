"""Dividing the memory that reading may take between the workers and the ring."""

import math
from dataclasses import dataclass

from wsiprof.cgroup import usable_memory
from wsiprof.engine.ring import BUDGET_BYTES, MIN_BUFFERS
from wsiprof.units import GIB, MIB, size

READING_BYTES = 2 * GIB
# The loop, the planner at its peak, two slides' plans and the libraries that all of them map.
_FIXED_BYTES = 300 * MIB
_WORKER_BYTES = 26 * MIB
# Fewer workers are better than a ring too small for a row of tiles across a wide slide.
_RESERVED_BYTES = 512 * MIB
_LEAST_RING_BYTES = 128 * MIB


@dataclass(frozen=True)
class MemoryShare:
    workers: int
    ring_bytes: int
    notice: str | None = None


def divide_memory(
    workers: int, block: tuple[int, int] | None, batch_bytes: int, *, adjustable: bool
) -> MemoryShare:
    """Each worker holds one `block` decoded. If `adjustable`, large blocks get fewer workers."""
    limit = usable_memory()
    # The model and the page cache need the rest.
    allowed = min(READING_BYTES, limit // 3)
    room, block_bytes = allowed - _FIXED_BYTES, 3 * math.prod(block or (0, 0))
    if adjustable:
        each = _WORKER_BYTES + block_bytes
        reserved = max(
            min(_RESERVED_BYTES, room // 2), min(MIN_BUFFERS * batch_bytes, room * 2 // 3)
        )
        workers = min(workers, max(1, (room - reserved) // each))
        room -= workers * each
    ring_bytes = min(BUDGET_BYTES, max(_LEAST_RING_BYTES, room))
    notice = None
    if allowed < READING_BYTES and ring_bytes < BUDGET_BYTES:
        notice = f"with only {size(limit)} of memory, batch buffers are held to {size(ring_bytes)}"
    return MemoryShare(workers, ring_bytes, notice)
