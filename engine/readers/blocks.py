"""The fast reader: decode a stored block once, and copy its parts into every tile that needs them.

There is no cache. A tile that spans several blocks is filled piece by piece, perhaps by several
workers, which can share it because the pieces never overlap.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from time import monotonic_ns

import numpy as np
import openslide

from wsiprof.engine.readers.job import GROUP, Job, Reading, Source, X, Y
from wsiprof.engine.readers.stamp_tiles import place_tile
from wsiprof.engine.slides.block_file import BlockFile, Stream
from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.engine.slides.jpeg import JpegDecoder
from wsiprof.engine.slides.openslide_handle import SlideHandle
from wsiprof.engine.slides.storage import PASSING_ERRORS, StorageError
from wsiprof.errors import first_line

# One stream, or one for each of the block's segments.
Stored = Stream | list[Stream | None]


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
        self._jpeg = JpegDecoder(
            self._format.jpeg_tables, self._format.ycbcr or self._format.channels == 1
        )
        self._segments = self._format.segments.open(source.path) if self._format.segments else None
        self._file = BlockFile(self._format.file or source.path)
        self._resized = source.stamp.origins() if source.stamp else set()
        self._slide: SlideHandle | None = None

    def close(self) -> None:
        self._file.close()
        if self._slide:
            self._slide.close()
        if self._segments:
            self._segments.close()

    def forget(self) -> None:
        """Drop the last block decoded, which is otherwise reused if the next job starts with it."""
        self._held = None

    def read(self, job: Job, buffers: Sequence[Pixels]) -> Reading:
        assert job.blocks is not None
        began = monotonic_ns()
        streams, bytes_read = self.fetch(job.blocks, job.upcoming)
        storage_ns = monotonic_ns() - began
        reading = Reading(storage_ns=storage_ns, bytes_read=bytes_read)
        decode_ns = decoded = 0
        pieces = job.pieces().tolist()
        if self._resized:
            self._read_resized(job, pieces, buffers, reading)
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
                    self.pixels[y : y + height, x : x + width] if count else self._source.fill
                )
        reading.decode_ns = decode_ns
        reading.read_ns += storage_ns + decode_ns
        reading.pixels_decoded = decoded * self._width * self._height
        return reading

    def _read_resized(
        self, job: Job, pieces: list[list[int]], buffers: Sequence[Pixels], reading: Reading
    ) -> None:
        """The job with such a tile's first piece has OpenSlide read it. Its pieces are emptied."""
        source, began = self._source, monotonic_ns()
        assert source.stamp
        for number, origin in enumerate(job.targets[:, [X, Y]].tolist()):
            if tuple(origin) not in self._resized:
                continue
            batch, row, to_x, to_y, *_ = pieces[number]
            pieces[number][-2:] = 0, 0
            if to_x or to_y:
                continue
            self._slide = self._slide or SlideHandle(source.path, source.level)
            try:
                tile = source.stamp.read(self._slide, origin, source.fill)
            except (openslide.OpenSlideError, StorageError) as error:
                reading.failed.append(number)
                reading.error = f"OpenSlide cannot read them: {first_line(error)}"
            else:
                place_tile(tile, buffers[batch][row])
        reading.read_ns += monotonic_ns() - began

    def fetch(self, blocks: Ints, upcoming: Ints | None = None) -> tuple[Mapping[int, Stored], int]:
        """As `BlockFile.fetch`."""
        if self._segments is None or self._segments.one_a_block:
            return self._file.fetch(blocks, upcoming)
        groups = np.flatnonzero(blocks[:, 3]).tolist()
        if not groups:
            return {}, 0
        ranges = [self._segments.ranges(*blocks[group, :2]) for group in groups]
        # All at once, since the segments of neighbouring blocks may alternate in the file.
        streams, total = self._file.fetch(np.pad(np.vstack(ranges), ((0, 0), (2, 0))), upcoming)
        spans = pairwise(accumulate(map(len, ranges), initial=0))
        stored = ([streams.get(number) for number in range(*span)] for span in spans)
        return dict(zip(groups, stored, strict=True)), total

    def fill(
        self, region: Pixels, blocks: Ints, left: int, top: int, damage: tuple[int, int, int]
    ) -> list[Exception]:
        """Read a rectangle from the `blocks` under it. Corrupt ones are painted in `damage`.

        Raises `StorageError` where the storage fails, which tells nothing about the blocks.
        """
        left, top = left + self._format.shift[0], top + self._format.shift[1]
        missing = blocks.copy()
        missing[(blocks[:, :2] == (self._held or -1)).all(axis=1), 3] = 0
        # The block that is held goes first, or another would take its place.
        streams, errors = self.fetch(missing)[0], []
        for group in np.argsort(missing[:, 3] > 0, kind="stable").tolist():
            column, row, _, count = blocks[group].tolist()
            x, y = column * self._width - left, row * self._height - top
            part = region[max(0, y) : y + self._height, max(0, x) : x + self._width]
            if not count:
                part[:] = self._source.fill
                continue
            try:
                if group in streams:
                    self.decode(streams[group], column, row)
            except Exception as error:  # Each codec has its own class.
                if isinstance(error, OSError) and error.errno in PASSING_ERRORS:
                    raise StorageError(self._source.path, error) from None
                errors.append(error)
                part[:] = damage
                continue
            part[:] = self.pixels[max(0, -y) :, max(0, -x) :][: part.shape[0], : part.shape[1]]
        return errors

    def decode(self, stream: Stored, column: int, row: int) -> None:
        """Into `pixels`."""
        if isinstance(stream, OSError):
            raise stream
        self.forget()
        if self._segments:
            streams = stream if isinstance(stream, list) else [stream]
            self._segments.decode(streams, column, row, self.pixels, self._source.fill)
            if not any(self._format.shift):
                self._fill_edges(column, row)
        else:
            assert not isinstance(stream, list)
            self._decode_jpeg(stream, column, row)
        self._held = (column, row)

    def _decode_jpeg(self, stream: memoryview, column: int, row: int) -> None:
        if (shape := self._jpeg.decode(stream, self.pixels).shape) != self.pixels.shape:
            raise ValueError(f"it holds {shape[1]} x {shape[0]} px")
        self._fill_edges(column, row)

    def _fill_edges(self, column: int, row: int) -> None:
        """Edge blocks are padded with anything."""
        level = self._source.level
        if (height := level.height - row * self._height) < self._height:
            self.pixels[max(0, height) :] = self._source.fill
        if (width := level.width - column * self._width) < self._width:
            self.pixels[:, max(0, width) :] = self._source.fill
