"""Which of a TIFF's pages are the slide and its levels, and what spacing the file states."""

import math
import re
from dataclasses import dataclass
from xml.etree import ElementTree

import tifffile
from tifffile import PHOTOMETRIC, TiffPage

from wsiprof.engine.readers.layout import Layout, UnsupportedLayoutError, orientation_of
from wsiprof.engine.readers.tiff_file import pages_of, subpages_of, whole_page

_MICRONS_IN_OME_UNIT = {
    **{"m": 1e6, "dm": 1e5, "cm": 1e4, "mm": 1e3, "nm": 1e-3, "pm": 1e-6, "in": 25400.0},
    **dict.fromkeys(("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "um", "micron"), 1.0),
}
_MICRONS_IN_TIFF_UNIT = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}
# A level's sides may each be rounded by a pixel, and a little more over several halvings.
_ROUNDING = 2

#: µm/px along x and along y.
_Spacing = tuple[float | None, float | None]


@dataclass(frozen=True)
class Pyramid:
    """`planes` counts the focal planes, times or pages, of which `levels` has the first.

    With `passes_over_first`, the file's first image is smaller, though not marked as a preview.
    """

    levels: list[Layout]
    mpp: float | None
    planes: int
    mpp_y: float | None = None
    passes_over_first: bool = False


def read_pyramid(file: tifffile.TiffFile) -> Pyramid:
    pages, planes, spacing = _ome_image(file) if file.is_ome else _plain_image(file)
    base, first = Layout(pages, orientation_of(pages[0])), file.pages.first
    if base.page.photometric == PHOTOMETRIC.MINISBLACK and not base.has_alpha:
        _check_channels(base.channels, base.page)
    if spacing[0] is None:
        spacing = _tagged_mpp(base.page, "X"), _tagged_mpp(base.page, "Y")
    passed_over = base.page.offset != first.offset and not (file.is_ome or first.is_reduced)
    return Pyramid(find_levels(file, base), spacing[0], planes, spacing[1], passed_over)


def main_page(file: tifffile.TiffFile) -> TiffPage:
    """The largest that is not marked as reduced, since a preview or a label may come first."""
    first = file.pages.first
    if file.is_svs and not first.is_reduced:
        return first  # A small slide's photograph may be larger, and is not always marked.
    pages = [*pages_of(file), *subpages_of(first)]
    return max(pages, key=lambda page: (not page.is_reduced, page.imagewidth * page.imagelength))


def find_levels(file: tifffile.TiffFile, base: Layout) -> list[Layout]:
    """`base` and its reductions, largest first."""
    candidates = list(zip(*map(subpages_of, base.pages), strict=False))
    if not candidates and not file.is_ome:
        candidates = [
            (page,)
            for page in pages_of(file)
            if page.is_tiled == base.page.is_tiled and (page.is_reduced or page.is_tiled)
        ]
    levels = [base]
    for candidate in sorted(candidates, key=lambda pages: -pages[0].imagewidth):
        level = Layout(candidate, base.orientation)
        if level.channels == base.channels and _is_reduction(level, base, levels[-1]):
            levels.append(level)
    return levels


def _check_channels(channels: int, page: TiffPage) -> None:
    if channels > 1 and (channels != 3 or page.bitspersample != 8):
        raise UnsupportedLayoutError(
            f"it has {channels} channels of {page.dtype}, as fluorescence does"
        )


def _plain_image(file: tifffile.TiffFile) -> tuple[list[TiffPage], int, _Spacing]:
    main = main_page(file)
    alike = sum((page.shape, page.chunks) == (main.shape, main.chunks) for page in pages_of(file))
    if alike > 1 and main.samplesperpixel == 1:
        raise UnsupportedLayoutError(f"it has {alike} grey pages, as fluorescence does")
    description = file.pages.first.description if file.is_svs else ""
    stated = re.search(r"\|\s*MPP\s*=\s*(\d*\.?\d+)", description)
    return [main], max(1, alike), (float(stated[1]) if stated else None, None)


def _ome_image(file: tifffile.TiffFile) -> tuple[list[TiffPage], int, _Spacing]:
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
        pages.append(whole_page(page))
    spacing = _ome_mpp(file, key.imagewidth, "X"), _ome_mpp(file, key.imagewidth, "Y")
    return pages, math.prod(sizes.values()) // channels, spacing


def _ome_mpp(file: tifffile.TiffFile, width: int, axis: str) -> float | None:
    try:
        for pixels in ElementTree.fromstring(file.ome_metadata or "").iterfind(".//{*}Pixels"):
            if pixels.get("SizeX") == str(width):
                unit = _MICRONS_IN_OME_UNIT[pixels.get(f"PhysicalSize{axis}Unit", "um")]
                return float(pixels.attrib[f"PhysicalSize{axis}"]) * unit
    except (ElementTree.ParseError, KeyError, ValueError):
        pass
    return None


def _tagged_mpp(page: TiffPage, axis: str) -> float | None:
    pixels, length = page.tags.valueof(f"{axis}Resolution", (0, 0))[:2]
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
