"""A small picture of the whole slide, built piece by piece so that memory stays bounded."""

import math
from dataclasses import dataclass

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.scale import TOLERANCE, coarsest_level
from wsiprof.engine.slides import Level, SlideHeader, read_rgb
from wsiprof.errors import InputError, first_line
from wsiprof.units import MIB

MAX_SIDE = 4096
_PIECE = 2048
# Unreadable parts are painted as stain, so that their tiles are tried and counted if they fail.
_DAMAGE = (200, 30, 30)
_CACHE_BYTES = 256 * MIB  # Four 4096 px blocks, which is all that one piece can touch.


@dataclass(frozen=True)
class Overview:
    """`downsample` is the number of level-0 pixels along one of the image's."""

    image: Image.Image
    downsample: float
    damaged: bool


def build_overview(header: SlideHeader, downsample: float) -> Overview:
    """An overview near `downsample`, or coarser where that would pass `MAX_SIDE`.

    OpenSlide reads it whichever reader was chosen, so that both get the same tiles.
    """
    longest = max(header.levels[0].width, header.levels[0].height)
    level = coarsest_level(header, max(downsample, longest / MAX_SIDE))
    factor = max(
        math.floor(downsample / level.downsample * (1 + TOLERANCE)),
        math.ceil(max(level.width, level.height) / MAX_SIDE),
    )
    image = Image.new("RGB", (-(-level.width // factor), -(-level.height // factor)), "white")
    step = max(1, _PIECE // factor) * factor
    pieces = [(x, y) for y in range(0, level.height, step) for x in range(0, level.width, step)]
    errors = []
    slide = _open(header)
    try:
        for x, y in pieces:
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
    return Overview(image, level.downsample * factor, bool(errors))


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
