"""Which of a TIFF's pages are the slide and its levels, and what spacing the file states."""

import math
from dataclasses import dataclass, replace

import tifffile
from tifffile import PHOTOMETRIC, TiffPage

from wsiprof.engine.slides import padding
from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.tiff import metadata
from wsiprof.engine.slides.tiff.index import is_libvips_ycbcr
from wsiprof.engine.slides.tiff.layout import Layout, orientation_of
from wsiprof.engine.slides.tiff.pages import pages_of, subpages_of, whole_page


@dataclass(frozen=True)
class Pyramid:
    """`planes` counts the focal planes, times or pages, of which `levels` has the first.

    With `passes_over_first`, the file's first image is smaller, though not marked as a preview.
    With `guesses_colours`, nothing says which of three grey channels is which.
    """

    levels: list[Layout]
    planes: int
    spacing: metadata.Spacing
    power: float | None
    guesses_colours: bool
    scales: tuple[Level, ...] = ()
    passes_over_first: bool = False


def read_pyramid(file: tifffile.TiffFile) -> Pyramid:
    image = _ome_image(file) if file.is_ome else _plain_image(file)
    base, first = image.levels[0], file.pages.first
    if base.page.photometric == PHOTOMETRIC.MINISBLACK and not base.has_alpha:
        _check_channels(base.channels, base.page)
    spacing = image.spacing
    if spacing[0] is None:
        spacing = metadata.tagged_mpp(base.page, "X"), metadata.tagged_mpp(base.page, "Y")
    passed_over = base.page.offset != first.offset and not (file.is_ome or first.is_reduced)
    found = _reductions(file, base)
    return replace(
        image,
        levels=[layout for layout, _ in found],
        scales=tuple(level for _, level in found),
        spacing=spacing,
        passes_over_first=passed_over,
    )


def main_page(file: tifffile.TiffFile) -> TiffPage:
    """The largest that is not marked as reduced, since a preview or a label may come first."""
    first = file.pages.first
    if file.is_svs and not first.is_reduced:
        return first  # A small slide's photograph may be larger, and is not always marked.
    pages = [*pages_of(file), *subpages_of(first)]
    return max(pages, key=lambda page: (not page.is_reduced, page.imagewidth * page.imagelength))


def find_levels(file: tifffile.TiffFile, base: Layout) -> list[Layout]:
    """`base` and those of its reductions that show just what it does, largest first."""
    return [layout for layout, level in _reductions(file, base) if not level.padded_size]


def _reductions(file: tifffile.TiffFile, base: Layout) -> list[tuple[Layout, Level]]:
    """`base` and its reductions, largest first, each with its scale."""
    candidates = list(zip(*map(subpages_of, base.pages), strict=False))
    if not candidates and not file.is_ome:
        candidates = [
            (page,)
            for page in pages_of(file)
            if page.is_tiled == base.page.is_tiled and (page.is_reduced or page.is_tiled)
        ]
    if candidates and is_libvips_ycbcr(base.page):
        candidates = []  # It converts each level's colours once more, which spoils them.
    candidates.sort(key=lambda pages: -pages[0].imagewidth)
    others = (Layout(pages, base.orientation) for pages in candidates)
    layouts = [base, *(each for each in others if _is_smaller(each, base))]
    sized = [_sized(layout, base) for layout in layouts]
    stated = metadata.stated_downsamples([layout.page for layout in layouts])
    found = [(base, sized[0])]
    for layout, level in list(zip(layouts, padding.settle(sized, stated), strict=True))[1:]:
        if level is None or level.width >= found[-1][1].width:
            continue
        # Turning would put the padding before the picture.
        if base.orientation == 1 if level.padded_size else padding.has_same_shape(sized[0], level):
            found.append((layout, replace(level, index=len(found))))
    return found


def _is_smaller(layout: Layout, base: Layout) -> bool:
    (width, height), (full_width, full_height) = layout.size, base.size
    fits = 0 < width <= full_width and 0 < height <= full_height
    return fits and layout.size != base.size and layout.channels == base.channels


def _sized(layout: Layout, base: Layout) -> Level:
    """With the downsample worked out as OpenSlide's is."""
    (width, height), (full_width, full_height) = layout.size, base.size
    downsample = 1.0 if layout is base else (full_width / width + full_height / height) / 2
    block = layout.block if layout.page.is_tiled else None
    return Level(0, width, height, downsample, block, needs_blocks=True)


def _check_channels(channels: int, page: TiffPage) -> None:
    if channels > 1 and (channels != 3 or page.bitspersample != 8):
        raise UnsupportedLayoutError(
            f"it has {channels} channels of {page.dtype}, as fluorescence does"
        )


def _is_three_greys(base: Layout) -> bool:
    return base.channels == 3 and base.page.photometric == PHOTOMETRIC.MINISBLACK


def _plain_image(file: tifffile.TiffFile) -> Pyramid:
    main = main_page(file)
    alike = sum((page.shape, page.chunks) == (main.shape, main.chunks) for page in pages_of(file))
    if alike > 1 and main.samplesperpixel == 1:
        raise UnsupportedLayoutError(f"it has {alike} grey pages, as fluorescence does")
    base, spacing = Layout([main], orientation_of(main)), metadata.described_spacing(file)
    power = metadata.described_power(file.pages.first.description + main.description)
    return Pyramid([base], max(1, alike), spacing, power, _is_three_greys(base))


def _ome_image(file: tifffile.TiffFile) -> Pyramid:
    """The largest image, since a label or a macro photograph may come first."""
    series = max(file.series, key=lambda each: each.keyframe.imagewidth * each.keyframe.imagelength)
    key = series.keyframe
    described = metadata.OmeImage(file, key.imagewidth, key.imagelength)
    described.check_alone()
    sizes = {a: n for a, n in zip(series.axes, series.shape, strict=True) if a not in key.axes}
    channels = sizes.get("C", 1) if key.samplesperpixel == 1 else 1
    _check_channels(channels, key)
    stride = math.prod(list(sizes.values())[list(sizes).index("C") + 1 :]) if channels > 1 else 1
    order = described.channel_order() if channels > 1 else None
    pages = []
    for channel in order or range(channels):
        page = series[channel * stride]
        if page is None or page.parent is not file:
            raise UnsupportedLayoutError("its pixels are spread over several files")
        pages.append(whole_page(page))
    base, planes = Layout(pages, orientation_of(pages[0])), math.prod(sizes.values()) // channels
    guessed = _is_three_greys(base) and order is None
    return Pyramid([base], planes, described.spacing, described.power, guessed)
