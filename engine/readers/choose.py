"""Deciding whether the blocks reader may serve a level, and what it would cost."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import openslide

from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.core_speed import reference_ns
from wsiprof.engine.readers.job import Job, Reading, Source
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import PLAIN_TIFF_VENDORS, Ints, Level, SlideHeader
from wsiprof.engine.slides.open import block_index
from wsiprof.engine.slides.openslide_handle import SlideHandle, read_rgb

_CHECK_SIZE = 256
_CHECK_TRIES = 3
_SAMPLED_JOBS = 5


def verified_block_index(header: SlideHeader, level: Level) -> BlockIndex:
    """The level's block index, once a block has decoded as it does in OpenSlide."""
    index = block_index(header, level)
    if level.needs_blocks:
        return index  # There is nothing to compare it with.
    assert level.block is not None
    places = np.argwhere(index.counts)[:, ::-1]
    # The block that takes the most bytes has the most detail: it is tissue, not glass.
    blocks = index.locate(places[(places * level.block < (level.width, level.height)).all(axis=1)])
    _, distinct = np.unique(blocks[:, 2], return_index=True)
    blocks = blocks[distinct[np.argsort(-blocks[distinct, 3], kind="stable")]]
    source = Source(header.path, level, min(_CHECK_SIZE, *level.block), index.format)
    for block in blocks[blocks[:, 3] > 0][:_CHECK_TRIES]:
        try:
            _compare(source, block, exact=header.vendor not in PLAIN_TIFF_VENDORS)
            break
        except openslide.OpenSlideError:
            continue  # A corrupt block says nothing about the rest.
    return index


class BlocksCost(NamedTuple):
    """A tile's CPU time, and what a worker's first job takes on top, for its fresh memory."""

    tile_ns: int | None = None
    first_job_ns: int | None = None
    jobs: int | None = None
    reference_ns: int | None = None


def sample_cost(plan: ReadPlan) -> BlocksCost:
    """What this blocks plan would cost, from a few of its jobs."""
    count = len(plan.job_batches)
    if not count or not plan.blocks_decoded:
        return BlocksCost()
    # Jobs at the tissue's edge have few tiles and decode faster, so all kinds are sampled.
    by_tiles = np.argsort(np.bincount(plan.job_of_tile, minlength=count), kind="stable")
    taken = min(count, _SAMPLED_JOBS)
    numbers = by_tiles[((np.arange(taken) + 0.5) * count / taken).astype(int)].tolist()
    scratch = np.full((plan.batch_size, plan.size, plan.size, 3), 0, np.uint8)
    spent, references = [], []
    with closing(BlockReader(plan.job(0).source)) as reader:
        for number in [numbers[0], *numbers]:
            job, buffers = plan.job(number), [scratch] * len(plan.job_batches[number])
            reader.forget()
            began = time.thread_time_ns()
            reader.read(job, buffers)
            spent.append(time.thread_time_ns() - began)
            references.append(reference_ns())
    tile_ns = round(sum(spent[1:]) / taken * count / len(plan.job_of_tile))
    return BlocksCost(tile_ns, max(0, spent[0] - spent[1]), count, round(fmean(references)))


def _compare(source: Source, block: Ints, exact: bool) -> None:
    level, size = source.level, source.size
    assert level.block is not None and source.format is not None
    corner = block[:2] * level.block
    visible = np.minimum(level.block, (level.width, level.height) - corner)
    origin = corner + np.maximum(0, visible - size) // 2
    actual = np.empty((1, size, size, 3), np.uint8)
    job = Job(source, np.array([[0, *origin, 0, 0]]), block[None], 1)
    ours: Callable[[], Reading]
    # Side by side, as each takes a tenth of a second on a large block.
    with closing(BlockReader(source)) as reader, ThreadPoolExecutor(1) as thread:
        try:
            ours = thread.submit(reader.read, job, [actual]).result
        except RuntimeError:  # The main thread has ended, and no other may start.
            ours = partial(reader.read, job, [actual])
        with SlideHandle(source.path, level) as slide:
            expected = np.asarray(read_rgb(slide, level, origin, size, size), np.int16)
        reading = ours()
    if reading.error:
        raise UnsupportedLayoutError(reading.error)

    difference = actual[0] - expected
    if not level.is_resampled:
        error = np.abs(difference).max()
        allowed = int(source.format.codec == "jpeg2000" and not exact)
    else:
        # OpenSlide resamples such a level, which moves single pixels but not the average colour.
        height, width = np.minimum(visible[::-1], size) - 1
        error = np.abs(difference[: max(1, height), : max(1, width)].mean(axis=(0, 1))).max()
        allowed = 2
    if error > allowed:
        raise UnsupportedLayoutError(f"its pixels differ from OpenSlide's by {error:.0f} levels")
