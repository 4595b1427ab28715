"""What each slide library says about an open slide, in one form."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

# TIFF's tags for the compression, the channels and their layout: each one's default, and its value
# for JPEG of three interleaved channels.
_COLOUR_JPEG = {259: (1, 7), 277: (1, 3), 284: (1, 1)}
_MOST_TAGS = 64


class Layout(NamedTuple):
    """One level of a slide. `width` and `height` are level 0's. Few slides say if `jpeg`."""

    vendor: str
    width: int
    height: int
    slide_mpp: float | None
    downsample: float
    size: tuple[int, int]
    block: tuple[int, int] | None
    jpeg: bool | None = None


def _pair(first: Any, second: Any) -> tuple[int, int] | None:
    return (int(first), int(second)) if first and second else None


def from_properties(slide: Any, level: int, library: str) -> Layout:
    """OpenSlide and tiffslide differ only in their properties' prefix."""
    properties, (width, height) = slide.properties, slide.level_dimensions[level]
    spacing = properties.get(f"{library}.mpp-x")
    block = (
        properties.get(f"{library}.level[{level}].tile-{side}") for side in ("width", "height")
    )
    vendor = str(properties.get(f"{library}.vendor"))
    is_plain = library == "openslide" and vendor in ("aperio", "generic-tiff")
    return Layout(
        vendor=vendor,
        width=int(slide.dimensions[0]),
        height=int(slide.dimensions[1]),
        slide_mpp=float(spacing) if spacing else None,
        downsample=float(slide.level_downsamples[level]),
        size=(int(width), int(height)),
        block=_pair(*block),
        jpeg=_is_colour_jpeg(slide) if is_plain else None,
    )


def _is_colour_jpeg(slide: Any) -> bool | None:
    """OpenSlide does not say, so this reads the first page's tags, which it has just read too."""
    try:
        with open(slide._filename, "rb", 0) as file:
            head = file.read(16)
            order = "<" if head.startswith(b"II") else ">"
            is_big = struct.unpack_from(f"{order}H", head, 2) == (43,)
            place, count, tag = ("8xQ", "Q", "H10xH6x") if is_big else ("4xI", "H", "H6xH2x")
            file.seek(*struct.unpack_from(order + place, head))
            [listed] = struct.unpack(order + count, file.read(struct.calcsize(count)))
            table = file.read(min(listed, _MOST_TAGS) * struct.calcsize(order + tag))
            tags = dict(struct.iter_unpack(order + tag, table))
    except (AttributeError, OSError, struct.error):
        return None
    return all(tags.get(code, usual) == wanted for code, (usual, wanted) in _COLOUR_JPEG.items())


def from_cucim(image: Any, level: int) -> Layout:
    levels = image.resolutions
    sizes = [(int(width), int(height)) for width, height in levels["level_dimensions"]]
    return Layout(
        vendor="aperio" if "aperio" in image.metadata else "generic-tiff",
        width=sizes[0][0],
        height=sizes[0][1],
        slide_mpp=None,
        downsample=float(levels["level_downsamples"][level]),
        size=sizes[level],
        block=_pair(*levels["level_tile_sizes"][level]),
    )
