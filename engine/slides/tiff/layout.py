"""How one level's pixels lie in a TIFF: its stored segments, and the blocks that they make up.

A block is usually one stored tile. Where channels are stored apart it has a segment for each, and
thin strips are taken several at a time, since a tile would otherwise have hundreds of parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.units import plural

RAW, OLD_JPEG, JPEG = 1, 6, 7
JPEG2000 = (33003, 33004, 33005, 34712)
_STRIP_BLOCK_ROWS, _STRIP_BLOCK_PIXELS = 64, 1 << 22
# For each value of the orientation tag: the steps along stored rows and columns, and whether the
# two are then swapped.
_TURNS = {
    **{1: (1, 1, False), 2: (1, -1, False), 3: (-1, -1, False), 4: (-1, 1, False)},
    **{5: (1, 1, True), 6: (-1, 1, True), 7: (-1, -1, True), 8: (1, -1, True)},
}

Array = TypeVar("Array", bound=NDArray[Any])


def orientation_of(page: TiffPage) -> int:
    value = page.tags.valueof("Orientation", 1)
    return int(value) if value in _TURNS else 1


def displayed(stored: Array, orientation: int) -> Array:
    down, across, swapped = _TURNS[orientation]
    view: Any = stored[::down, ::across]
    return view.swapaxes(0, 1) if swapped else view  # type: ignore[no-any-return]


def palette_of(page: TiffPage) -> NDArray[np.uint8] | None:
    """The colour of each value, if the page has a palette."""
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    colours = page.colormap.T
    # Some writers store 8-bit colours, against the standard.
    return np.asarray(colours >> 8 if colours.max() > 255 else colours, np.uint8, order="C")


def as_stored(shown: Array, orientation: int) -> Array:
    """The inverse of `displayed`. Only the two quarter turns do not undo themselves."""
    return displayed(shown, {6: 8, 8: 6}.get(orientation, orientation))


@dataclass(frozen=True)
class Layout:
    """`pages` is one page, or one for each of red, green and blue. Sizes are width and height.

    With an `orientation`, the level is the stored image turned that way.
    """

    pages: Sequence[TiffPage]
    orientation: int = 1

    @property
    def page(self) -> TiffPage:
        return self.pages[0]

    @property
    def channels(self) -> int:
        return len(self.pages) * self.page.samplesperpixel

    @property
    def planes(self) -> int:
        return self.channels if self.page.planarconfig == 2 else len(self.pages)

    @property
    def has_alpha(self) -> bool:
        if self.page.photometric == PHOTOMETRIC.RGB:
            return self.channels == 4
        return self.channels == 2 and any(self.page.extrasamples)

    @property
    def has_unspecified_sample(self) -> bool:
        return self.channels == 4 and self.page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,)

    @property
    def size(self) -> tuple[int, int]:
        return self._turned(self.page.imagewidth, self.page.imagelength)

    @property
    def block(self) -> tuple[int, int]:
        width, height = self.segment
        return self._turned(width, height * self.stacked)

    @property
    def shift(self) -> tuple[int, int]:
        """The padding of the last blocks, where mirroring puts it before the first pixel."""
        down, across, _ = _TURNS[self.orientation]
        width, height = self.segment
        return self._turned(
            -self.page.imagewidth % width if across < 0 else 0,
            -self.page.imagelength % (height * self.stacked) if down < 0 else 0,
        )

    @cached_property
    def segment(self) -> tuple[int, int]:
        page = self.page
        if page.is_tiled:
            return page.tilewidth, page.tilelength
        rows = self._strip_block_rows if self._is_one_array else page.rowsperstrip
        return page.imagewidth, min(rows or page.imagelength, page.imagelength)

    @cached_property
    def stacked(self) -> int:
        """The number of segments, one under another, in a block."""
        return 1 if self.page.is_tiled else max(1, self._strip_block_rows // self.segment[1])

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of segments."""
        width, height = self.segment
        return -(-self.page.imagelength // height), -(-self.page.imagewidth // width)

    @cached_property
    def ranges(self) -> NDArray[np.int64]:
        """Offsets and byte counts, each by plane, row and column of segments."""
        if self._is_one_array:
            return self._cut_into_strips()
        self.check_index()
        tables = [[p.dataoffsets for p in self.pages], [p.databytecounts for p in self.pages]]
        ranges, size = np.array(tables, np.float64), self.page.parent.filehandle.size
        # A damaged entry may hold any number. One byte past the end fails without a huge read.
        past = ranges.sum(axis=0) > size
        ranges[0, past], ranges[1, past] = size, ranges[1, past] > 0
        return ranges.astype(np.int64).reshape(2, self.planes, *self.grid)

    def corner_of(self, left: int, top: int, width: int, height: int) -> tuple[int, int]:
        """The left and top of a stored rectangle, once the level is turned."""
        down, across, _ = _TURNS[self.orientation]
        return self._turned(
            left if across > 0 else self.page.imagewidth - left - width,
            top if down > 0 else self.page.imagelength - top - height,
        )

    def check_index(self) -> None:
        expected = self.planes // len(self.pages) * self.grid[0] * self.grid[1]
        lengths = {len(table) for p in self.pages for table in (p.dataoffsets, p.databytecounts)}
        if lengths != {expected} and not self._is_one_array:
            listed = plural(min(lengths), "block")
            raise UnsupportedLayoutError(f"it lists {listed} where its size needs {expected:,}")

    def check(self) -> None:
        """Raises `UnsupportedLayoutError` unless its pixels can be made into RGB."""
        page, codec = self.page, self.page.compression
        small = page.bitspersample in (1, 2, 4) and self.channels == 1
        if page.sampleformat != 1 or not (page.bitspersample == 8 or small):
            raise UnsupportedLayoutError(f"its pixels are {page.dtype}, not 8-bit")
        if page.imagedepth > 1:
            raise UnsupportedLayoutError("it is a volume")
        if codec == OLD_JPEG or codec not in tifffile.TIFF.DECOMPRESSORS:
            raise UnsupportedLayoutError(f"its compression is {getattr(codec, 'name', codec)}")
        converted = (codec == JPEG or codec in JPEG2000) and self.planes == 1
        channels: dict[int, tuple[int, ...]] = {
            PHOTOMETRIC.MINISWHITE: (1,),
            PHOTOMETRIC.MINISBLACK: (1, 3, 1 + self.has_alpha),
            PHOTOMETRIC.RGB: (3, 4),
            PHOTOMETRIC.PALETTE: (1,) if page.colormap is not None else (),
            PHOTOMETRIC.YCBCR: (3,) if converted else (),
        }
        if self.channels not in channels.get(page.photometric, ()):
            kind = getattr(page.photometric, "name", page.photometric)
            raise UnsupportedLayoutError(f"its pixels are {self.channels} channels of {kind}")

    def _turned(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if _TURNS[self.orientation][2] else (width, height)

    @property
    def _strip_block_rows(self) -> int:
        rows = min(_STRIP_BLOCK_ROWS, _STRIP_BLOCK_PIXELS // self.page.imagewidth)
        return max(1, min(rows, self.page.imagelength))

    @cached_property
    def _is_one_array(self) -> bool:
        """Raw strips that lie end to end can be cut anywhere, however large they are."""
        page = self.page
        if page.is_tiled or page.compression != RAW or page.bitspersample != 8:
            return False
        return page.predictor == 1 and all(
            each.is_contiguous and sum(each.databytecounts) >= each.nbytes for each in self.pages
        )

    def _cut_into_strips(self) -> NDArray[np.int64]:
        (width, rows), height = self.segment, self.page.imagelength
        row_bytes = width * self.channels // self.planes
        starts = [
            page.dataoffsets[0] + plane * height * row_bytes
            for page in self.pages
            for plane in range(self.planes // len(self.pages))
        ]
        tops = np.arange(0, height, rows)
        offsets = np.add.outer(starts, tops * row_bytes)
        counts = np.broadcast_to(np.minimum(rows, height - tops) * row_bytes, offsets.shape)
        return np.stack([offsets, counts])[..., None]
