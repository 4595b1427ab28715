"""Whether OpenSlide or tifffile describes a slide, and what the user should know of the result."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide
import tifffile

from wsiprof.engine.header import (
    PLAIN_TIFF_VENDORS,
    SYNTHETIC_MARK,
    TIFFFILE_VENDOR,
    Level,
    SlideHeader,
)
from wsiprof.engine.readers import tiff
from wsiprof.engine.readers.layout import Layout, UnsupportedLayoutError, orientation_of
from wsiprof.engine.readers.pyramid import Pyramid, read_pyramid
from wsiprof.engine.readers.tiff_file import check_whole, open_tiff, pages_of
from wsiprof.engine.slide_limits import check_level
from wsiprof.errors import InputError, first_line

# Scanners' two spacings differ by a fraction of a percent.
_SQUARE_TOLERANCE = 0.02


def describe_slide(path: str, file_bytes: int) -> SlideHeader:
    """Raises `EOFError` for a file that is cut short."""
    with open_tiff(path) as file:
        header = _read_tiff(path, file) if file else _read_with_openslide(path, file_bytes)
    across, down = header.stated_mpp, header.stated_mpp_y
    if (
        across
        and down
        and math.isfinite(across + down)
        and abs(down / across - 1) > _SQUARE_TOLERANCE
    ):
        notice = (
            f"{header.name} has {across:.4g} µm/px along x and {down:.4g} along y; its pixels are"
            " taken as square, so its tiles are stretched; resample it to change that"
        )
        return replace(header, notices=(*header.notices, notice))
    return header


def _read_with_openslide(path: str, file_bytes: int) -> SlideHeader:
    try:
        with openslide.OpenSlide(path) as slide:
            return _describe(path, slide, file_bytes)
    except openslide.OpenSlideUnsupportedFormatError:
        raise InputError(
            f"{path} is not a slide that OpenSlide or tifffile reads; give an SVS, NDPI, MRXS, SCN,"
            " DICOM or TIFF file, or convert it to a tiled JPEG TIFF"
        ) from None
    except openslide.OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot open {path}: {first_line(error)}; if the file is whole, convert it"
            " to a tiled JPEG TIFF"
        ) from None


def _read_tiff(path: str, file: tifffile.TiffFile) -> SlideHeader:
    """As OpenSlide describes it, where OpenSlide reads it rightly."""
    vendor, file_bytes = openslide.OpenSlide.detect_format(path), file.filehandle.size
    if vendor and vendor not in PLAIN_TIFF_VENDORS:
        return _leave_to_openslide(path, file)
    try:
        pyramid = read_pyramid(file)
        base = pyramid.levels[0]
        for layout in pyramid.levels:
            # Before anything is sized by them. An empty image has no blocks to measure.
            check_level(path, layout.size, layout.block if min(layout.size) else None)
            layout.check_index()
            check_whole(layout.pages)
        theirs = None
        if vendor and not _openslide_misreads(file, base):
            with suppress(InputError):
                theirs = _read_with_openslide(path, file_bytes)
        if theirs:
            return _amend(theirs, file, pyramid)
        base.check()
    except (InputError, EOFError):
        raise
    except UnsupportedLayoutError as refusal:
        raise InputError(
            f"cannot read {path}, as {refusal}; convert it to a tiled 8-bit RGB TIFF"
        ) from None
    except Exception as error:  # tifffile passes on whatever types a damaged tag holds.
        if vendor:
            return _leave_to_openslide(path, file)
        raise InputError(
            f"{path} has a damaged header ({first_line(error)}); copy the slide again"
        ) from None
    synthetic = base.page.description.startswith(SYNTHETIC_MARK)
    levels, notices = _levels(pyramid), _notices(path, pyramid)
    if any(_overrules_tag(layout.page) for layout in pyramid.levels):
        notices += (
            f"{Path(path).name} has a colour tag that its JPEG streams contradict, and is read as"
            " they say; check its colours",
        )
    return SlideHeader(
        path, TIFFFILE_VENDOR, levels, pyramid.mpp, synthetic, file_bytes, notices, pyramid.mpp_y
    )


def _leave_to_openslide(path: str, file: tifffile.TiffFile) -> SlideHeader:
    """Its levels are among the tiled pages. Labels and photographs are usually striped."""
    with suppress(TypeError, ValueError):  # A damaged index is for OpenSlide to judge.
        check_whole(page for page in pages_of(file) if page.is_tiled)
    return _read_with_openslide(path, file.filehandle.size)


def _openslide_misreads(file: tifffile.TiffFile, base: Layout) -> bool:
    """It would show a preview, a label or one channel, take a false colour tag's word, overflow
    grey, or open the file and then fail on every block.
    """
    page, kinds = base.page, tifffile.PHOTOMETRIC
    if page.offset != file.pages.first.offset or page.bitspersample not in (2, 4, 8, 16):
        return True
    if page.photometric == kinds.MINISBLACK:
        return base.channels > 1
    return _overrules_tag(page)


def _overrules_tag(page: tifffile.TiffPage) -> bool:
    tagged = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    return page.compression == tiff.JPEG and tiff.is_ycbcr(page) != tagged


def _amend(header: SlideHeader, file: tifffile.TiffFile, pyramid: Pyramid) -> SlideHeader:
    """Add what OpenSlide overlooks: OME's spacing, and levels that are kept in SubIFDs."""
    page, notices = pyramid.levels[0].page, _notices(header.path, pyramid)
    if pyramid.mpp is not None and (file.is_ome or header.stated_mpp is None) and not file.is_svs:
        header = replace(header, stated_mpp=pyramid.mpp, stated_mpp_y=pyramid.mpp_y)
    if pyramid.levels[0].has_unspecified_sample:
        notices += (f"{header.name} has a fourth sample, which as in OpenSlide is taken as alpha",)
    if (orientation := orientation_of(page)) != 1:
        effect = "the tag is ignored"
        if tiff.openslide_mirroring(page) != 1:
            effect = "each block is mirrored where it lies, which breaks the picture at its edges"
        notices += (
            f"{header.name} has orientation {orientation}, and as in OpenSlide {effect};"
            " save it upright to change that",
        )
    elif page.subifds and len(header.levels) == 1:
        header = replace(header, levels=(*header.levels, *_levels(pyramid)[1:]))
    return replace(header, notices=notices)


