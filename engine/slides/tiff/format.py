"""The TIFF format. OpenSlide describes the files that it reads rightly, and tifffile the rest."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tifffile

from wsiprof.engine.slides import openslide_format
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.header import (
    PLAIN_TIFF_VENDORS,
    SYNTHETIC_MARK,
    TIFFFILE_VENDOR,
    Level,
    SlideHeader,
    check_level,
)
from wsiprof.engine.slides.jpeg import false_colour_notice
from wsiprof.engine.slides.openslide_handle import detect_vendor
from wsiprof.engine.slides.padding import has_same_shape
from wsiprof.engine.slides.storage import StorageError
from wsiprof.engine.slides.tiff import index, philips
from wsiprof.engine.slides.tiff.layout import JPEG, Layout, orientation_of
from wsiprof.engine.slides.tiff.metadata import SeveralScansError
from wsiprof.engine.slides.tiff.pages import check_whole, open_tiff, pages_of, steady_tiff
from wsiprof.engine.slides.tiff.pyramid import Pyramid, read_pyramid
from wsiprof.errors import InputError, first_line


def describe(path: str, file_bytes: int) -> SlideHeader | None:
    with open_tiff(path) as file:
        return _read_tiff(path, file) if file else None


def block_index(header: SlideHeader, level: Level) -> BlockIndex:
    is_known = header.vendor in (*PLAIN_TIFF_VENDORS, philips.VENDOR)
    if not (level.needs_blocks or is_known) or level.block is None:
        return openslide_format.block_index(header, level)
    try:
        with steady_tiff(header.path) as file:
            if level.needs_blocks:
                return index.index_of(read_pyramid(file).levels[level.index])
            if header.vendor == philips.VENDOR:
                return philips.read_block_index(file, level)
            levels = header.levels[: level.index + 1]
            return index.read_block_index(file, levels, header.vendor == "aperio")
    except StorageError:
        raise
    except (ValueError, TypeError, LookupError, OSError) as error:
        raise UnsupportedLayoutError(f"tifffile cannot parse it: {first_line(error)}") from None


def _read_tiff(path: str, file: tifffile.TiffFile) -> SlideHeader:
    """As OpenSlide describes it, where OpenSlide reads it rightly."""
    vendor, file_bytes = detect_vendor(path), file.filehandle.size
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
            theirs = _ask_openslide(path, file)
        is_scrambled = bool(theirs and _scrambled(theirs, file))
        # OpenSlide takes any fourth sample for alpha.
        if theirs and not is_scrambled and not base.has_unspecified_sample:
            return _amend(theirs, file, pyramid)
        base.check()
    except (InputError, EOFError):
        raise
    except SeveralScansError as refusal:
        raise InputError(f"cannot read {path}, as {refusal}; save each as a slide") from None
    except UnsupportedLayoutError as refusal:
        raise InputError(
            f"cannot read {path}, as {refusal}; convert it to an upright, tiled 8-bit RGB TIFF"
        ) from None
    except Exception as error:  # tifffile passes on whatever types a damaged tag holds.
        if vendor:
            return _leave_to_openslide(path, file)
        raise InputError(
            f"{path} has a damaged header ({first_line(error)}); copy the slide again"
        ) from None
    levels, notices = _levels(pyramid), _notices(path, pyramid)
    if any(_overrules_tag(layout.page) for layout in pyramid.levels):
        notices += (false_colour_notice(path),)
    return SlideHeader(
        path=path,
        vendor=TIFFFILE_VENDOR,
        levels=levels,
        stated_mpp=pyramid.spacing[0],
        synthetic=base.page.description.startswith(SYNTHETIC_MARK),
        file_bytes=file_bytes,
        notices=notices,
        stated_mpp_y=pyramid.spacing[1],
        objective_power=pyramid.power,
        corrected=is_scrambled or (theirs.corrected if theirs else _has_hidden_padding(levels)),
    )


def _ask_openslide(path: str, file: tifffile.TiffFile) -> SlideHeader | None:
    try:
        return openslide_format.describe(path, file.filehandle.size, file)
    except StorageError:
        raise
    except InputError:
        return None


def _leave_to_openslide(path: str, file: tifffile.TiffFile) -> SlideHeader:
    """Its levels are among the tiled pages. Labels and photographs are usually striped."""
    with suppress(TypeError, ValueError):  # A damaged index is for OpenSlide to judge.
        check_whole(page for page in pages_of(file) if page.is_tiled)
    header = openslide_format.describe(path, file.filehandle.size, file)
    if _scrambled(header, file):
        raise InputError(
            f"cannot read {path}, as OpenSlide would follow its orientation tag by mirroring each"
            " block where it lies; convert it to an upright, tiled 8-bit RGB TIFF"
        )
    return header


def _scrambled(header: SlideHeader, file: tifffile.TiffFile) -> bool:
    """A label may be turned without harm. Some vendors' levels are not of their pages' sizes."""
    sizes = {level.stored_size for level in header.levels}
    with suppress(TypeError, ValueError):
        tiled = [page for page in pages_of(file) if page.is_tiled]
        levels = [page for page in tiled if (page.imagewidth, page.imagelength) in sizes]
        return any(map(index.openslide_scrambles, levels or tiled))
    return False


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
    return page.compression == JPEG and index.is_ycbcr(page) != tagged


def _amend(header: SlideHeader, file: tifffile.TiffFile, pyramid: Pyramid) -> SlideHeader:
    """Add what OpenSlide overlooks: a described spacing or power, and levels kept in SubIFDs."""
    page, notices = pyramid.levels[0].page, _notices(header.path, pyramid)
    mpp, mpp_y = pyramid.spacing
    if mpp is not None and (file.is_ome or header.stated_mpp is None) and not file.is_svs:
        header = replace(header, stated_mpp=mpp, stated_mpp_y=mpp_y)
    if (orientation := orientation_of(page)) != 1:
        notices += (
            f"{header.name} has orientation {orientation}, and as in OpenSlide the tag is ignored;"
            " save it upright to change that",
        )
    elif page.subifds and len(header.levels) == 1:
        levels = (*header.levels, *_levels(pyramid)[1:])
        header = replace(header, levels=levels, corrected=_has_hidden_padding(levels))
    return replace(header, notices=notices, objective_power=header.objective_power or pyramid.power)


def _levels(pyramid: Pyramid) -> tuple[Level, ...]:
    """Down to the first that cannot be decoded."""
    levels = []
    with suppress(UnsupportedLayoutError):
        for layout, level in zip(pyramid.levels, pyramid.scales, strict=True):
            layout.check()
            levels.append(replace(level, block=layout.block))
    return tuple(levels)


def _has_hidden_padding(levels: tuple[Level, ...]) -> bool:
    """Whether a padded level has level 0's shape, so that its size passes for its scale."""
    return any(
        has_same_shape(levels[0], replace(level, width=size[0], height=size[1]))
        for level in levels
        if (size := level.padded_size)
    )


def _notices(path: str, pyramid: Pyramid) -> tuple[str, ...]:
    name, notices = Path(path).name, []
    if pyramid.guesses_colours:
        notices.append(f"{name} has three grey channels, which are read as red, green and blue")
    if pyramid.planes > 1:
        notices.append(f"{name} has {pyramid.planes} planes, of which the first is read")
    if pyramid.passes_over_first:
        notices.append(f"{name} has images of several sizes, of which the largest is read")
    return tuple(notices)
