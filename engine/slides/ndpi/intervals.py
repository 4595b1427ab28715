"""Decoding a block of an NDPI level: some restart intervals, one under another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsiprof.engine.slides.block_file import Stream
from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.engine.slides.jpeg import JpegDecoder, with_size
from wsiprof.engine.slides.storage import SteadyFile

_RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_END = b"\xff\xd9"
_MARKERS = frozenset([*_RESTARTS, _END])
_MARKER_BYTES = 2
_LARGEST_HEADER = 1 << 20


@dataclass(frozen=True)
class Intervals:
    """A level's JPEG is `length` bytes at `start`, in a `grid` of rows and columns of intervals.

    Each is `size` px, and a block has `stacked` of them. Their offsets in the JPEG are listed at
    `tables`: the low 32 bits, and then any high ones.
    """

    start: int
    length: int
    tables: tuple[int, ...]
    grid: tuple[int, int]
    size: tuple[int, int]
    stacked: int

    def open(self, path: str) -> "IntervalDecoder":
        with SteadyFile(path) as file:
            try:
                ranges = self.read_ranges(file)
            except UnsupportedLayoutError as error:  # It was sound when the slide was planned.
                raise OSError(str(error)) from None
            return IntervalDecoder(self, ranges, self.read_header(file, ranges))

    def read_ranges(self, file: SteadyFile) -> Ints:
        """The offset and the byte count of each interval, by row and column."""
        count = self.grid[0] * self.grid[1]
        starts = np.zeros(count, np.int64)
        for place, table in enumerate(self.tables):
            if len(data := file.read_at(table, 4 * count)) < 4 * count:
                raise OSError("the file ends early")
            starts |= np.frombuffer(data, "<u4").astype(np.int64) << 32 * place
        counts = np.diff(starts, append=self.length)
        # JPEG never doubles its pixels, so this keeps a damaged entry from causing a huge read.
        most = 6 * self.size[0] * self.size[1] + _LARGEST_HEADER
        if not (0 < starts[0] <= _LARGEST_HEADER and 0 < counts.min() <= counts.max() <= most):
            raise UnsupportedLayoutError("its list of restart markers is damaged")
        return np.stack([self.start + starts, counts], axis=1).reshape(*self.grid, 2)

    def read_header(self, file: SteadyFile, ranges: Ints) -> bytes:
        return file.read_at(self.start, int(ranges[0, 0, 0]) - self.start)


class IntervalDecoder:
    """OpenSlide decodes each interval as a JPEG of its own, so no colour crosses its borders.

    One taller JPEG is faster. It has the same pixels, as no chroma is subsampled along y. A wider
    one would not, as libjpeg blends chroma that is subsampled along x.
    """

    one_a_block = False

    def __init__(self, stored: Intervals, ranges: Ints, header: bytes) -> None:
        self._stacked, self._ranges, self._header = stored.stacked, ranges, header
        self._width, self._height = stored.size
        self._jpeg = JpegDecoder(None, ycbcr=True)
        self._headers: dict[int, bytes] = {}

    def close(self) -> None:
        pass

    def ranges(self, column: int, row: int) -> Ints:
        """With the marker before each, since damage across that spoils the interval unseen."""
        own = self._ranges[row * self._stacked : (row + 1) * self._stacked, column]
        return np.asarray(own + np.array([-_MARKER_BYTES, _MARKER_BYTES]), np.int64)

    def decode(
        self, streams: Sequence[Stream | None], column: int, row: int, out: Pixels, fill: int
    ) -> None:
        scans = [
            _between_markers(stream, is_first=not (column or row or number))
            for number, stream in enumerate(streams)
        ]
        try:
            self._decode_together(scans, out)
        except ValueError:  # Padding is forgiven only at the end of a JPEG.
            for number, scan in enumerate(scans):
                self._decode_together([scan], out[number * self._height :])

    def _decode_together(self, scans: list[memoryview], out: Pixels) -> None:
        rows = len(scans) * self._height
        if rows not in self._headers:
            self._headers[rows] = with_size(self._header, self._width, rows)
        parts: list[bytes | memoryview] = [self._headers[rows]]
        for number, scan in enumerate(scans):
            parts += scan, _RESTARTS[number % len(_RESTARTS)]
        parts[-1] = _END
        self._jpeg.decode(memoryview(b"".join(parts)), out[:rows])


def _between_markers(stream: Stream | None, is_first: bool) -> memoryview:
    """A level's first interval follows the header, and no marker."""
    if isinstance(stream, OSError):
        raise stream
    if stream is not None:
        begins = is_first or bytes(stream[:_MARKER_BYTES]) in _RESTARTS
        if begins and bytes(stream[-_MARKER_BYTES:]) in _MARKERS:
            return stream[_MARKER_BYTES:-_MARKER_BYTES]
    raise ValueError("a restart marker is not where the file lists it")
