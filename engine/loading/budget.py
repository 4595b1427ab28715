"""Dividing the memory that reading may take between the workers and the ring."""

import math
from dataclasses import dataclass

from wsiprof.engine.loading.ring import BUDGET_BYTES, MIN_BUFFERS, batch_bytes
from wsiprof.hooks.shared.decode_model import OPENSLIDE_DEFAULT_CACHE
from wsiprof.system.cgroup import usable_cores, usable_memory
from wsiprof.units import GIB, MIB

READING_BYTES = 2 * GIB
# The loop, the planner with an overview, and the libraries that all of them map.
_FIXED_BYTES = 275 * MIB
# One slide's plan while the next is being made: for each tile, and each part of it in a block.
_TILE_BYTES, _PIECE_BYTES = 400, 250
_WORKER_BYTES = 26 * MIB
# Fewer workers are better than a ring too small for a row of tiles across a wide slide.
_RESERVED_BYTES = 512 * MIB
_LEAST_RING_BYTES = 128 * MIB


@dataclass(frozen=True)
class MemoryBudget:
    """Each worker holds `held_bytes` of decoded pixels. `limit` is set where memory is short."""

    workers: int
    ring_bytes: int
    held_bytes: int = 0
    limit: int | None = None


def held_bytes(block: tuple[int, int] | None, cache: int | None = None) -> int:
    """With no `block`, OpenSlide reads, through a `cache` of that size or else its own."""
    return 3 * math.prod(block) if block else cache or OPENSLIDE_DEFAULT_CACHE


def divide_memory(
    workers: int,
    block: tuple[int, int] | None,
    tiles: int,
    size: int,
    batch_size: int,
    *,
    adjustable: bool,
    cache: int | None = None,
) -> MemoryBudget:
    """For `tiles` of `size` px. If `adjustable`, large blocks may get fewer workers."""
    limit = usable_memory()
    # The model and the page cache need the rest.
    allowed = min(READING_BYTES, limit // 3)
    pieces = math.prod(1 + size / side for side in block or ())
    planning = min(allowed // 3, round(tiles * (_TILE_BYTES + pieces * _PIECE_BYTES)))
    room = allowed - _FIXED_BYTES - planning
    held = held_bytes(block, cache)
    if adjustable:
        each = _WORKER_BYTES + held
        batches = MIN_BUFFERS * batch_bytes(batch_size, size)
        reserved = max(min(_RESERVED_BYTES, room // 2), min(batches, room * 2 // 3))
        workers = min(workers, max(1, (room - reserved) // each))
        room -= workers * each
    ring_bytes = min(BUDGET_BYTES, max(_LEAST_RING_BYTES, room))
    return MemoryBudget(workers, ring_bytes, held, limit if allowed < READING_BYTES else None)


MAX_DEFAULT_WORKERS = 16
# One thread prepares a batch of blocks while the other's is being decoded.
GPU_DECODE_THREADS = 2
GPU_BATCH_SIZE = 256
CPU_BATCH_SIZE = 16
SAMPLED_BATCHES = 16


def default_workers(model_device: str, sharing: int = 1) -> int:
    """Reader processes for a model on "cuda" or "cpu", or for "none". Engines share the cores."""
    cores = usable_cores() // sharing
    # A GPU's loop needs one core. A model on the CPU needs nearly all of them, and few tiles.
    share = {"none": cores, "cuda": cores - 1, "cpu": cores // 4}[model_device]
    return max(1, min(MAX_DEFAULT_WORKERS, share))


def default_batch_size(model_device: str) -> int:
    return CPU_BATCH_SIZE if model_device == "cpu" else GPU_BATCH_SIZE
