"""A slide's overview and its block index, which are read side by side."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wsiprof import units
from wsiprof.engine.overview import MAX_SIDE, Overview, build_overview
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.tiff import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.scale import coarsest_level
from wsiprof.engine.slides import Level, SlideHeader

# Above the smallest level of any ordinary pyramid.
COSTLY_PIXELS = 50_000_000


@dataclass(frozen=True)
class OpenedLevel:
    """Either the level's block `index`, or the `refusal` of the blocks reader to serve it."""

    overview: Overview | None
    overview_ns: int | None
    index: BlockIndex | None
    refusal: str | None


def open_level(
    header: SlideHeader, level: Level, downsample: float | None, threads: int
) -> OpenedLevel:
    """With an overview near `downsample`, if one is given."""
    overview = spent = index = refusal = None
    with ThreadPoolExecutor(min(2, threads)) as pool:
        check = pool.submit(verified_block_index, header, level)
        if downsample is not None:
            overview, spent = pool.submit(_timed_overview, header, downsample, threads).result()
    try:
        index = check.result()
    except UnsupportedLayoutError as error:
        refusal = str(error)
        if downsample is not None and overview and overview.from_blocks:
            overview, again = _timed_overview(header, downsample, 1, try_blocks=False)
            spent = (spent or 0) + again
    return OpenedLevel(overview, spent, index, refusal)


def costly_source(header: SlideHeader, downsample: float) -> Level | None:
    """The level that such an overview is built from, where the slide has none small enough."""
    full = header.levels[0]
    downsample = max(downsample, max(full.width, full.height) / MAX_SIDE)
    source = coarsest_level(header, downsample)
    is_smallest = source.index == len(header.levels) - 1
    return source if is_smallest and source.width * source.height > COSTLY_PIXELS else None


def overview_cost(header: SlideHeader, source: Level, spent_ns: int) -> str:
    lack = "no pyramid" if len(header.levels) == 1 else "no small pyramid level"
    spent = units.number(spent_ns / 1e9, " s")
    return (
        f"{header.name} has {lack}, so its overview took {spent} to build from"
        f" {source.width:,} x {source.height:,} px; a pyramid, --mask or --coords avoids that"
    )


def _timed_overview(
    header: SlideHeader, downsample: float, threads: int, try_blocks: bool = True
) -> tuple[Overview, int]:
    began = time.monotonic_ns()
    return build_overview(header, downsample, threads, try_blocks), time.monotonic_ns() - began
