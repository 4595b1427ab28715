"""Where the tiles go: a grid on the read level, less the tiles that hold too little tissue."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from wsiprof.engine.overview import Overview
from wsiprof.engine.slides import Ints, Level
from wsiprof.errors import InputError

# Glass and unscanned areas are grey, white or black; stain has colour. A fixed threshold, unlike
# Otsu's, finds nothing on a blank slide and everything on a full one.
MIN_CHROMA = 12
CELLS_PER_TILE = 8
MAX_GRID_TILES = 20_000_000
_STRIP_ROWS = 16


def tissue_mask(overview: Overview) -> NDArray[np.bool_]:
    mask = np.empty(overview.pixels.shape[:2], bool)
    # Comparing every three neighbouring bytes, in strips that stay in the cache, is several times
    # faster than splitting the channels, though only a third of the results are wanted.
    for top in range(0, len(mask), _STRIP_ROWS):
        flat = overview.pixels[top : top + _STRIP_ROWS].reshape(-1)
        red, green, blue = flat[:-2], flat[1:-1], flat[2:]
        chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        mask[top : top + _STRIP_ROWS] = (chroma >= MIN_CHROMA)[::3].reshape(-1, len(mask[0]))
    return mask


def tile_origins(
    level: Level, size: int, overlap: float, overview: Overview, min_tissue: float
) -> Ints:
    """(N, 2) x and y in pixels of `level`, row by row. Edge tiles may overhang the slide."""
    if level.width < size or level.height < size:
        return np.empty((0, 2), np.int64)
    step = max(1, round(size * (1 - overlap)))
    xs, ys = (np.arange(0, extent - size + step, step) for extent in (level.width, level.height))
    if len(xs) * len(ys) > MAX_GRID_TILES:
        raise InputError(
            f"the grid would hold {len(xs) * len(ys):,} tiles, over the limit of"
            f" {MAX_GRID_TILES:,}; raise --tile-size or --mpp, or lower --overlap"
        )
    cells = level.downsample / overview.downsample
    by_row, heights = _span_sums(tissue_mask(overview), ys * cells, size * cells, np.uint16)
    stained, widths = _span_sums(by_row.T, xs * cells, size * cells, np.float32)
    shares = stained.T / np.outer(heights, widths)
    rows, columns = np.nonzero(shares >= min_tissue)
    return np.stack([xs[columns], ys[rows]], axis=1).astype(np.int64)


def _span_sums(
    values: NDArray[Any], starts: NDArray[np.floating], length: float, dtype: DTypeLike
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The sum of the rows in each span, and their number. Rows past the end count as 0."""
    first = np.rint(starts).astype(int)
    last = np.maximum(first + 1, np.rint(starts + length).astype(int))
    sums = [values[a:b].sum(axis=0, dtype=dtype) for a, b in zip(first, last, strict=True)]
    return np.stack(sums), (last - first).astype(np.float32)


def first_tiles(origins: Ints, count: int, level: Level) -> Ints:
    """`count` tiles taken block by block: a single row would cross many large blocks for little."""
    columns, rows = (origins // (level.block or (1, 1))).T
    return origins[np.sort(np.lexsort((columns, rows))[:count])]
