"""Which of a TIFF's pages are the slide and its levels, and what spacing the file states."""

import math
import re
from dataclasses import dataclass
from xml.etree import ElementTree

import tifffile
from tifffile import PHOTOMETRIC, TiffPage

from wsiprof.engine.readers.layout import Layout, UnsupportedLayoutError, orientation_of
from wsiprof.engine.readers.tiff import page_at

_MICRONS_IN_OME_UNIT = {
    **{"m": 1e6, "dm": 1e5, "cm": 1e4, "mm": 1e3, "nm": 1e-3, "pm": 1e-6, "in": 25400.0},
    **dict.fromkeys(("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "um", "micron"), 1.0),
}
_MICRONS_IN_TIFF_UNIT = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}
# A level's sides may each be rounded by a pixel, and a little more over several halvings.
_ROUNDING = 2


@dataclass(frozen=True)
class Pyramid:
    """`planes` counts the focal planes, times or pages, of which `levels` has the first."""

    levels: list[Layout]
    mpp: float | None
    planes: int


def read_pyramid(file: tifffile.TiffFile) -> Pyramid:
    pages, planes, mpp = _ome_image(file) if file.is_ome else _first_image(file)
    base = Layout(pages, orientation_of(pages[0]))
    if base.page.photometric == PHOTOMETRIC.MINISBLACK and not base.has_alpha:
        _check_channels(base.channels, base.page)
    candidates = [
        [page_at(file, offset) for offset in offsets]
        for offsets in zip(*(page.subifds or () for page in pages), strict=False)
    ]
    if not candidates and not file.is_ome:
        candidates = [
            [page]
            for page in map(_whole, file.pages)
            if page.is_tiled == base.page.is_tiled and (page.is_reduced or page.is_tiled)
        ]
    levels = [base]
    for candidate in sorted(candidates, key=lambda pages: -pages[0].imagewidth):
        level = Layout(candidate, base.orientation)
        if level.channels == base.channels and _is_reduction(level, base, levels[-1]):
            levels.append(level)
    return Pyramid(levels, _tagged_mpp(base.page) if mpp is None else mpp, planes)


def _whole(page: TiffPage | tifffile.TiffFrame) -> TiffPage:
    return page if isinstance(page, TiffPage) else page_at(page.parent, page.offset)


def _check_channels(channels: int, page: TiffPage) -> None:
    if channels > 1 and (channels != 3 or page.bitspersample != 8):
        raise UnsupportedLayoutError(
            f"it has {channels} channels of {page.dtype}, as fluorescence does"
        )


def _first_image(file: tifffile.TiffFile) -> tuple[list[TiffPage], int, float | None]:
    first = file.pages.first
    alike = sum((page.shape, page.chunks) == (first.shape, first.chunks) for page in file.pages)
    if alike > 1 and first.samplesperpixel == 1:
        raise UnsupportedLayoutError(f"it has {alike} grey pages, as fluorescence does")
    stated = re.search(r"\|\s*MPP\s*=\s*(\d*\.?\d+)", first.description) if file.is_svs else None
    return [first], alike, float(stated[1]) if stated else None


def _ome_image(file: tifffile.TiffFile) -> tuple[list[TiffPage], int, float | None]:
    """The largest image, since a label or a macro photograph may come first."""
    series = max(file.series, key=lambda each: each.keyframe.imagewidth * each.keyframe.imagelength)
    key = series.keyframe
    sizes = {a: n for a, n in zip(series.axes, series.shape, strict=True) if a not in key.axes}
    channels = sizes.get("C", 1) if key.samplesperpixel == 1 else 1
    _check_channels(channels, key)
    stride = math.prod(list(sizes.values())[list(sizes).index("C") + 1 :]) if channels > 1 else 1
    pages = []
    for channel in range(channels):
        page = series[channel * stride]
        if page is None or page.parent is not file:
            raise UnsupportedLayoutError("its pixels are spread over several files")
        pages.append(_whole(page))
    return pages, math.prod(sizes.values()) // channels, _ome_mpp(file, key.imagewidth)


def _ome_mpp(file: tifffile.TiffFile, width: int) -> float | None:
    try:
        for pixels in ElementTree.fromstring(file.ome_metadata or "").iterfind(".//{*}Pixels"):
            if pixels.get("SizeX") == str(width):
                unit = _MICRONS_IN_OME_UNIT[pixels.get("PhysicalSizeXUnit", "um")]
                return float(pixels.attrib["PhysicalSizeX"]) * unit
    except (ElementTree.ParseError, KeyError, ValueError):
        pass
    return None


def _tagged_mpp(page: TiffPage) -> float | None:
    pixels, length = page.tags.valueof("XResolution", (0, 0))[:2]
    unit = _MICRONS_IN_TIFF_UNIT.get(page.resolutionunit)
    if unit is None or not length:
        return None
    return float(unit * length / pixels) if pixels else math.inf


def _is_reduction(level: Layout, base: Layout, previous: Layout) -> bool:
    (width, height), (full_width, full_height) = level.size, base.size
    if not (0 < width < previous.size[0] and height):
        return False
    slack = _ROUNDING * (full_width + full_height)
    return abs(width * full_height - height * full_width) <= slack
