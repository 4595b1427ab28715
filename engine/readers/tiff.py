"""Where a TIFF keeps its blocks."""

import logging
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from wsiprof.engine.readers.jpeg import holds_ycbcr
from wsiprof.engine.readers.layout import JPEG as JPEG
from wsiprof.engine.readers.layout import Layout, displayed, orientation_of
from wsiprof.engine.readers.layout import UnsupportedLayoutError as UnsupportedLayoutError

_APERIO_YCBCR = 33003
_HEADER_BYTES, _HEADER_TRIES = 1 << 16, 8
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Damage is reported in our own words, once.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class BlockFormat:
    """What a worker needs to decode any block of one level.

    A block is one JPEG tile of `channels` samples, unless there are `page_offsets`, from which the
    worker learns the rest. `orientation` and `shift` are a `Layout`'s. `mirrored` is an
    orientation that applies to each block where it lies.
    """

    page: int
    compression: int
    ycbcr: bool
    jpeg_tables: bytes | None
    channels: int = 3
    page_offsets: tuple[int, ...] = ()
    orientation: int = 1
    shift: tuple[int, int] = (0, 0)
    mirrored: int = 1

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


def read_block_index(path: str, width: int, height: int, aperio: bool) -> BlockIndex:
    """The index of the tiled page that has this size."""
    with tifffile.TiffFile(path) as file:
        finer_gaps = False
        for number, page in enumerate(file.pages):
            if not isinstance(page, tifffile.TiffPage) or not page.is_tiled:
                continue
            finer_gaps |= 0 in page.databytecounts
            if (page.imagewidth, page.imagelength) != (width, height):
                continue
            if aperio and number and finer_gaps:
                raise UnsupportedLayoutError("OpenSlide must fill its gaps from finer levels")
            return index_of(Layout([page]), openslide_mirroring(page))
    raise UnsupportedLayoutError("no tiled TIFF page matches the level")


def openslide_mirroring(page: tifffile.TiffPage) -> int:
    """OpenSlide never turns a slide. It ignores the tag where it decodes a block itself, and
    elsewhere lets libtiff mirror each block where it lies.
    """
    own_codec = page.compression in (_APERIO_YCBCR, 33005) or _is_colour_jpeg(page)
    return 1 if own_codec else (orientation_of(page) - 1) % 4 + 1


def _is_colour_jpeg(page: tifffile.TiffPage) -> bool:
    interleaved = page.samplesperpixel == 3 and page.planarconfig == 1
    return page.compression == JPEG and interleaved and page.photometric in (2, 6)


def index_of(layout: Layout, mirrored: int = 1) -> BlockIndex:
    layout.check()
    page, (offsets, counts) = layout.page, layout.ranges
    firsts = np.arange(0, layout.grid[0], layout.stacked)
    one_tile = page.is_tiled and layout.planes == layout.orientation == mirrored == 1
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
        mirrored=mirrored,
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
    stored = (at for at in zip(page.dataoffsets, page.databytecounts, strict=False) if at[1])
    for offset, count in islice(stored, _HEADER_TRIES):
        page.parent.filehandle.seek(offset)
        header = page.parent.filehandle.read(min(count, _HEADER_BYTES))
        if (answer := holds_ycbcr(header, tagged)) is not None:
            return answer
    return tagged


def page_at(file: tifffile.TiffFile, offset: int) -> tifffile.TiffPage:
    file.filehandle.seek(offset)
    return tifffile.TiffPage(file, 0)


@contextmanager
def open_tiff(path: str) -> Iterator[tifffile.TiffFile | None]:
    """None for other formats, and for damage that is for OpenSlide to judge.

    Raises `EOFError` for a TIFF that points past its own end. OpenSlide opens some such files.
    """
    with Path(path).open("rb") as raw:
        # NDPI offsets wrap at 4 GiB, so they prove nothing.
        is_tiff = raw.read(4) in _SIGNATURES and not path.lower().endswith(".ndpi")
    with ExitStack() as stack:
        file, cut = None, False
        try:
            if is_tiff:
                file = stack.enter_context(tifffile.TiffFile(path))
                file.pages.cache = True
                cut = _points_past_end(file)
        except (struct.error, IndexError):
            cut = True
        except Exception:
            file = None
        if cut:
            raise EOFError(path)
        yield file


def _points_past_end(file: tifffile.TiffFile) -> bool:
    if not file.pages:
        return True
    size = file.filehandle.size
    for page in file.pages:
        if any(offset >= size for offset in page.subifds or ()):
            return True
        for each in (page, *(page_at(file, offset) for offset in page.subifds or ())):
            ends = np.add(each.dataoffsets, each.databytecounts, dtype=np.float64)
            if ends.max(initial=0) > size:
                return True
    file.filehandle.seek(file.pages.next_page_offset or 0)
    link = file.filehandle.read(file.tiff.offsetsize)
    return bool(struct.unpack(file.tiff.offsetformat, link)[0] >= size)
