"""Which tiles of a slide are read: those on its tissue, those on a mask, or another tool's."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsiprof.engine.slides.header import Ints, Level, SlideHeader
from wsiprof.engine.slides.scale import Scale, choose_scale
from wsiprof.engine.tiling import slide_map
from wsiprof.engine.tiling.grid import CELLS_PER_TILE, covered_origins, first_tiles, tile_origins
from wsiprof.engine.tiling.opening import OpenedLevel, costly_source, open_level, overview_cost
from wsiprof.engine.tiling.tool_scales import grid_scale, read_scale
from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import COORDINATES, MASK, find_companion, has_contours
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.settings import Settings

if TYPE_CHECKING:
    from wsiprof.engine.tiling.coords.coordinates import Coordinates

#: A plan holds a piece for each block that each tile touches.
MAX_PIECES = 100_000_000
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Selection:
    """`coords` are the tiles' level-0 origins, and `origins` the same in pixels of the read level.

    `source` is the file that chose them, if any did, and `found` is what one of coordinates says.
    """

    scale: Scale
    coords: Ints
    origins: Ints
    opened: OpenedLevel
    notices: list[str]
    source: str | None = None
    found: "Coordinates | None" = None

    def first(self, count: int) -> "Selection":
        kept = first_tiles(np.hstack([self.origins, self.coords]), count, self.scale.level)
        return replace(self, origins=kept[:, :2], coords=kept[:, 2:])


def select_tiles(
    header: SlideHeader, id: str, settings: Settings, tile_size: int, threads: int
) -> Selection:
    if settings.coords is not None:
        return _from_coordinates(header, id, settings, tile_size, threads)
    grid = grid_scale(header, settings, choose_scale(header, settings))
    size = grid.read_size(tile_size)
    if settings.mask is not None:
        path = find_companion(MASK, settings.mask, SlideEntry(header.path, id))
        tiles = _from_mask(header, path, settings, grid, size, threads)
    else:
        tiles = _from_tissue(header, settings, grid, size, threads)
    if (scale := read_scale(header, settings, grid)).level != grid.level:
        reader = open_level(header, scale.level, None, threads)
        opened = replace(tiles.opened, index=reader.index, refusal=reader.refusal)
        tiles = replace(tiles, origins=scale.level.snap(tiles.coords), opened=opened)
    return replace(tiles, scale=scale)


def scale_of(header: SlideHeader, id: str, settings: Settings, tile_size: int) -> Scale:
    """What `select_tiles` will choose, without reading any of the slide's pixels."""
    if settings.coords is not None:
        return _fitted(header, id, settings, tile_size)[1]
    grid = grid_scale(header, settings, choose_scale(header, settings))
    return read_scale(header, settings, grid)


def read_size(header: SlideHeader, id: str, settings: Settings, tile_size: int) -> int:
    return scale_of(header, id, settings, tile_size).read_size(tile_size)


def check_plan_size(header: SlideHeader, level: Level, tiles: int, size: int) -> None:
    pieces = tiles * math.prod(size / side + 1 for side in level.block or ())
    if pieces > MAX_PIECES:
        raise InputError(
            f"{tiles:,} tiles of {size:,} px would touch blocks of {header.name} {pieces:,.0f}"
            f" times, over the limit of {MAX_PIECES:,}; use fewer or smaller tiles"
        )


def _from_tissue(
    header: SlideHeader, settings: Settings, scale: Scale, size: int, threads: int
) -> Selection:
    level, notices = scale.level, []
    downsample = size * level.downsample / CELLS_PER_TILE
    opened = open_level(header, level, downsample, threads, whole=True)
    assert opened.overview and opened.overview_ns is not None
    if source := costly_source(header, downsample):
        notices.append(overview_cost(header, source, opened.overview_ns))
    if opened.overview.damaged:
        notices.append(
            f"{header.name} has damaged blocks; the tiles on them will fail, as they may be tissue"
        )
    origins = tile_origins(level, size, settings.overlap, opened.overview, settings.min_tissue)
    if not len(origins):
        hint = "no tissue was found; --min-tissue 0 keeps all"
        notices.append(_no_tiles(header, level, size, hint))
    mapped = replace(opened.overview, left_out=opened.overview.tissue.left_out)
    opened = replace(opened, overview=mapped)
    return Selection(scale, level.to_level0(origins), origins, opened, notices)


def _from_mask(
    header: SlideHeader, path: str, settings: Settings, scale: Scale, size: int, threads: int
) -> Selection:
    from wsiprof.engine.tiling.masks.read import read_mask

    level, name, notices = scale.level, Path(path).name, []
    coverage = read_mask(path, header, size * level.downsample / (2 * CELLS_PER_TILE))
    origins = covered_origins(level, size, settings.overlap, coverage, settings.min_tissue)
    marked = coverage.share_of(header.levels[0])
    if not len(origins):
        hint = f"{name} covers too little of any; lower --min-tissue"
        blank = f"{name} is blank; a mask marks tissue with values other than 0"
        blank = f"{name} outlines no tissue" if has_contours(path) else blank
        notices.append(_no_tiles(header, level, size, hint if marked else blank))
    elif marked > _NEARLY_ALL:
        notices.append(f"{name} marks {marked:.0%} of {header.name} as tissue; glass should be 0")
    opened = _open_for_thumbnail(header, level, threads)
    return Selection(scale, level.to_level0(origins), origins, opened, notices, path)


def _from_coordinates(
    header: SlideHeader, id: str, settings: Settings, tile_size: int, threads: int
) -> Selection:
    found, scale, notices = _fitted(header, id, settings, tile_size)
    if not len(found.points):
        name = Path(found.path).name
        notices.append(f"{header.name} gives 0 tiles: {name} lists none; drop --coords to tile it")
    opened = _open_for_thumbnail(header, scale.level, threads)
    origins = scale.level.snap(found.points)
    return Selection(scale, found.points, origins, opened, notices, found.path, found)


def _fitted(
    header: SlideHeader, id: str, settings: Settings, tile_size: int
) -> tuple["Coordinates", Scale, list[str]]:
    # A run that finds its own tiles need not wait for these imports.
    from wsiprof.engine.tiling.coords.fit import fit_coordinates
    from wsiprof.engine.tiling.coords.read import read_coordinates

    assert settings.coords is not None
    slide = SlideEntry(header.path, id)
    found = read_coordinates(find_companion(COORDINATES, settings.coords, slide), slide)
    scale, notices = fit_coordinates(found, header, id, settings, tile_size)
    if not found.geometry:
        scale = grid_scale(header, settings, scale)
    return found, read_scale(header, settings, scale, found), notices


def _open_for_thumbnail(header: SlideHeader, level: Level, threads: int) -> OpenedLevel:
    full = header.levels[0]
    downsample = max(full.width, full.height) / (2 * slide_map.MAX_SIDE)
    return open_level(
        header, level, None if costly_source(header, downsample) else downsample, threads
    )


def _no_tiles(header: SlideHeader, level: Level, size: int, hint: str) -> str:
    if min(level.width, level.height) < size:
        hint = "it is smaller than one; lower --patch-size or --tile-size"
    return f"{header.name} gives 0 tiles: {hint}"
