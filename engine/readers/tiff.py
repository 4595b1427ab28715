"""Where a TIFF keeps its blocks."""

import logging
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

JPEG = 7
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Damage is reported in our own words, once.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class UnsupportedLayoutError(Exception):
    """The blocks reader cannot serve this level. The message says why."""


@dataclass(frozen=True)
class BlockFormat:
    """What a worker needs to decode any block of one TIFF page."""

    page: int
    compression: int
    ycbcr: bool
    jpeg_tables: bytes | None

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
            return _index_of(number, page)
    raise UnsupportedLayoutError("no tiled TIFF page matches the level")


def _index_of(number: int, page: tifffile.TiffPage) -> BlockIndex:
    if page.dtype != np.uint8 or page.samplesperpixel != 3 or page.planarconfig != 1:
        raise UnsupportedLayoutError("its pixels are not interleaved 8-bit RGB")
    if page.tags.valueof("Orientation", 1) != 1:
        raise UnsupportedLayoutError("it is stored rotated or flipped")
    grid = (-(-page.imagelength // page.tilelength), -(-page.imagewidth // page.tilewidth))
    if not len(page.dataoffsets) == len(page.databytecounts) == grid[0] * grid[1]:
        raise UnsupportedLayoutError("its block index is incomplete")
    return BlockIndex(
        BlockFormat(number, int(page.compression), page.photometric == 6, page.jpegtables),
        np.array(page.dataoffsets, np.int64).reshape(grid),
        np.array(page.databytecounts, np.int64).reshape(grid),
    )


def is_truncated(path: str, file_bytes: int) -> bool:
    """Whether this is a TIFF that points past its own end. OpenSlide opens some such files."""
    with Path(path).open("rb") as raw:
        # NDPI offsets wrap at 4 GiB, so they prove nothing.
        if raw.read(4) not in _SIGNATURES or path.lower().endswith(".ndpi"):
            return False
    try:
        with tifffile.TiffFile(path) as file:
            if not file.pages:
                return True
            for page in file.pages:
                ends = np.add(page.dataoffsets, page.databytecounts, dtype=np.float64)
                if ends.max(initial=0) > file_bytes:
                    return True
            file.filehandle.seek(file.pages.next_page_offset or 0)
            link = file.filehandle.read(file.tiff.offsetsize)
            return bool(struct.unpack(file.tiff.offsetformat, link)[0] >= file_bytes)
    except (struct.error, IndexError):
        return True
    except Exception:  # Other damage is for OpenSlide to judge.
        return False
