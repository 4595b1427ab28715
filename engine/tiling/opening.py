"""A slide's overview and its block index, which are read side by side."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from wsiprof import units
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import PLAIN_TIFF_VENDORS, SIZED_VENDORS, Level, SlideHeader
from wsiprof.engine.slides.open import block_index
from wsiprof.engine.slides.padding import sizes_leave_doubt
from wsiprof.engine.slides.scale import coarsest_level
from wsiprof.engine.tiling.alignment import lines_up
from wsiprof.engine.tiling.overview import MAX_SIDE, Overview, build_overview
from wsiprof.errors import InputError

# Above the smallest level of any ordinary pyramid.
COSTLY_PIXELS = 50_000_000
# With larger blocks, or with OpenSlide, only a slide whose sizes leave doubt is worth a patch.
_CHEAP_BLOCK_PIXELS = 1 << 20


@dataclass(frozen=True)
class OpenedLevel:
    """Either the level's block `index`, or the `refusal` of the blocks reader to serve it."""

    overview: Overview | None
    overview_ns: int | None
    index: BlockIndex | None
    refusal: str | None


def open_level(
    header: SlideHeader, level: Level, downsample: float | None, threads: int, whole: bool = False
) -> OpenedLevel:
    """With an overview near `downsample`, if one is given, that lines up with the level.

    An overview that must be `whole` is damaged only where the level itself is.
    """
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
    while whole and downsample is not None and overview and overview.damaged:
        if (source := _source(header, downsample)).index <= level.index:
            break
        header = replace(header, levels=header.levels[: source.index])
        overview, again = _timed_overview(header, downsample, threads, try_blocks=bool(index))
        spent = (spent or 0) + again
    opened = OpenedLevel(overview, spent, index, refusal)
    return opened if downsample is None else _aligned(header, level, opened, downsample, threads)


def _aligned(
    header: SlideHeader, level: Level, opened: OpenedLevel, downsample: float, threads: int
) -> OpenedLevel:
    """Builds the overview from finer levels until it lines up. The level must match level 0."""
    assert opened.overview and opened.overview_ns is not None
    overview, spent, index = opened.overview, opened.overview_ns, opened.index
    is_in_doubt = header.vendor in SIZED_VENDORS and sizes_leave_doubt(header.levels)
    # Other formats' overviews stay as they are with OpenSlide, so that their tiles do not move.
    is_plain = level.needs_blocks or header.vendor in PLAIN_TIFF_VENDORS
    is_cheap = index and math.prod(level.block or ()) <= _CHEAP_BLOCK_PIXELS
    if not is_in_doubt and not (is_plain and is_cheap):
        return opened
    while (source := _source(header, downsample)).index > level.index:
        if lines_up(overview, header, level, index):
            break
        header, is_in_doubt = replace(header, levels=header.levels[: source.index]), True
        overview, again = _timed_overview(header, downsample, threads, try_blocks=bool(index))
        spent += again
    if is_in_doubt and level.index:
        full = header.levels[0]
        full_index = block_index(header, full) if full.needs_blocks else None
        if not lines_up(overview, header, full, full_index):
            raise InputError(
                f"level {level.index} of {header.name} does not line up with its level 0, so its"
                " tiles would be in the wrong places; build its pyramid again, or use --level 0"
            )
    return replace(opened, overview=overview, overview_ns=spent)


def _source(header: SlideHeader, downsample: float) -> Level:
    full = header.levels[0]
    return coarsest_level(header, max(downsample, max(full.width, full.height) / MAX_SIDE))


def costly_source(header: SlideHeader, downsample: float) -> Level | None:
    """The level that such an overview is built from, where the slide has none small enough."""
    source = _source(header, downsample)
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
