"""The fast reader: decode a stored block once, and copy its parts into every tile that needs them.

There is no cache. A tile that spans several blocks is filled piece by piece, perhaps by several
workers, which can share it because the pieces never overlap.
"""

import os
from collections.abc import Iterator, Sequence
from time import monotonic_ns

import imagecodecs
import numpy as np
import tifffile

from wsiprof.engine.readers.job import BATCH, GROUP, ROW, Job, Reading, Source, X, Y
from wsiprof.engine.readers.tiff import JPEG
from wsiprof.engine.slides import WHITE, Ints, Pixels
from wsiprof.errors import first_line

# Neighbouring blocks are fetched in one read when no more than this lies between them.
_MERGE_GAP = 4096


class BlockReader:
    def __init__(self, source: Source) -> None:
        assert source.format is not None and source.level.block is not None
        self._source = source
        self._format = source.format
        self._width, self._height = source.level.block
        self._pixels = np.empty((self._height, self._width, 3), np.uint8)
        self._held: tuple[int, int] | None = None
        self._tiff = None if self._format.compression == JPEG else tifffile.TiffFile(source.path)
        self._fd = os.open(source.path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._fd)
        if self._tiff:
            self._tiff.close()

    def forget(self) -> None:
        """Drop the last block decoded, which is otherwise reused if the next job starts with it."""
        self._held = None

    def read(self, job: Job, buffers: Sequence[Pixels]) -> Reading:
        assert job.blocks is not None
        began = monotonic_ns()
        streams, bytes_read = self._fetch(job.blocks)
        storage_ns = monotonic_ns() - began
        reading = Reading(storage_ns=storage_ns, bytes_read=bytes_read)
        decode_ns = decoded = 0
        pieces = self._pieces(job.targets, job.blocks)
        bounds = np.searchsorted(job.targets[:, GROUP], np.arange(len(job.blocks) + 1)).tolist()
        for group, (column, row, _, count) in enumerate(job.blocks.tolist()):
            first, last = bounds[group], bounds[group + 1]
            if count and self._held != (column, row):
                began = monotonic_ns()
                try:
                    self._decode(streams[group], column, row)
                    decoded += 1
                except Exception as error:  # Each codec has its own class.
                    reading.failed.extend(range(first, last))
                    reading.error = f"block {column},{row} is unreadable: {first_line(error)}"
                    continue
                finally:
                    decode_ns += monotonic_ns() - began
            for batch, tile, to_x, to_y, x, y, width, height in pieces[first:last]:
                buffers[batch][tile, to_y : to_y + height, to_x : to_x + width] = (
                    self._pixels[y : y + height, x : x + width] if count else WHITE
                )
        reading.decode_ns = decode_ns
        reading.read_ns = storage_ns + decode_ns
        reading.pixels_decoded = decoded * self._width * self._height
        return reading

    def _pieces(self, targets: Ints, blocks: Ints) -> list[list[int]]:
        """For each target: its buffer and row, then the overlap's place in tile and block."""
        block_size = (self._width, self._height)
        block_origin = blocks[targets[:, GROUP], :2] * block_size
        tile_origin = targets[:, [X, Y]]
        start = np.maximum(block_origin, tile_origin)
        end = np.minimum(block_origin + block_size, tile_origin + self._source.size)
        columns = [targets[:, [BATCH, ROW]], start - tile_origin, start - block_origin, end - start]
        return np.hstack(columns).tolist()  # type: ignore[no-any-return]

    def _fetch(self, blocks: Ints) -> tuple[dict[int, memoryview | OSError], int]:
        streams: dict[int, memoryview | OSError] = {}
        total = 0
        for start, end, members in _merged_spans(blocks):
            try:
                data = memoryview(os.pread(self._fd, end - start, start))
            except OSError as error:
                streams.update((group, error) for group, _, _ in members)
                continue
            total += len(data)
            for group, offset, count in members:
                stream = data[offset - start : offset - start + count]
                streams[group] = stream if len(stream) == count else OSError("the file ends early")
        return streams, total

    def _decode(self, stream: memoryview | OSError, column: int, row: int) -> None:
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
                out=self._pixels,
            )
        else:
            segment = self._tiff.pages[self._format.page].decode(bytes(stream), 0)[0]
            assert segment is not None
            self._pixels[:] = segment[0]
        # Edge blocks are padded with anything.
        level = self._source.level
        self._pixels[level.height - row * self._height :] = WHITE
        self._pixels[:, level.width - column * self._width :] = WHITE
        self._held = (column, row)


def _merged_spans(blocks: Ints) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    """Byte ranges to read, each with the group, offset and count of the blocks in it."""
    stored = [(offset, count, group) for group, (*_, offset, count) in enumerate(blocks.tolist())]
    start = end = 0
    members: list[tuple[int, int, int]] = []
    for offset, count, group in sorted(block for block in stored if block[1]):
        if members and offset > end + _MERGE_GAP:
            yield start, end, members
            members = []
        if not members:
            start = offset
        end = max(end, offset + count)
        members.append((group, offset, count))
    if members:
        yield start, end, members
