"""Telling a picture of a slide, such as CLAM's and TRIDENT's outlines, from a mask."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from wsiprof.engine.tiling.masks.files import MaskLevel, Piece

_SIDE = 512
# Brightness and colour are out of 255. JPEG leaves up to this much on a mask's black ground.
_BLACK = 48
_GLASS = 150
_NEUTRAL = 60
_TINT = 6
# Edges are blurred or ring for this many samples beside a mask's ground.
_EDGE = 3
_PUREST_STAIN = 0.6
_FILLED = 0.95
_LEAST_GLASS = 0.05
_LEAST_GRAIN = 0.2
_LEAST_SAMPLES = 50


class Glimpse:
    """Evenly spaced pixels of an image, as RGB, gathered while it is read for its tissue."""

    def __init__(self, level: MaskLevel) -> None:
        self._level = level
        self._step = math.ceil(max(level.width, level.height) / _SIDE)
        shape = (-(-level.height // self._step), -(-level.width // self._step), 3)
        self.pixels = np.zeros(shape, np.uint8)

    def add(self, piece: Piece) -> None:
        (top, left, pixels), step, level = piece, self._step, self._level
        pixels = pixels[-top % step :: step, -left % step :: step]
        if level.palette is not None:
            pixels = level.palette[pixels[..., 0].astype(np.intp)]
        elif pixels.dtype == np.uint16:
            pixels = pixels >> 8
        elif pixels.dtype != np.uint8:
            return
        if level.has_alpha or level.palette is not None:
            pixels = np.where(pixels[..., -1:], pixels[..., :-1], 0)
        place = self.pixels[-(-top // step) :, -(-left // step) :]
        place[: len(pixels), : pixels.shape[1]] = pixels[..., : 3 if pixels.shape[2] > 2 else 1]


def is_photograph(pixels: NDArray[np.uint8]) -> bool:
    """A photograph has grainy tissue on bright glass, and a mask has flat areas on black.

    Black alone says little, as CLAM and TRIDENT show unscanned areas so.
    """
    if min(pixels.shape[:2]) <= 2 * _EDGE:
        return False
    red, green, blue = np.moveaxis(pixels.astype(np.int16), -1, 0)
    most, least = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    lit = inner = most > _BLACK
    for axis in (0, 1):
        inner = sliding_window_view(inner, 2 * _EDGE + 1, axis).all(axis=-1)
    inner = np.pad(inner, _EDGE)
    glass = inner & (least > _GLASS) & (most - least < _NEUTRAL)
    has_glass = glass.sum() > _LEAST_GLASS * inner.sum()
    ground = np.median(least[glass]) if has_glass else 255
    tissue = inner & (least < ground - 2 * _TINT)
    # Labels are drawn in purer colours than any stain has, and JPEG makes those grainy too.
    stained = (most - least < _PUREST_STAIN * most) & (has_glass or lit.mean() > _FILLED)
    if lit.mean() < (_FILLED if ground < 255 else 1):
        # In grey, this could as well be a model's confidence that there is tissue.
        stained &= most - least > _TINT
    grain = (_differs_all_round(red + green + blue) & stained)[tissue]
    return bool(grain.sum() >= _LEAST_SAMPLES and grain.mean() > _LEAST_GRAIN)


def _differs_all_round(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Even on the border between two labels, a pixel is like one of its neighbours."""
    around = [np.roll(values, step, axis) for axis in (0, 1) for step in (-1, 1)]
    return np.asarray((np.abs(values - around) > 3).all(axis=0))
