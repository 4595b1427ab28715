"""Where a TIFF keeps its blocks."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import tifffile

from wsiprof.engine.slides.blocks import BlockFormat, BlockIndex, Codec, UnsupportedLayoutError
from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.jpeg import holds_ycbcr
from wsiprof.engine.slides.tiff.layout import JPEG, JPEG2000, Layout, displayed, orientation_of
from wsiprof.engine.slides.tiff.pages import pages_of
from wsiprof.engine.slides.tiff.segments import TiffSegments

_APERIO_YCBCR, _VIPS_JPEG2000 = 33003, 33004
_CODECS: dict[int, Codec] = {JPEG: "jpeg", **dict.fromkeys(JPEG2000, "jpeg2000")}
_HEADER_BYTES, _HEADER_TRIES = 1 << 16, 8


def pages_of_levels(file: tifffile.TiffFile, levels: Sequence[Level]) -> list[tifffile.TiffPage]:
    """The tiled page that has each level's size, or a `KeyError`. Padding may make two alike."""
    by_size: dict[tuple[int, int], list[tifffile.TiffPage]] = {}
    for page in pages_of(file):
        if page.is_tiled:
            by_size.setdefault((page.imagewidth, page.imagelength), []).append(page)
    sizes = [level.stored_size for level in levels]
    return [dict(enumerate(by_size[size]))[sizes[:n].count(size)] for n, size in enumerate(sizes)]


def read_block_index(file: tifffile.TiffFile, levels: Sequence[Level], aperio: bool) -> BlockIndex:
    """The index of the last of these levels, which start with level 0."""
    try:
        pages = pages_of_levels(file, levels)
    except KeyError:
        raise UnsupportedLayoutError("no tiled TIFF page matches the level") from None
    if aperio and len(pages) > 1 and any(0 in page.databytecounts for page in pages):
        raise UnsupportedLayoutError("OpenSlide must fill its gaps from finer levels")
    return index_of(Layout([pages[-1]]))


def openslide_scrambles(page: tifffile.TiffPage) -> bool:
    """OpenSlide never turns a slide. It ignores the tag where it decodes a block itself, and
    elsewhere lets libtiff mirror each block where it lies, for all but a plain transposition.
    """
    own_codec = page.compression in (_APERIO_YCBCR, 33005) or _is_colour_jpeg(page)
    return not own_codec and orientation_of(page) not in (1, 5)


def _is_colour_jpeg(page: tifffile.TiffPage) -> bool:
    interleaved = page.samplesperpixel == 3 and page.planarconfig == 1
    return page.compression == JPEG and interleaved and page.photometric in (2, 6)


def index_of(layout: Layout) -> BlockIndex:
    layout.check()
    page, (offsets, counts) = layout.page, layout.ranges
    firsts = np.arange(0, layout.grid[0], layout.stacked)
    one_tile = page.is_tiled and layout.planes == layout.orientation == 1
    grey = layout.channels == 1 and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
    plain = one_tile and (_is_colour_jpeg(page) or (grey and page.compression == JPEG))
    ycbcr, page_offsets = is_ycbcr(page), tuple(each.offset for each in layout.pages)
    block_format = BlockFormat(
        codec=_CODECS.get(page.compression, "other"),
        ycbcr=ycbcr,
        jpeg_tables=page.jpegtables,
        channels=layout.channels,
        segments=None if plain else TiffSegments(page_offsets, layout.orientation, ycbcr),
        shift=layout.shift,
        stream_of=memoryview if one_tile and layout.channels == 3 else None,
    )
    # A block of several segments gets their first offset and their bytes in all, as a hint.
    totals = counts[0] if one_tile else np.add.reduceat(counts.sum(axis=0), firsts)
    turned = (displayed(each, layout.orientation) for each in (offsets[0, firsts], totals))
    return BlockIndex(block_format, *turned)


def is_ycbcr(page: tifffile.TiffPage) -> bool:
    """Whether the page's blocks hold YCbCr, whatever its tag says."""
    tagged = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    if page.compression == _APERIO_YCBCR:
        return tagged or page.parent.is_svs  # Bio-Formats uses the same number for RGB.
    if page.compression != JPEG or page.samplesperpixel != 3 or page.planarconfig != 1:
        return tagged or is_libvips_ycbcr(page)
    ranges, size = (
        zip(page.dataoffsets, page.databytecounts, strict=False),
        page.parent.filehandle.size,
    )
    stored = ((offset, count) for offset, count in ranges if count and offset < size)
    for offset, count in islice(stored, _HEADER_TRIES):
        page.parent.filehandle.seek(offset)
        header = page.parent.filehandle.read(min(count, _HEADER_BYTES))
        if (answer := holds_ycbcr(header, tagged, page.parent.is_svs)) is not None:
            return answer
    return tagged


def is_libvips_ycbcr(page: tifffile.TiffPage) -> bool:
    """libvips stores JPEG 2000 in YCbCr or RGB under the same tags, so only the pixels can tell.

    In YCbCr, the last two channels stay near the middle, and vary far less than the first.
    """
    if (page.compression, page.samplesperpixel, page.planarconfig) != (_VIPS_JPEG2000, 3, 1):
        return False
    file = page.parent.filehandle
    for number in np.argsort(page.databytecounts)[: -_HEADER_TRIES - 1 : -1].tolist():
        file.seek(page.dataoffsets[number])
        stream = file.read(min(page.databytecounts[number], file.size))
        try:
            samples = np.asarray(page.decode(stream, number)[0]).reshape(-1, 3)
        except (ValueError, RuntimeError):  # A damaged block says nothing about the rest.
            continue
        middle, spread = np.median(samples, axis=0), samples.var(axis=0)
        return bool(np.abs(middle[1:] - 128).max() < 48 and spread[1:].sum() <= spread[0])
    return False
