"""Where a level's blocks lie in their file, and how they are decoded, in any format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from wsiprof.engine.slides.block_file import Stream
from wsiprof.engine.slides.header import Ints, Level, Pixels

Codec = Literal["jpeg", "jpeg2000", "other"]


class UnsupportedLayoutError(Exception):
    """The blocks reader cannot serve this level. The message says why."""


def check_not_resampled(level: Level) -> None:
    """For formats whose tiles must be the same from either reader."""
    if level.is_resampled and not level.needs_blocks:
        raise UnsupportedLayoutError(
            f"its level {level.index} has a fractional downsample, at which OpenSlide blends pixels"
        )


class Segments(Protocol):
    """Decodes blocks that are not plain JPEG. Each may be stored as several byte ranges."""

    @property
    def one_a_block(self) -> bool:
        """Whether each block is the one range that the index gives."""

    def ranges(self, column: int, row: int) -> Ints:
        """The offset and the byte count of each of a block's segments, unless `one_a_block`."""

    def decode(
        self, streams: Sequence[Stream | None], column: int, row: int, out: Pixels, fill: int
    ) -> None:
        """`streams` are in the order of `ranges`. A segment that has None gets the `fill`."""

    def close(self) -> None: ...


class SegmentsOpener(Protocol):
    """It goes to the workers with each job, so it must be small, hashable and picklable."""

    def open(self, path: str) -> Segments: ...


@dataclass(frozen=True)
class BlockFormat:
    """What a worker needs to decode any block of one level.

    A block is one JPEG stream of `channels` samples, unless the format has `segments`. `shift` is
    how far the picture's corner lies inside the first block. The blocks are in the slide's own
    file, unless the format names another `file`. Where a block's bytes hold one upright
    codestream of three channels, which is what a GPU can decode, `stream_of` gives that.
    """

    codec: Codec
    ycbcr: bool
    jpeg_tables: bytes | None
    channels: int = 3
    segments: SegmentsOpener | None = None
    shift: tuple[int, int] = (0, 0)
    file: str | None = None
    stream_of: Callable[[memoryview], memoryview] | None = None

    @property
    def is_plain_jpeg(self) -> bool:
        """Whether each block is a colour JPEG stream, in the slide's own file."""
        return self.codec == "jpeg" and not (self.segments or self.file) and self.channels == 3


@dataclass(frozen=True)
class BlockIndex:
    """File offsets and byte counts, by block row and column. A count of 0 means no data."""

    format: BlockFormat
    offsets: Ints
    counts: Ints

    def locate(self, places: Ints) -> Ints:
        """Columns and rows, with offsets and byte counts added. Outside the slide there is none."""
        inside = ((places >= 0) & (places < self.counts.shape[::-1])).all(axis=1)
        stored = np.zeros_like(places)
        columns, rows = places[inside].T
        stored[inside] = np.stack([self.offsets[rows, columns], self.counts[rows, columns]], axis=1)
        return np.hstack([places, stored])

    def under(self, block: tuple[int, int], corner: tuple[int, int], size: tuple[int, int]) -> Ints:
        """The blocks that a rectangle touches, as `locate` gives them."""
        start = np.add(corner, self.format.shift)
        spans = map(np.arange, start // block, -(-(start + size) // block))
        return self.locate(np.stack(np.meshgrid(*spans), axis=-1).reshape(-1, 2))
