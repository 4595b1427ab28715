"""Where the tiles go: a grid on the read level, less the tiles that hold too little tissue."""

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.overview import Overview
from wsiprof.engine.slides import Ints, Level
from wsiprof.errors import InputError

# Glass and unscanned areas are grey, white or black; stain has colour. A fixed threshold, unlike
# Otsu's, finds nothing on a blank slide and everything on a full one.
MIN_CHROMA = 12
CELLS_PER_TILE = 8
MAX_GRID_TILES = 20_000_000


def tissue_mask(overview: Overview) -> NDArray[np.bool_]:
    red, green, blue = (np.asarray(band) for band in overview.image.split())
    chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return np.asarray(chroma >= MIN_CHROMA)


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
    mask = tissue_mask(overview)
    by_column = _span_means(mask.T, xs * cells, size * cells)
    rows, columns = np.nonzero(_span_means(by_column.T, ys * cells, size * cells) >= min_tissue)
    return np.stack([xs[columns], ys[rows]], axis=1).astype(np.int64)


def _span_means(
    values: NDArray[np.bool_] | NDArray[np.float32], starts: NDArray[np.floating], length: float
) -> NDArray[np.float32]:
    """The mean of the rows in each span. Rows past the end count as 0."""
    first = np.rint(starts).astype(int)
    last = np.maximum(first + 1, np.rint(starts + length).astype(int))
    sums = [values[a:b].sum(axis=0, dtype=np.float32) for a, b in zip(first, last, strict=True)]
    return np.asarray(np.stack(sums) / (last - first)[:, None], np.float32)


def first_tiles(origins: Ints, count: int, level: Level) -> Ints:
    """`count` tiles taken block by block: a single row would cross many large blocks for little."""
    columns, rows = (origins // (level.block or (1, 1))).T
    return origins[np.sort(np.lexsort((columns, rows))[:count])]
