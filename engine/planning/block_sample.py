"""What a few of a slide's blocks cost a core, and whether the GPU's kernels can decode them."""

import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np

from wsiprof.engine.kernels.codestreams import Unsupported
from wsiprof.engine.kernels.formats import Header, HeaderReader
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.units import MS

_BLOCKS = 16
_MOST_TIMED_NS = 30 * MS
_USUAL_SHARE = 0.75


class BlockSample(NamedTuple):
    """`tile_ns` is a core's time to decode a tile. Most blocks have the `header`, or else the
    `refusal` says why the GPU cannot decode the slide.
    """

    tile_ns: int | None = None
    header: Header | None = None
    refusal: str | None = None


def sample_blocks(plan: ReadPlan) -> BlockSample:
    """`plan` is for the blocks reader."""
    if not plan.blocks_decoded:
        return BlockSample(refusal="no block under its tiles has data")
    numbers = np.unique((np.arange(_BLOCKS) + 0.5) * len(plan.job_batches) // _BLOCKS).astype(int)
    jobs = [plan.job(number) for number in numbers]
    blocks = np.vstack([job.blocks for job in jobs if job.blocks is not None])
    blocks, source = blocks[blocks[:, 3] > 0], jobs[0].source
    blocks = blocks[:: -(-len(blocks) // _BLOCKS) or 1]
    if not len(blocks):
        return BlockSample(refusal="few blocks under its tiles have data")
    assert source.format is not None and source.level.block is not None
    read_header = HeaderReader(source.format, source.level.block)
    spent: list[int] = []
    kinds = Counter[Header | str]()
    with closing(BlockReader(source)) as reader:
        streams = reader.fetch(blocks)[0]
        # Few can be timed, so the most usual lengths go first.
        for group in np.argsort(np.abs(blocks[:, 3] - blocks[:, 3].mean())).tolist():
            stream = streams[group]
            try:
                whole = stream if isinstance(stream, memoryview) else memoryview(b"")
                kinds[read_header(whole).header] += 1
            except Unsupported as reason:
                kinds[str(reason)] += 1
            if sum(spent) < _MOST_TIMED_NS:
                began = time.thread_time_ns()
                try:
                    reader.decode(stream, *blocks[group, :2].tolist())
                except Exception:  # Each codec has its own class.
                    continue
                spent.append(time.thread_time_ns() - began)
    per_tile = plan.blocks_decoded / len(plan.job_of_tile)
    tile_ns = round(float(np.median(spent)) * per_tile) if spent else None
    ((usual, count),) = kinds.most_common(1)
    if source.stamp:
        return BlockSample(tile_ns, None, "--like stamp needs OpenSlide for some of its tiles")
    if isinstance(usual, str):
        return BlockSample(tile_ns, None, usual)
    if count < _USUAL_SHARE * len(blocks):
        return BlockSample(tile_ns, None, "its blocks do not share their tables")
    return BlockSample(tile_ns, usual)
