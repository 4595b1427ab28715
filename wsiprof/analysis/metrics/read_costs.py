"""What each part of a slide cost to read."""

import math
import zlib
from collections.abc import Iterable
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats
from wsiprof.events import SlideOpened, TilesRead
from wsiprof.events.facts import Slide, SlideMap
from wsiprof.hooks.shared.decode_model import MAP_CELLS
from wsiprof.units import MS

#: The top of a heat map's scale, so that one slow job does not wash out the rest.
HEAT_QUANTILE = 0.98


def unpack_grid(slide_map: SlideMap, grid: bytes) -> NDArray[np.int32]:
    return np.frombuffer(zlib.decompress(grid), "<i4").reshape(slide_map.height, -1)


def job_costs(lane: Lane, opened: SlideOpened, grid: NDArray[np.int32], at: int) -> Floats:
    """Milliseconds of reading per tile for a grid of job numbers, and NaN where none has ended."""
    jobs, count = lane.jobs, int(grid.max()) + 1
    done = jobs.count_until(at)
    own = (jobs["slide"][:done] == opened.slide) & np.isnan(jobs["merged"][:done])
    rows = np.flatnonzero(own & (jobs["job"][:done] < count))
    numbers = jobs["job"][rows].astype(int)
    tiles = jobs["tiles"][rows]
    if opened.facts.reader == "blocks":
        # A job also feeds tiles that others complete, so count the tiles' worth that it decoded.
        tiles = np.nan_to_num(jobs["pixels_decoded"][rows]) / opened.facts.read_edge**2
    # The extra last entry is for the grid's -1, "no job".
    spent, read = (np.bincount(numbers, each, count + 1) for each in (jobs["read_ns"][rows], tiles))
    return np.asarray(spent / MS / np.where(read > 0, read, np.nan))[grid]


def cell_costs(slide: Slide, reads: Iterable[TilesRead], width: int, height: int) -> Floats:
    """A picture of a watched slide, in milliseconds a read: NaN where nothing was read.

    It is 0 where the cost is not known, as in sessions of version 0.1.
    """
    sums, counts = np.zeros((2, height, width))
    # A cell marks a tile's corner, and on a small slide a tile covers several.
    across, down = (
        max(1, MAP_CELLS * (slide.read_size or 0) * slide.downsample / max(1, side))
        for side in (slide.width, slide.height)
    )
    for event in reads:
        for cell, cost in zip(event.cells, event.costs_us or repeat(0), strict=False):
            row, column = divmod(cell, MAP_CELLS)
            area = _pixels(row, down, height), _pixels(column, across, width)
            sums[area] += cost / 1000
            counts[area] += 1
    return np.asarray(sums / np.where(counts > 0, counts, np.nan))


def _pixels(cell: int, cells: float, pixels: int) -> slice:
    first = cell * pixels // MAP_CELLS
    return slice(first, max(first + 1, math.ceil((cell + cells) * pixels / MAP_CELLS)))


def is_rolled_up(lane: Lane, opened: SlideOpened) -> bool:
    """Whether some of the slide's jobs are known only as sums, which have no place on its map."""
    tally = lane.tallies.by_slide.get(opened.slide)
    return tally is not None and lane.is_merged(tally.since, tally.end)
