"""An overview's colour and texture in small square cells, and operations on grids of cells."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsiprof.engine.slides.header import Pixels

#: Pixels along a cell's side, which is half a tile or less on all but the largest slides.
CELL = 4
_STRIP_ROWS = 16 * CELL  # Small enough to stay in the processor's cache.
_SAMPLES = 20_000

Mask = NDArray[np.bool_]
Values = NDArray[np.float32]
_Grid = TypeVar("_Grid", bound=NDArray[Any])


@dataclass(frozen=True)
class Cells:
    """Means over each cell, from 0 to 255. `colour` is a red, a green and a blue grid.

    The textures are second differences of brightness, so a gradual shadow has none. `detail`
    is the lesser of those across and down, over a cell and its neighbours: the walls of fat have
    it, and the seams between a scanner's stripes do not. `grain` takes each pixel's smoothest
    direction, so the edges and streaks of a pen stroke have none. `roughness` is the greater of
    those across and down, in the cell alone. A cell `is_straight` if it bends mostly one way.

    `pixel_brightness` is the overview in grey, padded to whole cells.
    """

    colour: Pixels
    brightness: Values
    detail: Values
    grain: Values
    roughness: Values
    is_straight: Mask
    pixel_brightness: Pixels


def measure_cells(pixels: Pixels) -> Cells:
    height, width = pixels.shape[:2]
    rows, columns = -(-height // CELL), -(-width // CELL)
    colour = np.empty((3, rows, columns), np.uint8)
    grey = np.empty((rows * CELL + 2, columns * CELL + 2), np.uint8)
    for top in range(0, height, _STRIP_ROWS):
        strip = Image.fromarray(pixels[top : top + _STRIP_ROWS])
        grey[top + 1 : top + 1 + strip.height, 1 : width + 1] = np.asarray(strip.convert("L"))
        means = np.asarray(strip.reduce(CELL))
        colour[:, top // CELL : top // CELL + len(means)] = means.transpose(2, 0, 1)
    grey[0], grey[height + 1 :] = grey[1], grey[height]
    grey[:, :1], grey[:, width + 1 :] = grey[:, 1:2], grey[:, width : width + 1]

    measures = np.empty((4, rows, columns), np.float32)
    for top in range(0, height, _STRIP_ROWS):
        parts = _textures(grey[top : top + _STRIP_ROWS + 2].astype(np.int16))
        for measure, part in zip(measures, parts, strict=True):
            measure[top // CELL : (top + _STRIP_ROWS) // CELL] = _cell_sums(part)
    measures /= CELL**2
    brightness, across, down, grain = measures
    detail = np.minimum(mean_around(across), mean_around(down))
    roughness = np.maximum(across, down)
    is_straight = 3 * np.minimum(across, down) < roughness
    return Cells(colour, brightness, detail, grain, roughness, is_straight, grey[1:-1, 1:-1])


def _textures(grey: NDArray[np.int16]) -> tuple[NDArray[np.int16], ...]:
    """Brightness, its bend across, its bend down and its least bend, inside a 1 px margin."""
    middle = grey[1:-1, 1:-1]
    twice = middle + middle

    def bend(before: NDArray[np.int16], after: NDArray[np.int16]) -> NDArray[np.int16]:
        total = before + after
        total -= twice
        np.abs(total, out=total)
        return total

    across, down = bend(grey[1:-1, :-2], grey[1:-1, 2:]), bend(grey[:-2, 1:-1], grey[2:, 1:-1])
    least = bend(grey[:-2, :-2], grey[2:, 2:])
    for other in (bend(grey[:-2, 2:], grey[2:, :-2]), across, down):
        np.minimum(least, other, out=least)
    return middle, across, down, least


def _cell_sums(values: NDArray[np.int16]) -> NDArray[np.int16]:
    # Adding slices is many times faster than a sum along a short axis.
    rows = sum((values[n::CELL] for n in range(1, CELL)), values[::CELL])
    return sum((rows[:, n::CELL] for n in range(1, CELL)), rows[:, ::CELL])


def _around(combine: np.ufunc, grid: _Grid, times: int) -> _Grid:
    """Each cell combined with its eight neighbours. The grid's edge is repeated outwards."""
    result: Any = grid
    for _ in range(times):
        padded = np.pad(result, 1, mode="edge")
        rows = combine(padded[:-2], padded[1:-1])
        combine(rows, padded[2:], out=rows)
        result = combine(rows[:, :-2], rows[:, 1:-1])
        combine(result, rows[:, 2:], out=result)
    combined: _Grid = result
    return combined


def grow(grid: _Grid, reach: int = 1) -> _Grid:
    """The largest value within `reach` cells."""
    return _around(np.maximum, grid, reach)


def shrink(grid: _Grid, reach: int = 1) -> _Grid:
    """The smallest value within `reach` cells."""
    return _around(np.minimum, grid, reach)


def close_gaps(mask: Mask) -> Mask:
    """Fill gaps of up to two cells, but not those between the mask and the grid's edge."""
    return shrink(grow(np.pad(mask, 1)))[1:-1, 1:-1]


def mean_around(grid: Values) -> Values:
    return _around(np.add, grid, 1) / np.float32(9)


def count_around(mask: Mask) -> NDArray[np.uint8]:
    """Out of 81, over 5 x 5 cells of which the nearer count for more."""
    return _around(np.add, mask.astype(np.uint8), 2)


def sample(mask: Mask) -> NDArray[np.intp]:
    """Flat indices of enough of the cells in `mask` for a median."""
    places = np.flatnonzero(mask)
    return places[:: 1 + len(places) // _SAMPLES]


def run_ends(
    mask: Mask, kinds: NDArray[np.uint8], outside: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """For each cell of `mask`, what lies just past both ends of its run along the row.

    Gives those two `kinds` or-ed together, and the run's length up to 255.
    """
    inside = np.pad(mask, ((0, 0), (1, 1))).ravel()
    beyond = np.pad(kinds, ((0, 0), (1, 1)), constant_values=outside).ravel()
    changes = np.flatnonzero(inside[1:] != inside[:-1])
    before, last = changes[::2], changes[1::2]
    ends, lengths = np.zeros((2, *mask.shape), np.uint8)
    ends[mask] = np.repeat(beyond[before] | beyond[last + 1], last - before)
    lengths[mask] = np.repeat(np.minimum(last - before, 255), last - before)
    return ends, lengths
