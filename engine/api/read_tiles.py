"""The engine's reader, for use in other people's loops."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from wsiprof.engine.api.copy_pool import CopyPool
from wsiprof.engine.api.idle_workers import IDLE_WORKERS
from wsiprof.engine.api.reporting import Report, unwatched
from wsiprof.engine.loading import ring
from wsiprof.engine.loading.budget import default_workers, divide_memory
from wsiprof.engine.loading.stream import Stream, batches_of, plan_stream
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.supertiles import with_supertiles
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.scale import MAX_READ_SIZE
from wsiprof.errors import InputError, ReadError, first_line
from wsiprof.inputs.slide_files import files_of
from wsiprof.settings import MAX_WORKERS

# Less than this is read sooner than worker processes can start.
_INLINE_PIXELS = 1 << 26
_REMEMBERED_SLIDES = 4


def read_tiles(
    slide: str | os.PathLike[str],
    coords: ArrayLike,
    size: int,
    *,
    level: int = 0,
    batch_size: int = 256,
    workers: int | None = None,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield `(indices, tiles)` for every coordinate, in whatever order is fastest.

    `coords` is (N, 2): each tile's top-left x and y at level 0. `size` is in pixels of `level`.
    `indices` are rows of `coords`, and `tiles` is a uint8 (B, size, size, 3) tensor that the caller
    may keep. `workers` is the number of reader processes; 0 reads in the caller. They stay
    for half a minute after the last tile, so that the next call need not start them again.

    Raises `InputError` at once for bad arguments, and `ReadError` on reaching a damaged block.
    """
    _check_range("size", size, 1, MAX_READ_SIZE)
    _check_range("batch_size", batch_size, 1, 1 << 30)
    _check_range("workers", 0 if workers is None else workers, 0, MAX_WORKERS)
    if not isinstance(slide, str | os.PathLike):
        raise InputError(f"slide must be a path, not {type(slide).__name__}")
    points = _as_points(coords)

    # Kept workers do not follow the caller to another folder.
    path = os.fspath(Path(slide).absolute())
    header = _header(path, stamp := _stamp(path))
    read_level = header.level(level)
    origins = read_level.snap(points)
    index, refusal = _index(header, read_level, stamp)
    for notice in header.notices:
        warnings.warn(notice, stacklevel=2)
    if refusal:
        warnings.warn(
            f"OpenSlide reads {header.name}, not the fast reader: {refusal}", stacklevel=2
        )
    source = Source(header.path, read_level, int(size), index.format if index else None)
    if index is None:
        source = with_supertiles(source)
    batch_size = max(1, min(int(batch_size), len(origins)))
    budget = divide_memory(
        default_workers("none") if workers is None else int(workers),
        read_level.block if index else None,
        *(len(origins), size, batch_size),
        adjustable=workers is None,
        cache=source.cache_bytes,
    )
    room, wanted = ring.budget(batch_size, size, budget.ring_bytes), budget.workers
    stream = plan_stream(
        source, index, origins, batch_size=batch_size, workers=wanted, ring_bytes=room
    )
    plan = stream.plan
    if workers is None and plan.blocks_decoded is not None and read_level.block:
        is_little = plan.blocks_decoded * math.prod(read_level.block) <= _INLINE_PIXELS
        wanted = 0 if is_little else wanted
    report = Report(header, source, plan, origins)
    return _tiles(header.name, stream, min(wanted, len(plan.job_batches)), report)


def _stamp(path: str) -> object:
    """Changes when any of its files does. `read_header` explains a file that is not there."""
    with suppress(OSError):
        statuses = (file.stat() for file in files_of(path))
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses)
    return None


@lru_cache(_REMEMBERED_SLIDES)
def _header(path: str, stamp: object) -> SlideHeader:
    with unwatched():
        return read_header(path)


@lru_cache(_REMEMBERED_SLIDES)
def _index(
    header: SlideHeader, level: Level, stamp: object
) -> tuple[BlockIndex | None, str | None]:
    """The index, or why the blocks reader cannot serve the level."""
    try:
        with unwatched():
            return verified_block_index(header, level), None
    except UnsupportedLayoutError as refusal:
        return None, str(refusal)


def _as_points(coords: ArrayLike) -> NDArray[np.number]:
    try:
        points = np.asarray(coords)
    except (ValueError, TypeError) as error:
        raise InputError(f"coords must be (N, 2) numbers: {first_line(error)}") from None
    if points.size == 0:
        return np.empty((0, 2), np.int64)
    if points.shape[1:] != (2,) or points.dtype.kind not in "iuf" or not np.isfinite(points).all():
        raise InputError(f"coords must be (N, 2) finite numbers, not {points.shape} {points.dtype}")
    return points


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def _tiles(
    name: str, stream: Stream, workers: int, report: Report
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if not (plan := stream.plan).batches:
        return
    report.begin()
    prefetch = ring.default_prefetch(plan, workers)
    worker_set = IDLE_WORKERS.acquire(workers, stream.ring_bytes(prefetch), report.emit)
    loader, copies = worker_set.loader, CopyPool()
    try:
        report.started()
        loader.prefetch = prefetch
        batches = batches_of(loader, plan)
        for _ in plan.batches:
            report.waiting()
            with unwatched():
                batch = next(batches)
            for row, reason in batch.failed.items():
                raise ReadError(
                    f"cannot read row {batch.indices[row]} of coords in {name}: {reason}"
                )
            tiles = torch.from_numpy(copies.copy(batch.pixels))
            loader.release(batch)
            loader.pump()
            report.delivered(len(tiles))
            yield torch.from_numpy(batch.indices.copy()), tiles
    except BaseException:
        worker_set.close()
        raise
    IDLE_WORKERS.release(worker_set)
    report.ended()
