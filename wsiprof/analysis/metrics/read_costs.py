"""What each part of a slide cost to read."""

import zlib

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats
from wsiprof.events import SlideOpened
from wsiprof.events.facts import SlideMap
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
        tiles = np.nan_to_num(jobs["pixels_decoded"][rows]) / opened.facts.read_size**2
    # The extra last entry is for the grid's -1, "no job".
    spent, read = (np.bincount(numbers, each, count + 1) for each in (jobs["read_ns"][rows], tiles))
    return np.asarray(spent / MS / np.where(read > 0, read, np.nan))[grid]


def is_rolled_up(lane: Lane, opened: SlideOpened) -> bool:
    """Whether some of the slide's jobs are known only as sums, which have no place on its map."""
    tally = lane.tallies.by_slide.get(opened.slide)
    return tally is not None and lane.is_merged(tally.since, tally.end)
