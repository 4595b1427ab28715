"""Coordinates that fit on a slide, but are counted from another corner or in another unit."""

from contextlib import suppress
from itertools import product

import numpy as np
import openslide
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Ints, SlideHeader
from wsiprof.engine.slides.openslide_handle import SlideHandle
from wsiprof.engine.slides.scale import Scale
from wsiprof.engine.tiling.coords.coordinates import Coordinates
from wsiprof.errors import InputError

_PROBED_TILES = 48
# Tiles that were chosen for their tissue are never wholly unscanned, but a margin of them may be.
_MOST_UNSCANNED = 0.2
# How many times fewer tiles must be unscanned with the offset, for it to be the cause.
_IMPROVEMENT = 4
_LEAST_STEPS = 8
_LEAST_FACTOR = 1.5


def check_corner(found: Coordinates, header: SlideHeader, extent: float) -> None:
    """QuPath and HALO count from the corner of the scanned area, and OpenSlide from the frame's."""
    if not header.bounds or not len(points := found.points):
        return
    x, y, width, height = header.bounds
    outside, outside_if_moved = (
        _outside(each, header.bounds, extent).mean() for each in (points, points + np.array([x, y]))
    )
    share = None
    if outside > 0.5 and outside_if_moved * _IMPROVEMENT <= outside:
        share = outside
    elif x or y:
        with suppress(openslide.OpenSlideError):  # Damage is reported when the tiles are read.
            share = _share_that_moving_mends(points, header, extent)
    if share:
        raise InputError(
            f"{share:.0%} of the tiles in {found.path} lie where {header.name} was not scanned;"
            f" they seem to be counted from the scanned area's corner, so add {x} to each x and"
            f" {y} to each y"
        )
    if outside == 1:
        raise InputError(
            f"no tile in {found.path} touches the scanned area of {header.name}, which has"
            f" {width:,} x {height:,} px at ({x}, {y}); give this slide's coordinates, at level 0"
        )


def _outside(points: Ints, box: tuple[int, int, int, int], extent: float) -> NDArray[np.bool_]:
    within = points - box[:2]
    return np.asarray(((within <= -extent) | (within >= box[2:])).any(axis=1))


def _share_that_moving_mends(points: Ints, header: SlideHeader, extent: float) -> float | None:
    """The scanned area need not fill its box, so a small offset shows only in the pixels."""
    assert header.bounds
    sample = np.random.default_rng(0).permutation(points)[:_PROBED_TILES]
    steps = list(product((int(extent / 2), 0, int(extent) - 1), repeat=2))

    def unscanned(tiles: Ints) -> float:
        # Level 0 is asked, as coarser ones may paint the gaps in.
        blank = sum(
            not any(slide.read_region((x + dx, y + dy), 0, (1, 1)).getbbox() for dx, dy in steps)
            for x, y in tiles.tolist()
        )
        return blank / len(tiles)

    with SlideHandle(header.path) as slide:
        if (share := unscanned(sample)) <= _MOST_UNSCANNED:
            return None
        return share if unscanned(sample + header.bounds[:2]) * _IMPROVEMENT <= share else None


def check_unit(found: Coordinates, header: SlideHeader, scale: Scale, tile_size: int) -> None:
    """For a file that states no unit, such as the features of CLAM's older script.

    Tiles that abut in a coarser unit seem to overlap, and crowd into the slide's top-left corner.
    """
    if (step := usual_step(found.points)) is None:
        return
    size, full = scale.read_size(tile_size), header.levels[0]
    extent = size * scale.level.downsample
    factor, reach = extent / step, found.points.max(axis=0)
    if factor < _LEAST_FACTOR or (reach * factor >= (full.width, full.height)).any():
        return
    in_pixels = step in (size, tile_size)
    if in_pixels or (scale.slide_mpp and abs(step - extent * scale.slide_mpp) <= 1):
        unit = "the pixels of a coarser level" if in_pixels else "micrometres"
        raise InputError(
            f"the tiles in {found.path} are {step} apart but {extent:.0f} px wide at level 0, so"
            f" they seem to be in {unit}; multiply x and y by {factor:.6g}, or if they do"
            f" overlap, say so with --overlap {1 - 1 / factor:.2g}"
        )


def usual_step(points: Ints) -> int | None:
    """The commonest distance between neighbours in a row."""
    across, down = np.diff(points[np.lexsort(points.T)], axis=0).T
    steps, counts = np.unique(across[(down == 0) & (across > 0)], return_counts=True)
    return int(steps[counts.argmax()]) if counts.max(initial=0) >= _LEAST_STEPS else None
