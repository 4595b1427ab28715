"""Where the tiles go: a grid on the read level, less the tiles that hold too little tissue."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from wsiprof.engine.slides.header import Ints, Level
from wsiprof.engine.tiling.overview import Overview
from wsiprof.errors import InputError

CELLS_PER_TILE = 8
MAX_GRID_TILES = 20_000_000
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Coverage:
    """The share of tissue in each cell of a grid, whose sides are in level-0 pixels."""

    shares: NDArray[np.float32]
    cell_width: float
    cell_height: float

    def share_of(self, full: Level) -> float:
        area = float(self.shares.sum(dtype=np.float64)) * self.cell_width * self.cell_height
        return area / (full.width * full.height)


def tissue_mask(overview: Overview) -> NDArray[np.bool_]:
    return overview.tissue.mask


def tile_origins(
    level: Level, size: int, overlap: float, overview: Overview, min_tissue: float
) -> Ints:
    """(N, 2) x and y in pixels of `level`, row by row. Edge tiles may overhang the slide."""
    if level.width < size or level.height < size:
        return np.empty((0, 2), np.int64)
    xs, ys = _grid(level, size, overlap)
    cells = level.downsample / overview.downsample
    by_row, heights = _span_sums(tissue_mask(overview), ys * cells, size * cells, np.uint16)
    stained, widths = _span_sums(by_row.T, xs * cells, size * cells, np.float32)
    shares = stained.T / np.outer(heights, widths)
    return _kept(xs, ys, shares >= min_tissue)


def covered_origins(
    level: Level, size: int, overlap: float, coverage: Coverage, min_tissue: float
) -> Ints:
    """As `tile_origins`, by exact areas, since a mask's pixels may be as large as tiles."""
    if min(level.width, level.height) < size:
        return np.empty((0, 2), np.int64)
    xs, ys = _grid(level, size, overlap)
    across, down = level.downsample / coverage.cell_width, level.downsample / coverage.cell_height
    by_row = _span_means(coverage.shares, ys * down, size * down)
    shares = _span_means(by_row.T, xs * across, size * across).T
    return _kept(xs, ys, shares >= min_tissue * (1 - _ROUNDING))


def _grid(level: Level, size: int, overlap: float) -> tuple[Ints, Ints]:
    step = max(1, round(size * (1 - overlap)))
    columns, rows = (
        len(range(0, side - size + step, step)) for side in (level.width, level.height)
    )
    if columns * rows > MAX_GRID_TILES:
        raise InputError(
            f"the grid would hold {columns * rows:,} tiles, over the limit of"
            f" {MAX_GRID_TILES:,}; raise --tile-size or --mpp, or lower --overlap"
        )
    return np.arange(columns) * step, np.arange(rows) * step


def _kept(xs: Ints, ys: Ints, keep: NDArray[np.bool_]) -> Ints:
    rows, columns = np.nonzero(keep)
    return np.stack([xs[columns], ys[rows]], axis=1).astype(np.int64)


def _span_means(
    values: NDArray[np.float32], starts: NDArray[np.floating], length: float
) -> NDArray[np.float32]:
    """The mean of the rows in each span, each weighted by how much of it lies inside."""
    means = np.empty((len(starts), values.shape[1]), np.float32)
    for mean, start in zip(means, starts.tolist(), strict=True):
        rows = values[math.floor(start) : math.ceil(start + length)]
        edges = np.clip(math.floor(start) + np.arange(len(rows) + 1), start, start + length)
        mean[:] = np.einsum("i,ij", (np.diff(edges) / length).astype(np.float32), rows)
    return means


def _span_sums(
    values: NDArray[Any], starts: NDArray[np.floating], length: float, dtype: DTypeLike
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The sum of the rows in each span, and their number. Rows past the end count as 0."""
    first = np.rint(starts).astype(int)
    last = np.maximum(first + 1, np.rint(starts + length).astype(int))
    sums = [values[a:b].sum(axis=0, dtype=dtype) for a, b in zip(first, last, strict=True)]
    return np.stack(sums), (last - first).astype(np.float32)


def first_tiles(origins: Ints, count: int, level: Level) -> Ints:
    """`count` tiles taken block by block: a single row would cross many large blocks for little.

    They keep their order, and any columns after x and y.
    """
    columns, rows = (origins[:, :2] // (level.openslide_block or (1, 1))).T
    return origins[np.sort(np.lexsort((columns, rows))[:count])]


def blocks_per_tile(origins: Ints, size: int, level: Level) -> float:
    """Each block counts once. For tiles many blocks wide, those under the corners stand for all."""
    corners = origins[:, None] + [(0, 0), (0, size - 1), (size - 1, 0), (size - 1, size - 1)]
    columns, rows = (corners.reshape(-1, 2) // (level.block or (1, 1))).T
    return len(np.unique(rows << 32 | columns & 0xFFFFFFFF)) / len(origins)
