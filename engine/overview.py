"""A small picture of the whole slide, built piece by piece so that memory stays bounded."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.choose import block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.tiff import JPEG
from wsiprof.engine.scale import TOLERANCE, coarsest_level
from wsiprof.engine.slides import Level, Pixels, SlideHeader, read_rgb
from wsiprof.errors import InputError, first_line
from wsiprof.units import MIB

MAX_SIDE = 4096
_PIECE = 2048
_DECODED_PIECE = 1024
# Unreadable parts are painted as stain, so that their tiles are tried and counted if they fail.
_DAMAGE = (200, 30, 30)
_CACHE_BYTES = 256 * MIB  # Four 4096 px blocks, which is all that one piece can touch.


@dataclass(frozen=True)
class Overview:
    """`downsample` is the number of level-0 pixels along one of `pixels`."""

    pixels: Pixels
    downsample: float
    damaged: bool
    from_blocks: bool = False

    @property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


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
    # Each codec has its own class of error. OpenSlide then knows the format, or maps the damage.
    with suppress(Exception):
        if try_blocks and (pixels := _from_blocks(header, level, factor, threads)) is not None:
            return Overview(pixels, level.downsample * factor, damaged=False, from_blocks=True)
    return _from_openslide(header, level, factor)


def _corners(level: Level, step: int) -> Iterator[tuple[int, int]]:
    return ((x, y) for y in range(0, level.height, step) for x in range(0, level.width, step))


def _from_blocks(header: SlideHeader, level: Level, factor: int, threads: int) -> Pixels | None:
    """Several times faster than OpenSlide, which converts each pixel to ARGB and back."""
    index = block_index(header, level)
    if index.format.compression != JPEG or level.block is None:
        return None
    # Pieces that end where blocks do decode no block twice.
    whole = math.lcm(factor, *level.block)
    unit = whole if whole <= MAX_SIDE else factor
    step = -(-max(_DECODED_PIECE, *level.block) // unit) * unit
    pixels = np.empty((-(-level.height // factor), -(-level.width // factor), 3), np.uint8)

    def paint(corner: tuple[int, int]) -> None:
        x, y = corner
        place = pixels[y // factor : (y + step) // factor, x // factor : (x + step) // factor]
        shape = (min(step, level.height - y), min(step, level.width - x), 3)
        piece = place if factor == 1 else np.empty(shape, np.uint8)
        with closing(BlockReader(Source(header.path, level, step, index.format))) as reader:
            reader.fill(piece, index, x, y)
        if factor > 1:
            place[:] = np.asarray(Image.fromarray(piece).reduce(factor))

    # A large piece takes over 100 MB, so those go one at a time.
    with ThreadPoolExecutor(threads if step <= _PIECE else 1) as pool:
        list(pool.map(paint, _corners(level, step)))
    return pixels


def _from_openslide(header: SlideHeader, level: Level, factor: int) -> Overview:
    image = Image.new("RGB", (-(-level.width // factor), -(-level.height // factor)), "white")
    step = max(1, _PIECE // factor) * factor
    errors = []
    slide = _open(header)
    try:
        for x, y in _corners(level, step):
            try:
                piece = _read_piece(slide, level, x, y, step)
                image.paste(piece.reduce(factor), (x // factor, y // factor))
            except openslide.OpenSlideError as error:
                errors.append(error)
                slide.close()  # One bad block disables the handle.
                slide = _open(header)
                _salvage(header, level, (x, y, step), image, factor)
    finally:
        slide.close()
    if errors and image.getextrema() == tuple((value, value) for value in _DAMAGE):
        raise InputError(
            f"cannot decode {header.path}: {first_line(errors[0])}; copy the slide again"
        )
    return Overview(np.asarray(image), level.downsample * factor, bool(errors))


def _open(header: SlideHeader) -> openslide.OpenSlide:
    slide = openslide.OpenSlide(header.path)
    slide.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
    return slide


def _read_piece(slide: openslide.OpenSlide, level: Level, x: int, y: int, edge: int) -> Image.Image:
    width, height = min(edge, level.width - x), min(edge, level.height - y)
    return read_rgb(slide, level, np.array([x, y]), width, height)


def _salvage(
    header: SlideHeader, level: Level, piece: tuple[int, int, int], image: Image.Image, factor: int
) -> None:
    """Read a damaged piece in block-sized parts."""
    left, top, edge = piece
    step = max(1, max(level.block or (256, 256)) // factor) * factor
    for y in range(top, min(top + edge, level.height), step):
        for x in range(left, min(left + edge, level.width), step):
            try:
                with _open(header) as slide:
                    part = _read_piece(slide, level, x, y, step)
            except openslide.OpenSlideError:
                part = Image.new("RGB", (step, step), _DAMAGE)
            image.paste(part.reduce(factor), (x // factor, y // factor))
