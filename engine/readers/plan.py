"""Turning coordinates into jobs for the workers and batches for the model.

A batch holds a buffer from the first job that writes to it until the model has taken it. Tiles
are grouped so that few batches are open at once, which is what bounds memory.
"""

import math
import pickle
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from wsiprof.engine.readers.job import Job, Source
from wsiprof.engine.readers.supertiles import supertile_shape
from wsiprof.engine.slides.block_file import byte_ranges
from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.header import Ints
from wsiprof.errors import InputError

# About 25 ms of decoding: long enough to hide a job's overhead, short enough to share out well.
_JOB_PIXELS = 1 << 22
_MAX_JOB_BLOCKS = 256
# A GPU takes nearly as long over a few JPEG 2000 blocks as over a thousand.
_GPU_JOB_PIXELS, _MAX_GPU_JOB_BLOCKS = 1 << 26, 4096
# A region can take 100 ms or more, and its cost should reach the screen within seconds.
_MAX_JOB_REGIONS = 16


@dataclass(frozen=True)
class ReadPlan:
    """Jobs to run and batches to hand over, both in order.

    `batches` holds each batch's rows of the coordinates. `job_batches` lists the batches that
    each job writes to. Jobs are kept pickled, end to end, so the loop passes them on unread.
    `job_of_tile` is the job that completes each tile.
    """

    size: int
    batch_size: int
    batches: list[Ints]
    job_batches: list[list[int]]
    job_bytes: bytes
    job_offsets: list[int]
    job_of_tile: Ints
    peak_open_batches: int
    blocks_decoded: int | None
    on_gpu: bool = False

    @property
    def fullest_job(self) -> int:
        return int(np.bincount(self.job_of_tile).argmax())

    @property
    def one_block_a_job(self) -> bool:
        return self.blocks_decoded is not None and self.blocks_decoded <= len(self.job_batches)

    def job(self, number: int) -> Job:
        job: Job = pickle.loads(self.job_bytes[slice(*self.job_offsets[number : number + 2])])
        return job


@dataclass(frozen=True)
class _Part:
    """Tiles planned together. Each piece ties one tile to one group; groups are in job order."""

    batches: list[Ints]
    piece_tile: Ints
    piece_group: Ints
    groups_per_job: int
    blocks: Ints | None
    peak: int