def _levels(pyramid: Pyramid) -> tuple[Level, ...]:
    """Down to the first that cannot be decoded. Downsamples are worked out as OpenSlide's are."""
    full_width, full_height = pyramid.levels[0].size
    levels = []
    with suppress(UnsupportedLayoutError):
        for index, layout in enumerate(pyramid.levels):
            layout.check()
            width, height = layout.size
            downsample = (full_width / width + full_height / height) / 2
            levels.append(Level(index, width, height, downsample, layout.block, needs_blocks=True))
    return tuple(levels)


def _notices(path: str, pyramid: Pyramid) -> tuple[str, ...]:
    name, base, notices = Path(path).name, pyramid.levels[0], []
    if base.channels == 3 and base.page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        notices.append(f"{name} has three grey channels, which are read as red, green and blue")
    if pyramid.planes > 1:
        notices.append(f"{name} has {pyramid.planes} planes, of which the first is read")
    if pyramid.passes_over_first:
        notices.append(f"{name} has images of several sizes, of which the largest is read")
    return tuple(notices)


def _describe(path: str, slide: openslide.OpenSlide, file_bytes: int) -> SlideHeader:
    properties = slide.properties
    levels = []
    for index, (width, height) in enumerate(slide.level_dimensions):
        block_width, block_height = (
            int(properties.get(f"openslide.level[{index}].tile-{side}", 0))
            for side in ("width", "height")
        )
        block = (block_width, block_height) if block_width and block_height else None
        levels.append(Level(index, width, height, slide.level_downsamples[index], block))
    mpp, mpp_y = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
    bounds = [properties.get(f"openslide.bounds-{part}") for part in ("x", "y", "width", "height")]
    x, y, width, height = (int(value or 0) for value in bounds)
    power = properties.get("openslide.objective-power")
    return SlideHeader(
        path=path,
        vendor=properties["openslide.vendor"],
        levels=tuple(levels),
        stated_mpp=float(mpp) if mpp else None,
        synthetic=properties.get("openslide.comment", "").startswith(SYNTHETIC_MARK),
        file_bytes=file_bytes,
        stated_mpp_y=float(mpp_y) if mpp_y else None,
        objective_power=float(power) if power else None,
        bounds=(x, y, width, height) if width and height else None,
    )
