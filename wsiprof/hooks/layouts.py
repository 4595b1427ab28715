"""What each slide library says about an open slide, in one form."""

from __future__ import annotations

from typing import Any, NamedTuple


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
    return Layout(
        vendor=str(properties.get(f"{library}.vendor")),
        width=int(slide.dimensions[0]),
        height=int(slide.dimensions[1]),
        slide_mpp=float(spacing) if spacing else None,
        downsample=float(slide.level_downsamples[level]),
        size=(int(width), int(height)),
        block=_pair(*block),
        jpeg=False if " J2K/" in str(properties.get(f"{library}.comment")) else None,
    )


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