def plan_reads(
    source: Source,
    index: BlockIndex | None,
    origins: Ints,
    *,
    batch_size: int,
    buffers: int,
    workers: int,
    gpu: bool = False,
) -> ReadPlan:
    """Plan `origins`, in pixels of the source's level, to fit in `buffers` batch buffers."""
    level = source.level
    _check_reader(source)
    # All tiles wholly outside the slide look alike, and distant ones would overflow block numbers.
    if not source.resamples:
        origins = np.clip(origins, -source.size, (level.width, level.height))
    if source.format:
        origins = origins + source.format.shift
    job_pixels, job_blocks = min(_JOB_PIXELS, batch_size * source.size**2), _MAX_JOB_BLOCKS
    if gpu:
        job_pixels = min(_GPU_JOB_PIXELS, buffers * batch_size * source.size**2 // 4)
        job_blocks = _MAX_GPU_JOB_BLOCKS
    job_blocks = min(job_blocks, job_pixels // math.prod(level.block or ()))
    parts: list[_Part] = []
    remaining = [np.arange(len(origins))] if len(origins) else []
    while remaining:
        tiles = remaining.pop()
        if index is None:
            part = _plan_regions(source, origins, tiles, batch_size, workers)
        else:
            part = _plan_blocks(source, index, origins, tiles, batch_size, workers, job_blocks)
        if part.peak < buffers or len(part.batches) == 1:
            parts.append(part)
        else:
            # Too dense for the buffers. Halves fit, at the cost of decoding their border twice.
            tiles = tiles[np.argsort(origins[tiles, 0], kind="stable")]
            middle = len(part.batches) // 2 * batch_size
            remaining += [tiles[middle:], tiles[:middle]]
    plan = _assemble(source, origins, parts, batch_size, lead=2 * max(1, workers))
    return replace(plan, on_gpu=gpu)


def _check_reader(source: Source) -> None:
    name, level = Path(source.path).name, source.level
    if source.format is None and level.needs_blocks:
        what = f"level {level.index} of {name}" if level.index else name
        raise InputError(
            f"OpenSlide cannot read {what} rightly; use --reader blocks, with none of OpenSlide's"
            " options"
        )


def touched_blocks(source: Source, origins: Ints) -> tuple[Ints, Ints, Ints]:
    """The column and row of each block in use, row by row; and each overlap's tile and block."""
    assert source.level.block is not None
    first = origins // source.level.block
    spans = (origins + source.size - 1) // source.level.block - first + 1
    counts = spans[:, 0] * spans[:, 1]
    tile = np.repeat(np.arange(len(origins)), counts)
    down, across = np.divmod(
        np.arange(len(tile)) - (counts.cumsum() - counts)[tile], spans[tile, 0]
    )
    corner = first.min(axis=0)
    columns, rows = first[tile, 0] + across - corner[0], first[tile, 1] + down - corner[1]
    stride = columns.max() + 1
    keys, block = np.unique(rows * stride + columns, return_inverse=True)
    return np.stack([keys % stride, keys // stride], axis=1) + corner, tile, block


def _plan_blocks(
    source: Source,
    index: BlockIndex,
    origins: Ints,
    tiles: Ints,
    batch_size: int,
    workers: int,
    job_blocks: int,
) -> _Part:
    assert source.level.block is not None
    places, piece_tile, piece_block = touched_blocks(source, origins[tiles])
    per_job = max(1, min(job_blocks, len(places) // max(1, workers)))
    starts = np.searchsorted(piece_tile, np.arange(len(tiles) + 1))
    first, last = piece_block[starts[:-1]], piece_block[starts[1:] - 1]

    # A tile that spans two block rows stays open for a whole row. Batching those apart keeps
    # them from holding every other batch of the row open too.
    by_completion = np.argsort(last, kind="stable")
    lingers = (places[first, 1] != places[last, 1])[by_completion]
    kinds = [by_completion[lingers], by_completion[~lingers]]
    whole = [len(kind) // batch_size * batch_size for kind in kinds]
    order = np.concatenate(
        [kind[:count] for kind, count in zip(kinds, whole, strict=True)]
        + [kind[count:] for kind, count in zip(kinds, whole, strict=True)]
    )
    batches, peak = _order_batches(order, first // per_job, last // per_job, batch_size)
    blocks = index.locate(places)
    return _Part([tiles[b] for b in batches], tiles[piece_tile], piece_block, per_job, blocks, peak)


def _plan_regions(
    source: Source, origins: Ints, tiles: Ints, batch_size: int, workers: int
) -> _Part:
    region = np.arange(len(tiles))
    if source.supertile > 1:
        edge = round(source.size * (source.level.downsample if source.resamples else 1))
        cells = (origins[tiles] // np.multiply(edge, supertile_shape(source)))[:, ::-1]
        region = np.unique(cells, axis=0, return_inverse=True)[1].reshape(-1)
    share = batch_size // max(1, workers) // source.supertile**2
    per_job = int(np.clip(share, 1, _MAX_JOB_REGIONS))
    job = region // per_job
    batches, peak = _order_batches(np.argsort(region, kind="stable"), job, job, batch_size)
    return _Part([tiles[batch] for batch in batches], tiles, region, per_job, None, peak)


def _order_batches(
    order: Ints, first_job: Ints, last_job: Ints, batch_size: int
) -> tuple[list[Ints], int]:
    """`order` cut into batches and sorted by completion, and the most that are open at once."""
    starts = np.arange(0, len(order), batch_size)
    opens = np.sort(np.minimum.reduceat(first_job[order], starts))
    closes = np.maximum.reduceat(last_job[order], starts)
    open_counts = np.arange(1, len(opens) + 1) - np.searchsorted(np.sort(closes), opens)
    by_completion = starts[np.argsort(closes, kind="stable")]
    return [order[start : start + batch_size] for start in by_completion], int(open_counts.max())


def _assemble(
    source: Source, origins: Ints, parts: list[_Part], batch_size: int, lead: int
) -> ReadPlan:
    """Each job announces the reads of the one that comes `lead` jobs after it."""
    batches = [batch for part in parts for batch in part.batches]
    batch_of, row_of, job_of = np.zeros((3, len(origins)), np.int64)
    for number, batch in enumerate(batches):
        batch_of[batch], row_of[batch] = number, np.arange(len(batch))

    first_job = 0
    for part in parts:
        jobs = first_job + part.piece_group // part.groups_per_job
        np.maximum.at(job_of, part.piece_tile, jobs)
        first_job = int(jobs.max()) + 1
    completed = np.bincount(job_of, minlength=first_job).tolist()

    pickled: list[bytes] = []
    job_batches = []
    for part in parts:
        order = np.argsort(part.piece_group, kind="stable")
        piece_tile, piece_group, step = (
            part.piece_tile[order],
            part.piece_group[order],
            part.groups_per_job,
        )
        edges = np.arange(0, piece_group[-1] + step + 1, step)
        for first, (a, b) in zip(
            edges, pairwise(np.searchsorted(piece_group, edges)), strict=False
        ):
            tiles = piece_tile[a:b]
            used, buffer = np.unique(batch_of[tiles], return_inverse=True)
            columns = [piece_group[a:b] - first, origins[tiles], buffer, row_of[tiles]]
            targets: Any = np.column_stack(columns).astype(np.int32)
            blocks = upcoming = None
            if part.blocks is not None:
                blocks = part.blocks[first : first + step]
                upcoming = byte_ranges(part.blocks[first + lead * step :][:step])
            job = Job(source, targets, blocks, completed[len(pickled)], upcoming)
            pickled.append(pickle.dumps(job))
            job_batches.append(used.tolist())

    stored = [np.count_nonzero(part.blocks[:, 3]) for part in parts if part.blocks is not None]
    return ReadPlan(
        size=source.size,
        batch_size=batch_size,
        batches=batches,
        job_batches=job_batches,
        job_bytes=b"".join(pickled),
        job_offsets=np.cumsum([0, *map(len, pickled)]).tolist(),
        job_of_tile=job_of,
        peak_open_batches=max((part.peak for part in parts), default=0),
        blocks_decoded=int(sum(stored)) if source.format else None,
    )
