"""Pen marks and dark borders. Stains share every colour with some pen, but tissue has grain."""

import numpy as np

from wsiprof.engine.tiling.tissue.cells import (
    Cells,
    Mask,
    Values,
    count_around,
    grow,
    run_ends,
    sample,
    shrink,
)
from wsiprof.engine.tiling.tissue.glass import Glass

#: The least density that a mark of each colour has, away from its rim.
_GREY, _GREEN_OR_BLUE, _DEEP_BLUE, _RED = 25, 45, 150, 110
_BLACK = 170
# Ink dims the grain of whatever is under it, so the limit falls with brightness.
_GRAIN, _GRAIN_PER_BRIGHTNESS = 0.6, 0.008
_RIM_CELLS = 2
_WIDEST_STROKE = 64  # Cells, or 3.6 mm at the usual tile size.
_TISSUE, _GLASS, _FRAME = 1, 2, 4


def find_marks(cells: Cells, glass: Glass, density: Values, stained: Mask) -> tuple[Mask, Mask]:
    """The marks that lie on glass, and those with tissue on both sides, which likely hide more.

    Ink through which tissue shows has grain, and is no mark at all.
    """
    most = density.max(axis=0)
    grey = most - density.min(axis=0) <= 0.15 * most + 3
    hue, strong = grey, grey & (most >= _GREY)
    if glass.seen:
        coloured, strongly = _pen_colours(density)
        hue, strong = hue | coloured, strong | strongly
    smooth = cells.grain <= _GRAIN + glass.noise / 2 + _GRAIN_PER_BRIGHTNESS * cells.brightness
    marks = strong & (2 * count_around(strong & smooth) > count_around(strong))
    if not marks.any():
        return marks, marks

    # A rim is paler than its mark and no smoother than tissue, and JPEG blurs colours past it.
    nearby = grow(np.where(marks, most, 0).astype(np.uint8), _RIM_CELLS)
    rim = (hue | (most < 0.15 * nearby)) & (stained | strong)
    for _ in range(_RIM_CELLS):
        marks |= grow(marks) & rim
    # What remains of a stroke's tip or corner is too thin to be tissue.
    rest = stained & ~marks
    marks |= rest & rim & grow(marks, _RIM_CELLS) & ~grow(shrink(rest))
    marks &= grow(marks & ~_like_the_stain(density, marks, stained & ~marks, strong))

    kinds = np.where(stained, np.uint8(_TISSUE), np.uint8(_GLASS))
    across, width = run_ends(marks, kinds, _FRAME)
    down, height = (grid.T for grid in run_ends(marks.T, kinds.T, _FRAME))
    # Where rows and columns disagree, the shorter run is the one that crosses the stroke.
    covered = (
        (across == _TISSUE) & (width <= _WIDEST_STROKE) & ((down != _GLASS) | (width < height))
    )
    covered |= (
        (down == _TISSUE) & (height <= _WIDEST_STROKE) & ((across != _GLASS) | (height < width))
    )
    covered |= (across | down) == _TISSUE
    if (cells.colour == cells.colour[0]).all():
        # With no colour to go by, only what is black or comes in from the frame is a mark.
        covered |= ((across | down) & _FRAME == 0) & ~grow(marks & (most >= _BLACK), _RIM_CELLS)
    return marks & ~covered, marks & covered


def _like_the_stain(density: Values, marks: Mask, tissue: Mask, pen_coloured: Mask) -> Mask:
    """Where the tissue itself has a pen's colour, as in a trichrome, that colour is not ink."""
    alike = tissue & pen_coloured
    count = np.count_nonzero(alike)
    if count <= 0.8 * np.count_nonzero(tissue) or count < 0.25 * np.count_nonzero(marks):
        # These may be only the rough parts of a pen mark.
        return np.zeros_like(marks)
    typical = np.median(density.reshape(3, -1)[:, sample(alike)], axis=1)
    near = [
        abs(grid - level) <= 0.3 * typical.max()
        for grid, level in zip(density, typical, strict=True)
    ]
    return np.asarray(np.all(near, axis=0))


def _pen_colours(density: Values) -> tuple[Mask, Mask]:
    """Where the hue is a pen's, and where it is also strong enough. Purple is haematoxylin's."""
    red, green, blue = density
    green_or_blue = red > 1.2 * green
    deep_blue = (red > 0.9 * green) & (blue < 0.65 * red)
    scarlet = (red < 0.5 * green) & (blue > 0.68 * green) & (blue < 1.2 * green)
    dark = (red > green) & (red >= _BLACK)
    strong = green_or_blue & (red >= _GREEN_OR_BLUE) | deep_blue & (red >= _DEEP_BLUE) | dark
    return green_or_blue | deep_blue | scarlet | dark, strong | scarlet & (green >= _RED)
