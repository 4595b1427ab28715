"""A small picture of the whole slide, built piece by piece so that memory stays bounded."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.job import Source
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import WHITE, Level, Pixels, SlideHeader
from wsiprof.engine.slides.open import block_index
from wsiprof.engine.slides.openslide_handle import SlideHandle, read_rgb
from wsiprof.engine.slides.scale import TOLERANCE, coarsest_level
from wsiprof.engine.tiling.tissue.cells import Mask
from wsiprof.engine.tiling.tissue.find import Tissue, find_tissue
from wsiprof.errors import InputError, first_line
from wsiprof.units import MIB

MAX_SIDE = 4096
_PIECE = 2048
_DECODED_PIECE = 1024
_LARGEST_SQUARE = 6144
_DAMAGE = (200, 30, 30)  # How unreadable parts look on the map.
_CACHE_BYTES = 256 * MIB  # Four 4096 px blocks, which is all that one piece can touch.
# Not a context variable, which the threads that build an overview would not inherit.
_listeners: list[Callable[[float], None]] = []


@dataclass(frozen=True)
class Overview:
    """`downsample` is the number of level-0 pixels along one of `pixels`.

    A `damaged` overview marks its `unreadable` pixels. `left_out` is the ink and the dark borders,
    and is set only where the slide's tiles were chosen by its `tissue`.
    """

    pixels: Pixels
    downsample: float
    damaged: bool
    from_blocks: bool = False
    unreadable: Mask | None = None
    left_out: Mask | None = None

    @cached_property
    def tissue(self) -> Tissue:
        return find_tissue(self.pixels, self.unreadable)


@contextmanager
def reporting_progress(callback: Callable[[float], None]) -> Iterator[None]:
    """Each finished piece of any overview in this process calls back with the fraction done.

    Calls come one at a time, from any thread. An overview that is built again starts again.
    """
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)


class _Progress:
    def __init__(self, pieces: int) -> None:
        self._pieces, self._done, self._lock = pieces, 0, threading.Lock()

    def advance(self) -> None:
        with self._lock:
            self._done += 1
            for callback in tuple(_listeners):
                callback(self._done / self._pieces)


def build_overview(
    header: SlideHeader, downsample: float, threads: int = 1, try_blocks: bool = True
) -> Overview:
    """An overview near `downsample`, or coarser where that would pass `MAX_SIDE`.

    It is read the same way whichever reader was chosen, so that both get the same tiles.
    """
    longest = max(header.levels[0].width, header.levels[0].height)
    level = coarsest_level(header, max(downsample, longest / MAX_SIDE))
    factor = max(
        math.floor(downsample / level.downsample * (1 + TOLERANCE)),
        math.ceil(max(level.width, level.height) / MAX_SIDE),
    )
    if try_blocks or level.needs_blocks:
        try:
            return _from_blocks(header, level, factor, threads)
        except (UnsupportedLayoutError, OSError) as error:
            if level.needs_blocks:
                raise _undecodable(header, error) from None
    return _from_openslide(header, level, factor)


def _undecodable(header: SlideHeader, error: Exception) -> InputError:
    return InputError(f"cannot decode {header.path}: {first_line(error)}; copy the slide again")


def _corners(level: Level, width: int, height: int) -> Iterator[tuple[int, int]]:
    return ((x, y) for y in range(0, level.height, height) for x in range(0, level.width, width))


def _piece_size(level: Level, factor: int) -> tuple[int, int]:
    """Whole cells of the overview. Pieces that also end where blocks do decode no block twice."""
    assert level.block is not None
    sides = []
    for block in level.block:
        whole = math.lcm(factor, block)
        unit = whole if whole <= MAX_SIDE else factor
        sides.append(-(-max(_DECODED_PIECE, block) // unit) * unit)
    width, height = sides
    if max(sides) <= _LARGEST_SQUARE:
        return width, height
    # Strips are taken a band at a time, and the reader holds the last one for the next band.
    thin = max(1, _PIECE**2 // max(sides) // factor) * factor
    return (width, thin) if width >= height else (thin, height)


def _from_blocks(header: SlideHeader, level: Level, factor: int, threads: int) -> Overview:
    """Several times faster than OpenSlide, which converts each pixel to ARGB and back."""
    index, block = block_index(header, level), level.block
    assert block is not None
    width, height = _piece_size(level, factor)
    pixels = np.full((-(-level.height // factor), -(-level.width // factor), 3), WHITE, np.uint8)
    unreadable = np.zeros(pixels.shape[:2], bool)
    own, decoded = threading.local(), threading.Event()
    errors: list[str] = []
    corners = list(_stored_corners(level, index, width, height))
    progress = _Progress(len(corners))

    def paint(corner: tuple[int, int]) -> None:
        x, y = corner
        size = min(width, level.width - x), min(height, level.height - y)
        blocks = index.under(block, corner, size)
        if not hasattr(own, "reader"):
            reader = BlockReader(Source(header.path, level, 1, index.format))
            own.reader = readers.enter_context(closing(reader))
        span = np.s_[y // factor : (y + height) // factor, x // factor : (x + width) // factor]
        place = pixels[span]
        piece = place if factor == 1 else np.empty((*size[::-1], 3), np.uint8)
        failures = own.reader.fill(piece, blocks, x, y, _DAMAGE)
        errors.extend(map(first_line, failures[:1]))
        if failures:
            unreadable[span] = _painted(piece, factor)
        if len(failures) < np.count_nonzero(blocks[:, 3]):
            decoded.set()
        if factor > 1:
            place[:] = np.asarray(Image.fromarray(piece).reduce(factor))
        progress.advance()

    # A large piece or block takes over 100 MB, so those go one at a time.
    large = max(width * height, math.prod(block)) > _PIECE**2
    with ExitStack() as readers, ThreadPoolExecutor(1 if large else threads) as pool:
        list(pool.map(paint, corners))
    if errors and not decoded.is_set():
        raise UnsupportedLayoutError(errors[0])
    lost = unreadable if errors else None
    return Overview(
        pixels, level.downsample * factor, bool(errors), from_blocks=True, unreadable=lost
    )


def _painted(piece: Pixels, factor: int) -> Mask:
    """The pixels of the overview that hold any damage."""
    painted = (piece == np.array(_DAMAGE, np.uint8)).all(axis=2)
    for axis in (0, 1):
        painted = np.logical_or.reduceat(painted, range(0, painted.shape[axis], factor), axis)
    return np.asarray(painted)


def _stored_corners(
    level: Level, index: BlockIndex, width: int, height: int
) -> Iterator[tuple[int, int]]:
    """Pieces with no data stay white, so a sparse slide costs only what it holds."""
    assert level.block is not None
    (across, down), (left, top) = level.block, index.format.shift
    for x, y in _corners(level, width, height):
        rows = slice((y + top) // down, -(-(y + top + height) // down))
        if index.counts[rows, (x + left) // across : -(-(x + left + width) // across)].any():
            yield x, y


def _from_openslide(header: SlideHeader, level: Level, factor: int) -> Overview:
    image = Image.new("RGB", (-(-level.width // factor), -(-level.height // factor)), "white")
    step = max(1, _PIECE // factor) * factor
    errors, unreadable = [], np.zeros(image.size[::-1], bool)
    corners = list(_corners(level, step, step))
    progress = _Progress(len(corners))
    with SlideHandle(header.path, level) as slide:
        slide.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
        for x, y in corners:
            try:
                piece = _read_piece(slide, level, x, y, step)
                image.paste(piece.reduce(factor), (x // factor, y // factor))
            except openslide.OpenSlideError as error:
                errors.append(error)
                _salvage(slide, level, (x, y, step), image, unreadable, factor)
            progress.advance()
    if unreadable.all():
        raise _undecodable(header, errors[0])
    lost = unreadable if errors else None
    return Overview(np.asarray(image), level.downsample * factor, bool(errors), unreadable=lost)


def _read_piece(slide: openslide.OpenSlide, level: Level, x: int, y: int, edge: int) -> Image.Image:
    width, height = min(edge, level.width - x), min(edge, level.height - y)
    return read_rgb(slide, level, np.array([x, y]), width, height)


def _salvage(
    slide: SlideHandle,
    level: Level,
    piece: tuple[int, int, int],
    image: Image.Image,
    unreadable: Mask,
    factor: int,
) -> None:
    """Read a damaged piece in block-sized parts."""
    left, top, edge = piece
    step = max(1, max(level.block or (256, 256)) // factor) * factor
    for y in range(top, min(top + edge, level.height), step):
        for x in range(left, min(left + edge, level.width), step):
            try:
                part = _read_piece(slide, level, x, y, step)
            except openslide.OpenSlideError:
                part = Image.new("RGB", (step, step), _DAMAGE)
                unreadable[y // factor :, x // factor :][: step // factor, : step // factor] = True
            image.paste(part.reduce(factor), (x // factor, y // factor))
