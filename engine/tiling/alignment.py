"""Whether an overview shows its tissue where a finer level has it.

The two are compared in a few small patches. One close likeness settles it, so an ordinary slide
costs one patch. Unlikeness proves nothing, since a blank, periodic or crudely shrunk slide has
that too. Only a contradiction counts: an overview that is darker or lighter than any pixel there.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np
import openslide
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.job import Source
from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.header import WHITE, Ints, Level, Pixels, SlideHeader
from wsiprof.engine.slides.openslide_handle import SlideHandle, read_rgb
from wsiprof.engine.tiling.overview import Overview

# A patch's side, and how far it may slip, in the overview's pixels. Sizes that are rounded move
# the far end of an ordinary level by a few.
_CELLS, _SLIP = 8, 4
_MAX_PATCH = 1536
_DETAILED_PATCHES, _SURVEYED_SIDE = 4, 128
_LEAST_DETAIL, _GREY_TOLERANCE = 2, 24
_CLOSE_LIKENESS, _LIKENESS = 0.95, 0.85
_DIRECTIONS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]

_Read = Callable[[int, int, int, int], Pixels | None]


def lines_up(
    overview: Overview, header: SlideHeader, level: Level, index: BlockIndex | None
) -> bool:
    """False only on evidence. Without the level's `index`, OpenSlide reads it."""
    ratio = overview.downsample / level.downsample
    if overview.damaged or not 1 <= ratio <= _MAX_PATCH / _CELLS:
        return True
    green = overview.pixels[..., 1]  # In which every stain is dark.
    places = _telling_places(green[: int(level.height / ratio), : int(level.width / ratio)])
    likenesses = contradictions = unscanned = 0
    with _reader(header, level, index) as read:
        for row, column in places:
            patch = read(*(int(cells * ratio) for cells in (column, row, _CELLS, _CELLS)))
            if patch is None:
                continue
            top, left = max(0, row - _SLIP), max(0, column - _SLIP)
            around = green[top : row + _CELLS + _SLIP, left : column + _CELLS + _SLIP]
            likeness = _likeness(patch[..., 1], around)
            if likeness >= _LIKENESS:
                likenesses += 1
            elif _contradicts(patch[..., 1], green[row:, column:][:_CELLS, :_CELLS]):
                contradictions += 1
                unscanned += int(patch.min() == WHITE)
            if not contradictions and (likeness >= _CLOSE_LIKENESS or likenesses > 1):
                return True
    # A small level may show the whole glass, of which only parts were scanned in full.
    return contradictions - (unscanned if likenesses else 0) <= max(1, likenesses)


def _telling_places(green: Pixels) -> list[tuple[int, int]]:
    """The row and column of patches with detail both ways, then of the tissue's outermost."""
    if min(green.shape) < _CELLS:
        return []
    step = max(_CELLS, max(green.shape) // _SURVEYED_SIDE)
    patches = sliding_window_view(green, (_CELLS, _CELLS))[::step, ::step].astype(np.int16)
    places = step * np.indices(patches.shape[:2]).reshape(2, -1).T
    patches = patches.reshape(-1, _CELLS, _CELLS)
    detail = np.minimum(*(np.abs(np.diff(patches, axis=a)).mean(axis=(1, 2)) for a in (1, 2)))
    # A wrong downsample moves the origin least.
    best = np.argsort(-detail * (places + _CELLS).sum(axis=1), kind="stable")[:_DETAILED_PATCHES]
    chosen = best[detail[best] > _LEAST_DETAIL].tolist()
    shades = patches.mean(axis=(1, 2))
    if len(dark := np.flatnonzero(shades < shades.max() - _GREY_TOLERANCE)):
        chosen += dark[(places[dark] @ np.transpose(_DIRECTIONS)).argmax(axis=0)].tolist()
    return [(row, column) for row, column in places[list(dict.fromkeys(chosen))].tolist()]


def _likeness(patch: Pixels, around: Pixels) -> float:
    """The best correlation of the shrunk patch with a part of the overview `around` it."""
    shrunk = Image.fromarray(patch).resize((_CELLS, _CELLS), Image.Resampling.BOX)
    cells = np.asarray(shrunk, np.float64).ravel()
    if cells.std() < _LEAST_DETAIL:
        return 0
    parts = sliding_window_view(around, (_CELLS, _CELLS)).reshape(-1, cells.size)
    spreads = np.maximum(parts.std(axis=1), _LEAST_DETAIL) * cells.std() * cells.size
    return float((parts @ (cells - cells.mean()) / spreads).max())


def _contradicts(patch: Pixels, cells: Pixels) -> bool:
    """However a level was shrunk, each of its pixels lies between those that it was made of."""
    beyond = np.maximum(_nearby(np.minimum, patch) - cells, cells - _nearby(np.maximum, patch))
    return bool((beyond > _GREY_TOLERANCE).sum() >= _CELLS)


def _nearby(extreme: np.ufunc, patch: Pixels) -> Ints:
    """For each cell, the least or the greatest of the pixels in it and in its neighbours."""
    starts = np.arange(_CELLS) * len(patch) // _CELLS
    cells = extreme.reduceat(extreme.reduceat(patch, starts, axis=0), starts, axis=1)
    neighbours = sliding_window_view(np.pad(cells, 1, "edge"), (3, 3))
    return np.asarray(extreme.reduce(neighbours, axis=(2, 3)), np.int64)


@contextmanager
def _reader(header: SlideHeader, level: Level, index: BlockIndex | None) -> Iterator[_Read]:
    """Reads a left, top, width and height. A damaged patch is None."""

    def by_blocks(x: int, y: int, width: int, height: int) -> Pixels | None:
        assert index and level.block
        patch = np.empty((height, width, 3), np.uint8)
        blocks = index.under(level.block, (x, y), (width, height))
        return None if reader.fill(patch, blocks, x, y, (0, 0, 0)) else patch

    def by_openslide(x: int, y: int, width: int, height: int) -> Pixels | None:
        with suppress(openslide.OpenSlideError):
            return np.asarray(read_rgb(slide, level, np.array([x, y]), width, height))
        return None

    if index:
        with closing(BlockReader(Source(header.path, level, 1, index.format))) as reader:
            yield by_blocks
    else:
        with SlideHandle(header.path, level) as slide:
            yield by_openslide
