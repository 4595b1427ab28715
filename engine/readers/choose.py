"""Deciding whether the blocks reader may serve a level, and what it would cost."""

import math
import time
from contextlib import closing

import numpy as np
import openslide

from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.job import ROW, Job, Source
from wsiprof.engine.readers.plan import ReadPlan, locate_blocks
from wsiprof.engine.readers.tiff import BlockIndex, UnsupportedLayoutError, read_block_index
from wsiprof.engine.slides import Ints, Level, SlideHeader, read_rgb
from wsiprof.errors import first_line

# Other vendors' TIFFs overlap, offset or pad their blocks in ways that only OpenSlide knows.
_PLAIN_TIFF_VENDORS = ("generic-tiff", "aperio")
_JPEG2000 = (33003, 33004, 33005, 34712)
_CHECK_SIZE = 256
_CHECK_TRIES = 3


def verified_block_index(header: SlideHeader, level: Level, origins: Ints, size: int) -> BlockIndex:
    """The level's block index, once a block under the tiles has decoded as it does in OpenSlide."""
    if header.vendor not in _PLAIN_TIFF_VENDORS or level.block is None:
        raise UnsupportedLayoutError(f"it cannot decode the {header.vendor} format")
    try:
        index = read_block_index(header.path, level.width, level.height, header.vendor == "aperio")
    except (ValueError, OSError) as error:
        raise UnsupportedLayoutError(f"tifffile cannot parse it: {first_line(error)}") from None
    if not len(origins):
        return index

    # The block that takes the most bytes has the most detail: it is tissue, not glass.
    corners = np.concatenate([origins, origins + size - 1]) // level.block
    blocks = locate_blocks(index, corners)
    _, distinct = np.unique(blocks[:, 2], return_index=True)
    blocks = blocks[distinct[np.argsort(-blocks[distinct, 3], kind="stable")]]
    source = Source(header.path, level, min(_CHECK_SIZE, *level.block), index.format)
    for block in blocks[blocks[:, 3] > 0][:_CHECK_TRIES]:
        try:
            _compare(source, block)
            break
        except openslide.OpenSlideError:
            continue  # A corrupt block says nothing about the rest.
    return index


def sample_tile_cost(plan: ReadPlan) -> int | None:
    """Nanoseconds of CPU that a tile would take under this blocks plan, from one job of it."""
    if not plan.job_batches or not plan.blocks_decoded:
        return None
    number = int(np.median(plan.job_of_tile))
    job = plan.job(number)
    assert job.source.level.block is not None
    scratch = np.empty((int(job.targets[:, ROW].max()) + 1, plan.size, plan.size, 3), np.uint8)
    with closing(BlockReader(job.source)) as reader:
        for _ in range(2):  # The first pass pays for fresh memory, which a worker does only once.
            reader.forget()
            began = time.thread_time_ns()
            reading = reader.read(job, [scratch] * len(plan.job_batches[number]))
            spent = time.thread_time_ns() - began
    if not reading.pixels_decoded:
        return None
    blocks = reading.pixels_decoded / math.prod(job.source.level.block)
    return round(spent / blocks * plan.blocks_decoded / len(plan.job_of_tile))


def _compare(source: Source, block: Ints) -> None:
    level, size = source.level, source.size
    assert level.block is not None and source.format is not None
    corner = block[:2] * level.block
    visible = np.minimum(level.block, (level.width, level.height) - corner)
    origin = corner + np.maximum(0, visible - size) // 2
    with openslide.OpenSlide(source.path) as slide:
        expected = np.asarray(read_rgb(slide, level, origin, size, size), np.int16)
    actual = np.empty((1, size, size, 3), np.uint8)
    with closing(BlockReader(source)) as reader:
        reading = reader.read(Job(source, np.array([[0, *origin, 0, 0]]), block[None], 1), [actual])
    if reading.error:
        raise UnsupportedLayoutError(reading.error)

    difference = actual[0] - expected
    if level.downsample.is_integer():
        error = np.abs(difference).max()
        allowed = int(source.format.compression in _JPEG2000)
    else:
        # OpenSlide resamples such a level, which moves single pixels but not the average colour.
        height, width = np.minimum(visible[::-1], size) - 1
        error = np.abs(difference[: max(1, height), : max(1, width)].mean(axis=(0, 1))).max()
        allowed = 2
    if error > allowed:
        raise UnsupportedLayoutError(f"its pixels differ from OpenSlide's by {error:.0f} levels")
