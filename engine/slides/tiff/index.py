"""Where a TIFF keeps its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import tifffile
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Level
from wsiprof.engine.slides.jpeg import holds_ycbcr
from wsiprof.engine.slides.tiff.layout import (
    JPEG,
    Layout,
    UnsupportedLayoutError,
    displayed,
    orientation_of,
)
from wsiprof.engine.slides.tiff.pages import pages_of

_APERIO_YCBCR = 33003
_HEADER_BYTES, _HEADER_TRIES = 1 << 16, 8


@dataclass(frozen=True)
class BlockFormat:
    """What a worker needs to decode any block of one level.

    A block is one JPEG tile of `channels` samples, unless there are `page_offsets`, from which the
    worker learns the rest. `orientation` and `shift` are a `Layout`'s.
    """

    page: int
    compression: int
    ycbcr: bool
    jpeg_tables: bytes | None
    channels: int = 3
    page_offsets: tuple[int, ...] = ()
    orientation: int = 1
    shift: tuple[int, int] = (0, 0)

    @property
    def gpu_refusal(self) -> str | None:
        if self.compression != JPEG:
            return "it is not JPEG"
        if self.page_offsets or self.channels != 3:
            return "its blocks are not upright tiles of interleaved RGB"
        return None

    def whole_jpeg(self, stream: memoryview) -> bytes:
        """Shared tables are a stream of their own, whose end takes the place of a block's start."""
        return self.jpeg_tables[:-2] + stream[2:] if self.jpeg_tables else bytes(stream)


@dataclass(frozen=True)
class BlockIndex:
    """File offsets and byte counts, by block row and column. A count of 0 means no data."""

    format: BlockFormat
    offsets: NDArray[np.int64]
    counts: NDArray[np.int64]

    def locate(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Columns and rows, with offsets and byte counts added. Outside the slide there is none."""
        inside = ((places >= 0) & (places < self.counts.shape[::-1])).all(axis=1)
        stored = np.zeros_like(places)
        columns, rows = places[inside].T
        stored[inside] = np.stack([self.offsets[rows, columns], self.counts[rows, columns]], axis=1)
        return np.hstack([places, stored])

    def under(
        self, block: tuple[int, int], corner: tuple[int, int], size: tuple[int, int]
    ) -> NDArray[np.int64]:
        """The blocks that a rectangle touches, as `locate` gives them."""
        start = np.add(corner, self.format.shift)
        spans = map(np.arange, start // block, -(-(start + size) // block))
        return self.locate(np.stack(np.meshgrid(*spans), axis=-1).reshape(-1, 2))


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
    block_format = BlockFormat(
        page=page.index,
        compression=int(page.compression),
        ycbcr=is_ycbcr(page),
        jpeg_tables=page.jpegtables,
        channels=layout.channels,
        page_offsets=() if plain else tuple(each.offset for each in layout.pages),
        orientation=layout.orientation,
        shift=layout.shift,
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
        return tagged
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
