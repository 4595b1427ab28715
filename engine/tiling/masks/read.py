"""Where a mask says that the tissue is."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.tiling.coords.coordinates import reading
from wsiprof.engine.tiling.grid import Coverage
from wsiprof.engine.tiling.masks.contours import read_contours
from wsiprof.engine.tiling.masks.files import MaskLevel, open_mask
from wsiprof.engine.tiling.masks.photograph import Glimpse, is_photograph
from wsiprof.engine.tiling.overview import MAX_SIDE
from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import has_contours

_SHAPE_SLACK = 0.005
# A lossy mask with no value above this holds small labels, which half its peak would cut.
_LARGEST_LABEL = 31

_Test = Callable[[NDArray[Any]], NDArray[np.bool_]]


def read_mask(path: str, header: SlideHeader, downsample: float) -> Coverage:
    """From the smallest level whose pixels span at most `downsample` of the slide's level 0."""
    if has_contours(path):
        return read_contours(path, header, downsample)
    full = header.levels[0]
    downsample = max(downsample, max(full.width, full.height) / MAX_SIDE)
    with reading(path, "a mask"), open_mask(path) as levels:
        _check_shape(path, levels[0], header)
        fine_enough = [level for level in levels if full.width / level.width <= downsample]
        level = fine_enough[-1] if fine_enough else levels[0]
        factor = math.ceil(max(level.width, level.height) / MAX_SIDE)
        glimpse = Glimpse(level)
        shares = _reduce(level, _tissue_test(level), factor, glimpse)
    if is_photograph(glimpse.pixels):
        raise InputError(
            f"{path} is a picture of a slide, as CLAM's and TRIDENT's outlines are, and not a mask;"
            " give that tool's tiles with --coords, TRIDENT's contours_geojson, or a PNG mask in"
            " which glass is 0"
        )
    return Coverage(shares, factor * full.width / level.width, factor * full.height / level.height)


def _check_shape(path: str, mask: MaskLevel, header: SlideHeader) -> None:
    full = header.levels[0]
    aspect = full.height / full.width
    # Each side may have been rounded by up to a pixel.
    if abs(mask.height - mask.width * aspect) > 1 + aspect + _SHAPE_SLACK * mask.height:
        raise InputError(
            f"the mask {path} has {mask.width:,} x {mask.height:,} px, which is not the shape of"
            f" {header.name} at {full.width:,} x {full.height:,}; give a mask of the whole slide"
        )


def _tissue_test(level: MaskLevel) -> _Test:
    if level.palette is not None:
        marks = _palette_marks(level, level.palette)
        return lambda pixels: marks[pixels[..., 0].astype(np.intp)]
    floor = 0.0
    if level.lossy:
        peak = max(
            (float(_strength(level, pixels).max()) for *_, pixels in level.pieces()), default=0
        )
        floor = peak / 2 if peak > _LARGEST_LABEL else 0
    if level.has_alpha and _is_drawn_in_alpha(level):
        return lambda pixels: pixels[..., -1] > 0
    return lambda pixels: _strength(level, pixels) > floor


def _strength(level: MaskLevel, pixels: NDArray[Any]) -> NDArray[Any]:
    """Each pixel's strongest channel, or 0 where it is transparent."""
    channels = np.moveaxis(pixels if pixels.dtype.kind in "bu" else np.abs(pixels), -1, 0)
    strongest: NDArray[Any] = channels[0]
    for channel in channels[1 : len(channels) - level.has_alpha]:
        strongest = np.maximum(strongest, channel)
    return strongest * (channels[-1] > 0) if level.has_alpha else strongest


def _is_drawn_in_alpha(level: MaskLevel) -> bool:
    """Whether the mask is black on a transparent ground."""
    transparent = False
    for *_, pixels in level.pieces():
        if _strength(level, pixels).any():
            return False
        transparent = transparent or not pixels[..., -1].all()
    return transparent


def _palette_marks(level: MaskLevel, palette: NDArray[Any]) -> NDArray[np.bool_]:
    """Which values are tissue: by colour, as an optimiser may put white first; else as labels."""
    used = np.zeros(len(palette), bool)
    for *_, pixels in level.pieces():
        used[pixels.astype(np.intp)] = True
    opaque = palette[:, 3] > 0
    for marks in (opaque & palette[:, :3].any(axis=1), opaque):
        if marks[used].any() and not marks[used].all():
            return np.asarray(marks)
    all_white = (palette[used] == 255).all()
    return np.asarray((np.arange(len(palette)) > 0) | all_white)


def _reduce(
    level: MaskLevel, is_tissue: _Test, factor: int, glimpse: Glimpse
) -> NDArray[np.float32]:
    shares = np.zeros((-(-level.height // factor), -(-level.width // factor)), np.float32)
    for top, left, pixels in level.pieces():
        glimpse.add((top, left, pixels))
        counts: NDArray[Any] = is_tissue(pixels)
        if not counts.any():
            continue
        for axis, start in ((1, left), (0, top)) if factor > 1 else ():
            cuts = np.arange(-(start % factor), counts.shape[axis], factor).clip(0)
            counts = np.add.reduceat(counts, cuts, axis, np.float32)
        shares[top // factor :, left // factor :][: len(counts), : counts.shape[1]] += counts
    shares /= factor**2
    return shares
