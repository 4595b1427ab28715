"""The fast reader: decode a stored block once, and copy its parts into every tile that needs them.

There is no cache. A tile that spans several blocks is filled piece by piece, perhaps by several
workers, which can share it because the pieces never overlap.
"""

import math
from collections.abc import Sequence
from time import monotonic_ns

import imagecodecs
import numpy as np
import tifffile

from wsiprof.engine.readers.fetch import BlockFile, Stream
from wsiprof.engine.readers.job import GROUP, Job, Reading, Source
from wsiprof.engine.readers.tiff import JPEG, BlockIndex
from wsiprof.engine.slides import WHITE, Pixels
from wsiprof.errors import first_line

_UNDECODED = 128


def decode_buffer(shape: tuple[int, ...]) -> Pixels:
    """Memory that is not aligned to 32 bytes, on purpose.

    Into aligned memory libjpeg-turbo writes past the cache, which makes a small block 20% slower.
    """
    size = math.prod(shape)
    memory = np.empty(size + 32, np.uint8)
    start = (8 - memory.ctypes.data) % 32
    return memory[start : start + size].reshape(shape)


class BlockReader:
    """`spare` is an earlier reader's `pixels`, which saves mapping fresh memory for a block."""

    def __init__(self, source: Source, spare: Pixels | None = None) -> None:
        assert source.format is not None and source.level.block is not None
        self._source = source
        self._format = source.format
        self._width, self._height = source.level.block
        shape = (self._height, self._width, 3)
        fits = spare is not None and spare.shape == shape
        self.pixels = spare if spare is not None and fits else decode_buffer(shape)
        self._held: tuple[int, int] | None = None
        self._tiff = None if self._format.compression == JPEG else tifffile.TiffFile(source.path)
        self._file = BlockFile(source.path)

    def close(self) -> None:
        self._file.close()
        if self._tiff:
            self._tiff.close()

    def forget(self) -> None:
        """Drop the last block decoded, which is otherwise reused if the next job starts with it."""
        self._held = None

    def read(self, job: Job, buffers: Sequence[Pixels]) -> Reading:
        assert job.blocks is not None
        began = monotonic_ns()
        streams, bytes_read = self._file.fetch(job.blocks, job.upcoming)
        storage_ns = monotonic_ns() - began
        reading = Reading(storage_ns=storage_ns, bytes_read=bytes_read)
        decode_ns = decoded = 0
        pieces = job.pieces().tolist()
        bounds = np.searchsorted(job.targets[:, GROUP], np.arange(len(job.blocks) + 1)).tolist()
        for group, (column, row, _, count) in enumerate(job.blocks.tolist()):
            first, last = bounds[group], bounds[group + 1]
            if count and self._held != (column, row):
                began = monotonic_ns()
                try:
                    self.decode(streams[group], column, row)
                    decoded += 1
                except Exception as error:  # Each codec has its own class.
                    reading.failed.extend(range(first, last))
                    reading.error = f"block {column},{row} is unreadable: {first_line(error)}"
                    continue
                finally:
                    decode_ns += monotonic_ns() - began
            for batch, tile, to_x, to_y, x, y, width, height in pieces[first:last]:
                buffers[batch][tile, to_y : to_y + height, to_x : to_x + width] = (
                    self.pixels[y : y + height, x : x + width] if count else WHITE
                )
        reading.decode_ns = decode_ns
        reading.read_ns = storage_ns + decode_ns
        reading.pixels_decoded = decoded * self._width * self._height
        return reading

    def fill(self, region: Pixels, index: BlockIndex, left: int, top: int) -> None:
        """Read a rectangle that lies inside the level. Raises if a block seems to be damaged."""
        right, bottom = left + region.shape[1], top + region.shape[0]
        rows = np.arange(top // self._height, -(-bottom // self._height))
        columns = np.arange(left // self._width, -(-right // self._width))
        blocks = index.locate(np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2))
        streams, _ = self._file.fetch(blocks)
        for group, (column, row, _, count) in enumerate(blocks.tolist()):
            x, y = column * self._width - left, row * self._height - top
            part = region[max(0, y) : y + self._height, max(0, x) : x + self._width]
            if not count:
                part[:] = WHITE
                continue
            if self._held != (column, row):
                self.decode(streams[group], column, row)
            part[:] = self.pixels[max(0, -y) :, max(0, -x) :][: part.shape[0], : part.shape[1]]
            # libjpeg only warns of a stream that ends early, and leaves the rest this grey.
            if (part[-1, -1] == _UNDECODED).all():
                raise ValueError(f"block {column},{row} may be cut short")

    def decode(self, stream: Stream, column: int, row: int) -> None:
        """Into `pixels`."""
        if isinstance(stream, OSError):
            raise stream
        self.forget()
        if self._tiff is None:
            # As in OpenSlide, the tag decides the colour space: Aperio's RGB streams do not say.
            imagecodecs.jpeg8_decode(
                stream,  # type: ignore[arg-type]  # It takes any buffer.
                tables=self._format.jpeg_tables,
                colorspace="YCbCr" if self._format.ycbcr else "RGB",
                outcolorspace="RGB",
                out=self.pixels,
            )
        else:
            segment = self._tiff.pages[self._format.page].decode(bytes(stream), 0)[0]
            assert segment is not None
            self.pixels[:] = segment[0]
        # Edge blocks are padded with anything.
        level = self._source.level
        if (height := level.height - row * self._height) < self._height:
            self.pixels[height:] = WHITE
        if (width := level.width - column * self._width) < self._width:
            self.pixels[:, width:] = WHITE
        self._held = (column, row)
