"""Which pixels of an overview are tissue. `docs/tissue.md` describes the method and its limits.

Thresholds are fixed, in levels out of 255. Unlike Otsu's, they find nothing on a blank slide and
everything on a full one.
"""

from dataclasses import dataclass

import numpy as np

from wsiprof.engine.slides.header import Pixels
from wsiprof.engine.tiling.tissue.cells import (
    CELL,
    Cells,
    Mask,
    Values,
    close_gaps,
    grow,
    measure_cells,
    shrink,
)
from wsiprof.engine.tiling.tissue.glass import SMOOTH, Glass, find_glass, is_white, is_yellowed
from wsiprof.engine.tiling.tissue.ink import find_marks

_ANY_COLOUR, _STAIN_COLOUR = 10, 4
_EVEN_STAIN = 5  # Coarse JPEG tints glass in patches, but hardly darkens it.
_FAINTEST_CELL, _FAINTEST_PIXEL, _FAINTEST_GLOW = 1, 3, 4
# JPEG smears a strong stain over the glass beside it, by up to these shares of its darkness.
_CELL_SMEAR, _PIXEL_SMEAR = 0.06, 0.2


@dataclass(frozen=True)
class Tissue:
    """`mask` has the overview's size. `left_out` marks ink and dark borders on a coarser grid."""

    mask: Mask
    left_out: Mask


def find_tissue(pixels: Pixels, unreadable: Mask | None = None) -> Tissue:
    """`unreadable` pixels count as tissue, so that their tiles are tried."""
    cells = measure_cells(pixels)
    glass = find_glass(cells)
    limits, left_out = (_glowing if glass.dark else _stained)(cells, glass)
    mask = _darker_than(cells.pixel_brightness, limits)[: len(pixels), : pixels.shape[1]]
    if unreadable is not None:
        mask |= unreadable
    return Tissue(mask, left_out)


def _stained(cells: Cells, glass: Glass) -> tuple[Pixels, Mask]:
    """For each cell, the brightness under which its pixels are tissue; and the cells left out."""
    density = _density(cells, glass)
    darkness = np.clip(glass.brightness - cells.brightness, 0, None)
    darkest_near = grow(darkness.astype(np.uint8))

    has_detail = cells.detail > SMOOTH + 1.5 * glass.noise
    has_colour = _has_colour(density) & (darkness >= _EVEN_STAIN) & ~is_yellowed(cells.colour)
    stained = has_colour | has_detail
    stained &= darkness >= _FAINTEST_CELL + glass.noise / 2 + np.float32(_CELL_SMEAR) * darkest_near
    left_out, covered = find_marks(cells, glass, density, stained)
    stained = stained & ~left_out | covered

    # Gaps of about a tile are closed, since fat is little but gaps.
    inside = shrink(close_gaps(stained)) & ~left_out
    margin = _FAINTEST_PIXEL + glass.noise + np.float32(_PIXEL_SMEAR) * darkest_near
    limits = np.clip(glass.brightness - margin, 1, 255).astype(np.uint8) * stained
    limits[inside] = 255
    return limits, left_out


def _glowing(cells: Cells, glass: Glass) -> tuple[Pixels, Mask]:
    """As `_stained`, for a dark field, where ink does not show."""
    lit = (cells.colour >= np.array(glass.colour)[:, None, None] + _FAINTEST_GLOW).any(axis=0)
    lit &= ~grow(is_white(cells))
    return close_gaps(lit) * np.uint8(255), np.zeros_like(lit)


def _density(cells: Cells, glass: Glass) -> Values:
    """How much of the glass's light each channel has lost, out of 255."""
    density = cells.colour * np.array([-255 / level for level in glass.colour], "f4")[:, None, None]
    density += 255
    return np.asarray(np.maximum(density, 0, out=density), np.float32)


def _has_colour(density: Values) -> Mask:
    """Haematoxylin and eosin both take green, so less of that hue is enough."""
    least = density.min(axis=0)
    return np.asarray(
        (density.max(axis=0) - least >= _ANY_COLOUR) | (density[1] - least >= _STAIN_COLOUR)
    )


def _darker_than(brightness: Pixels, limits: Pixels) -> Mask:
    """Each pixel against the limit of its cell. A limit of 255 takes in white too."""
    bands = brightness.reshape(len(limits), CELL, -1)
    wide = limits.repeat(CELL, axis=1)[:, None]
    darker = bands < wide
    darker |= wide == 255
    return darker.reshape(brightness.shape)
