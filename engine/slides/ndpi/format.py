"""The NDPI format. OpenSlide describes it, and tifffile finds the lists of restart markers."""

from dataclasses import replace

import numpy as np
import tifffile

from wsiprof.engine.slides import openslide_format
from wsiprof.engine.slides.blocks import (
    BlockFormat,
    BlockIndex,
    UnsupportedLayoutError,
    check_not_resampled,
)
from wsiprof.engine.slides.header import Ints, Level, SlideHeader
from wsiprof.engine.slides.jpeg import restart_interval
from wsiprof.engine.slides.ndpi.intervals import Intervals
from wsiprof.engine.slides.storage import SteadyFile, StorageError
from wsiprof.engine.slides.tiff.pages import pages_of, steady_tiff
from wsiprof.errors import first_line

_VENDOR = "hamamatsu"
_LENS, _FOCAL_PLANE, _STARTS, _STARTS_HIGH = 65421, 65424, 65426, 65432
# A tile would have 29 parts in intervals of 8 rows. A block of this many stays in a core's cache.
_BLOCK_ROWS, _INTERVAL_ROWS = 64, 8


def describe(path: str, file_bytes: int) -> SlideHeader | None:
    if not path.lower().endswith(".ndpi"):
        return None
    header = openslide_format.describe(path, file_bytes)
    if header.vendor != _VENDOR:
        return header
    return replace(header, levels=tuple(map(_grouped, header.levels)))


def _grouped(level: Level) -> Level:
    if level.block is None or _BLOCK_ROWS % level.block[1] or level.block[1] == level.height:
        return level
    return replace(level, block=(level.block[0], _BLOCK_ROWS), interval=level.block)


def block_index(header: SlideHeader, level: Level) -> BlockIndex:
    if header.vendor != _VENDOR:
        return openslide_format.block_index(header, level)
    try:
        with steady_tiff(header.path, is_ndpi=True) as tiff:
            stored = _intervals(_page_of(tiff, level), level)
    except (StorageError, UnsupportedLayoutError):
        raise
    except Exception as error:  # tifffile passes on whatever types a damaged tag holds.
        raise UnsupportedLayoutError(f"tifffile cannot parse it: {first_line(error)}") from None
    check_not_resampled(level)
    with SteadyFile(header.path) as file:
        ranges = stored.read_ranges(file)
        if restart_interval(stored.read_header(file, ranges)) != stored.size:
            raise UnsupportedLayoutError("its level is not a baseline colour JPEG")
    block_format = BlockFormat("jpeg", True, None, segments=stored)
    return BlockIndex(block_format, *_hints(ranges, stored.stacked))


def _page_of(tiff: tifffile.TiffFile, level: Level) -> tifffile.TiffPage:
    pages = [page for page in pages_of(tiff) if page.tags.valueof(_LENS, 0) > 0]
    if any(page.tags.valueof(_FOCAL_PLANE) for page in pages):
        raise UnsupportedLayoutError("it has several focal planes")
    for page in pages:
        if (page.imagewidth, page.imagelength) == level.stored_size:
            return page
    raise UnsupportedLayoutError(
        f"its level {level.index} is not stored, and OpenSlide makes it from a finer one"
    )


def _intervals(page: tifffile.TiffPage, level: Level) -> Intervals:
    tables = [page.tags[code] for code in (_STARTS, _STARTS_HIGH) if code in page.tags]
    if level.interval is None or _STARTS not in page.tags:
        raise UnsupportedLayoutError(f"its level {level.index} lists no restart markers")
    width, height = level.interval
    if height != _INTERVAL_ROWS:
        raise UnsupportedLayoutError("its chroma is subsampled along y")
    grid = level.height // height, level.width // width
    if level.width % width or level.height % height:
        raise UnsupportedLayoutError("its restart intervals do not fill its level")
    for table in tables:
        is_whole = table.valueoffset + 4 * table.count <= page.parent.filehandle.size
        if (table.dtype, table.count, is_whole) != (4, grid[0] * grid[1], True):
            raise UnsupportedLayoutError("its list of restart markers is damaged")
    (start,), (length,) = page.tags["StripOffsets"].value, page.tags["StripByteCounts"].value
    if not 0 < start < page.parent.filehandle.size or not 0 < length < 1 << 48:
        raise UnsupportedLayoutError("its level lies outside the file")
    offsets = tuple(table.valueoffset for table in tables)
    return Intervals(start, length, offsets, grid, level.interval, _BLOCK_ROWS // height)


def _hints(ranges: Ints, stacked: int) -> tuple[Ints, Ints]:
    """Offsets and byte counts that share out each row of blocks, so that reading ahead covers it.

    The blocks of a row are interleaved in the file, so none has one range of its own.
    """
    firsts = np.arange(0, len(ranges), stacked)
    counts = np.add.reduceat(ranges[..., 1], firsts)
    return ranges[firsts, :1, 0] + counts.cumsum(axis=1) - counts, counts
