"""The level and the size at which TRIDENT and STAMP read a tile. CLAM's files state both."""

import math
from typing import TYPE_CHECKING

import numpy as np

from wsiprof.engine.slides.header import Ints, Level, SlideHeader
from wsiprof.engine.slides.scale import Scale
from wsiprof.errors import InputError
from wsiprof.settings import Settings
from wsiprof.tools import trident_magnification

if TYPE_CHECKING:
    from wsiprof.engine.tiling.coords.coordinates import Coordinates

# TRIDENT takes a level whose downsample is this near to the one that it wants.
_TRIDENT_SLACK = 0.1
# OpenSlide places a region to 1/256 of a pixel.
_UNSEEN_SHIFT = 1 / 512


def grid_scale(header: SlideHeader, settings: Settings, ours: Scale) -> Scale:
    """Both tools lay their grid on level 0, whichever level they read."""
    mpp, target, patch = ours.slide_mpp, settings.target_mpp, settings.patch_size
    if not (settings.like in ("trident", "stamp") and mpp and target and patch):
        return ours
    if settings.like == "stamp":
        return ours.fixed(header.levels[0], math.ceil(round(patch * target, 6) / mpp))
    assert settings.mag
    return ours.fixed(header.levels[0], round(patch * trident_magnification(mpp) / settings.mag))


def read_scale(
    header: SlideHeader, settings: Settings, grid: Scale, found: "Coordinates | None" = None
) -> Scale:
    """For tiles that cover what those of the `grid` do."""
    if not (settings.like in ("trident", "stamp") and (patch := settings.patch_size)):
        return grid
    extent = grid.read_size(patch) * grid.level.downsample
    if settings.like == "stamp":
        if grid.slide_mpp is None:
            raise InputError(
                f"{header.name} states no spacing, and STAMP's files count in micrometres; give"
                " --fallback-mpp or --slide-mpp"
            )
        return grid.fixed(header.levels[0], round(extent))
    if found and found.magnifications:
        extent = patch * found.magnifications[0] / found.magnifications[1]
    level = _trident_level(header, extent / patch)
    # It drops the downsample's fraction, so at 3.999 it reads a third more than it means to.
    return grid.fixed(level, round(round(extent) / int(_as_openslide_has_it(level))))


def is_resampled(level: Level, coords: Ints) -> bool:
    """Whether OpenSlide blends the pixels of any of these tiles, as it does for all the tools."""
    if level.needs_blocks or not level.index:
        return False
    places = coords / _as_openslide_has_it(level)
    return bool(level.openslide_downsample or (abs(places - np.rint(places)) > _UNSEEN_SHIFT).any())


def _trident_level(header: SlideHeader, downsample: float) -> Level:
    levels = [(level, _as_openslide_has_it(level)) for level in header.levels]
    near = [level for level, own in levels if abs(own - downsample) <= _TRIDENT_SLACK]
    finer = [level for level, own in levels if own <= downsample]
    return (near or finer[-1:] or header.levels)[0]


def _as_openslide_has_it(level: Level) -> float:
    return level.openslide_downsample or level.downsample
