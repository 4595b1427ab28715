"""Some of the tiles in another tool's file of features, read as this run would read them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.outputs.hdf5 import opened, read_attributes
from wsiprof.engine.planning.samples import Access, choose_access
from wsiprof.engine.readers.stamp_tiles import supertile_edge
from wsiprof.engine.slides.header import Features, Ints, Pixels
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.coords.frame import usual_step
from wsiprof.engine.tiling.coords.hdf5 import read_rows
from wsiprof.engine.tiling.opening import open_level
from wsiprof.engine.tiling.selection import scale_of
from wsiprof.errors import InputError, first_line
from wsiprof.protocol import ToolFile, settings_for
from wsiprof.settings import Settings

_TILES = 12
# Only those show how unscanned pixels were filled.
_EDGE_TILES = 3
# In pixels, of micrometres that were stored in 32 bits.
_ROUNDING = 0.1


@dataclass(frozen=True)
class ToolSample:
    """`extent` is a tile's edge at level 0, and `their_extent` is the tool's, if that shows."""

    path: Path
    access: Access
    coords: Ints
    pixels: Pixels
    features: Features
    extent: float
    their_extent: float | None


def take_sample(file: ToolFile, settings: Settings, tile_size: int) -> ToolSample | None:
    """None if it has no tile that can be compared."""
    settings, header = settings_for(file.slide, settings), read_header(file.slide.path)
    scale = scale_of(header, file.slide.id, settings, tile_size)
    full, path = header.levels[0], Path(file.path)
    size = scale.read_size(tile_size)
    extent = size * scale.level.downsample
    try:
        stated = read_attributes(path)
        with opened(path) as (features, stored):
            points = read_rows(stored).astype(np.float64)
            theirs = stored.attrs.get("patch_size_level0")
            if stated.get("unit") == "um":
                microns = stated.get("tile_size_um") or stated["tile_size"]
                if scale.slide_mpp is None:
                    raise ValueError(f"it counts in micrometres, and {header.name} has no spacing")
                points, theirs = points / scale.slide_mpp, microns / scale.slide_mpp
                points = _as_stamp_read_them(points, theirs)
            every = np.rint(points).astype(np.int64)
            overhangs = every + extent > (full.width, full.height)
            rows = _choose_rows(overhangs)
            if not len(rows):
                return None
            saved = features[rows].astype(np.float32)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot check against {path}: {first_line(error)}") from None
    opened_level = open_level(header, scale.level, None, 1)
    access = choose_access(header.path, scale.level, size, every, opened_level, settings)
    pixels, read = access.read(every[rows])
    if not len(read):
        return None
    theirs = theirs or usual_step(every)
    return ToolSample(path, access, every[rows][read], pixels, saved[read], extent, theirs)


def _as_stamp_read_them(points: NDArray[np.float64], stated: float) -> NDArray[np.float64]:
    """Within a supertile STAMP states the steps that were asked for, but takes whole pixels."""
    extent = math.ceil(round(stated, 6))
    corners = (points + 0.5) // (edge := supertile_edge(extent)) * edge
    steps = np.rint((points - corners) / stated)
    is_on_grid = abs(corners + steps * stated - points) < _ROUNDING
    return np.where(is_on_grid, corners + steps * extent, points)


def _choose_rows(overhangs: NDArray[np.bool_]) -> Ints:
    is_at_edge = overhangs.sum(axis=1) > 0
    shuffled = np.random.default_rng(0).permutation(len(is_at_edge))
    edges, inner = shuffled[is_at_edge[shuffled]], shuffled[~is_at_edge[shuffled]]
    return np.sort(np.concatenate([edges[:_EDGE_TILES], inner, edges[_EDGE_TILES:]])[:_TILES])
