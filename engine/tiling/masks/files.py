"""A mask's pixels, piece by piece, from a TIFF or an ordinary image."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.tiff.layout import Layout, displayed, orientation_of, palette_of
from wsiprof.engine.slides.tiff.pages import is_tiff
from wsiprof.engine.slides.tiff.pyramid import find_levels, main_page
from wsiprof.errors import InputError
from wsiprof.units import MIB

#: The most pixels that are decoded at once: a whole PNG, or one block of a TIFF.
MAX_PIECE_PIXELS = 160_000_000
MAX_LEVEL_PIXELS = 40_000_000_000
_MAX_PIXEL_BYTES = 8
_STRIP_PIXELS = 1 << 22
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP")
_LOSSY = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
_TOO_LARGE = "save it at a lower resolution, or as a tiled, pyramidal TIFF"

#: The top, the left, and (height, width, channels) pixels.
Piece = tuple[int, int, NDArray[Any]]


@dataclass(frozen=True)
class MaskLevel:
    """What `pieces` leaves out is zero. `palette` has the RGBA colour of each value."""

    width: int
    height: int
    pieces: Callable[[], Iterator[Piece]]
    lossy: bool
    has_alpha: bool
    palette: NDArray[Any] | None


@contextmanager
def open_mask(path: str) -> Iterator[list[MaskLevel]]:
    """The levels, largest first. No pixel is decoded until their pieces are asked for."""
    if is_tiff(path):
        with tifffile.TiffFile(path) as tiff:
            page = main_page(tiff)
            base = Layout([page], _orientation(path, page))
            yield [_tiff_level(path, layout) for layout in find_levels(tiff, base)]
        return
    with _open_image(path) as image:
        yield [_image_level(image)]


def _open_image(path: str) -> Image.Image:
    limit = f"{path} is over the limit of {MAX_PIECE_PIXELS:,} pixels; {_TOO_LARGE}"
    try:
        image = Image.open(path, formats=_IMAGE_FORMATS)
    except Image.DecompressionBombError:
        raise InputError(limit) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image; give the mask as a PNG, TIFF or GeoJSON"
        ) from None
    if image.width * image.height > MAX_PIECE_PIXELS:
        image.close()
        raise InputError(limit)
    return image


def _image_level(image: Image.Image) -> MaskLevel:
    def pieces() -> Iterator[Piece]:
        rows = max(1, _STRIP_PIXELS // image.width)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            pixels = np.asarray(strip.convert("RGB") if strip.mode == "CMYK" else strip)
            yield top, 0, np.atleast_3d(pixels)

    palette = None
    if image.mode == "P":
        swatch = image.crop((0, 0, 256, 1))
        swatch.frombytes(bytes(range(256)))
        palette = np.asarray(swatch.convert("RGBA"))[0]
    lossy = image.format in ("JPEG", "MPO", "WEBP")
    return MaskLevel(*image.size, pieces, lossy, image.mode in ("LA", "RGBA"), palette)


def _orientation(path: str, page: tifffile.TiffPage) -> int:
    """As for a slide, the tag turns only a file that OpenSlide does not read."""
    orientation = orientation_of(page)
    with suppress(InputError):
        if orientation != 1 and not read_header(path).needs_blocks:
            return 1
    return orientation


def _tiff_level(path: str, layout: Layout) -> MaskLevel:
    page = layout.page

    def pieces() -> Iterator[Piece]:
        _check_tiff_level(path, page)
        for block, (_, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=4 * MIB):
            if block is not None:
                inside = block[0, : page.imagelength - top, : page.imagewidth - left]
                rows = max(1, _STRIP_PIXELS // inside.shape[1])
                for row in range(0, len(inside), rows):
                    piece = inside[row : row + rows]
                    x, y = layout.corner_of(left, top + row, piece.shape[1], len(piece))
                    yield y, x, displayed(piece, layout.orientation)

    palette = palette_of(page)
    if palette is not None:
        palette = np.column_stack([palette, np.full(len(palette), 255)])
    has_alpha = any(page.extrasamples[-1:])
    return MaskLevel(*layout.size, pieces, page.compression in _LOSSY, has_alpha, palette)


def _check_tiff_level(path: str, page: tifffile.TiffPage) -> None:
    planes, depth, height, width, channels = page.shaped
    pixel_bytes = channels * page.bitspersample // 8
    if planes > 1 or depth > 1 or pixel_bytes > _MAX_PIXEL_BYTES:
        raise InputError(f"{path} has several planes or many channels; save the mask with one")
    block = math.prod(page.chunks) // channels
    if block > MAX_PIECE_PIXELS or width * height > MAX_LEVEL_PIXELS:
        raise InputError(
            f"{path} has {width:,} x {height:,} px in blocks of {block:,}, over the limit of"
            f" {MAX_LEVEL_PIXELS:,} in blocks of {MAX_PIECE_PIXELS:,}; {_TOO_LARGE}"
        )
    ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.float64)
    if len(ends) < math.prod(page.chunked) or ends.max() > page.parent.filehandle.size:
        raise InputError(f"{path} is truncated; copy the mask again")
