"""Where contours say that the tissue is."""

import math

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.tiling.grid import Coverage
from wsiprof.engine.tiling.masks.geojson import Polygon, read_polygons
from wsiprof.engine.tiling.overview import MAX_SIDE
from wsiprof.errors import InputError

#: Of contours with the rows of the grid, each of which takes about 60 bytes.
MAX_CROSSINGS = 8_000_000
# Of the slide's longer side. A contour that was drawn by hand may overhang it.
_MARGIN = 0.1
# A cell is all tissue or none, so it must be smaller than a picture's pixel need be.
_FINER = 4

_Floats = NDArray[np.float64]


def read_contours(path: str, header: SlideHeader, downsample: float) -> Coverage:
    """A cell is tissue if its centre is inside a polygon, and in none of that polygon's holes."""
    full = header.levels[0]
    cell = max(downsample / _FINER, max(full.width, full.height) / MAX_SIDE)
    height, width = math.ceil(full.height / cell), math.ceil(full.width / cell)
    depth = np.zeros((height, width + 1), np.float32)
    if polygons := read_polygons(path):
        starts, ends, owners = _edges(polygons)
        _check_place(path, starts, header)
        rows, xs = _crossings(path, starts / cell - 0.5, ends / cell - 0.5, owners, height)
        columns = np.ceil(xs).clip(0, width).astype(np.intp)
        # Along a row, a polygon's crossings lead into it and out of it in turn.
        np.add.at(depth, (rows[::2], columns[::2]), 1)
        np.add.at(depth, (rows[1::2], columns[1::2]), -1)
        np.cumsum(depth, axis=1, out=depth).clip(0, 1, out=depth)
    return Coverage(depth[:, :width], cell, cell)


def _edges(polygons: list[Polygon]) -> tuple[_Floats, _Floats, NDArray[np.intp]]:
    """Where each begins and ends, and its polygon's number. A ring that is open gets closed."""
    rings = [ring for polygon in polygons for ring in polygon]
    lengths = np.array([len(ring) for ring in rings])
    starts = np.concatenate(rings)
    ends, lasts = np.roll(starts, -1, axis=0), lengths.cumsum() - 1
    ends[lasts] = starts[lasts - lengths + 1]
    owners = np.repeat(np.arange(len(polygons)), [len(polygon) for polygon in polygons])
    return starts, ends, np.repeat(owners, lengths)


def _check_place(path: str, points: _Floats, header: SlideHeader) -> None:
    full = header.levels[0]
    beyond = np.maximum(-points, points - (full.width, full.height)).max(axis=1)
    if beyond.max() > _MARGIN * max(full.width, full.height):
        x, y = points[beyond.argmax()]
        raise InputError(
            f"a contour in {path} reaches ({x:.9g}, {y:.9g}), far outside {header.name} at"
            f" {full.width:,} x {full.height:,}; give this slide's contours, in pixels of level 0"
        )


def _crossings(
    path: str, starts: _Floats, ends: _Floats, owners: NDArray[np.intp], height: int
) -> tuple[NDArray[np.intp], _Floats]:
    """The row and x at which each edge crosses a row, sorted by polygon, row and x.

    Pillow's fill takes in the outline too, and its time grows with rows times edges.
    """
    first, last = np.ceil(np.sort([starts[:, 1], ends[:, 1]], axis=0)).clip(0, height)
    counts = (last - first).astype(np.intp)
    if counts.sum() > MAX_CROSSINGS:
        raise InputError(
            f"the contours in {path} are too intricate to fill; simplify them, or save them as a"
            " PNG mask"
        )
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edges)) + (first.astype(np.intp) - counts.cumsum() + counts)[edges]
    (x, y), (across, down) = starts.T, (ends - starts).T
    xs = x[edges] + (rows - y[edges]) / down[edges] * across[edges]
    order = np.lexsort((xs, rows, owners[edges]))
    return rows[order], xs[order]
