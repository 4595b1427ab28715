"""The unit of work that a reader is given, and what it reports back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from wsiprof.engine.readers.stamp_tiles import StampTiles
from wsiprof.engine.slides.blocks import BlockFormat
from wsiprof.engine.slides.header import WHITE, Ints, Level, Pixels

# Columns of `Job.targets`.
GROUP, X, Y, BATCH, ROW = range(5)


@dataclass(frozen=True)
class Source:
    """One level of one slide, cut into `size` px tiles. With no `format`, OpenSlide reads it.

    Unscanned pixels get the level `fill`. Where OpenSlide `resamples`, as it does for other tools,
    the tiles' positions are in pixels of level 0. The tiles of a `supertile` are cut from one
    region, unless they are read `singly`. With `stamp`, the reader must resize some tiles itself.
    """

    path: str
    level: Level
    size: int
    format: BlockFormat | None = None
    supertile: int = 1
    cache_bytes: int | None = None
    fill: int = WHITE
    resamples: bool = False
    singly: bool = False
    stamp: StampTiles | None = None


@dataclass(frozen=True)
class Job:
    """Some blocks or regions ("groups"), and the tiles that each one feeds.

    A row of `targets` says that the tile at X, Y takes pixels from GROUP, and lives at ROW of
    the BATCH-th buffer given with the job. Rows are sorted by group. For the blocks reader, a
    row of `blocks` is a group's column, row, file offset and byte count, and `upcoming` has the
    byte ranges that a later job will read.
    """

    source: Source
    targets: Ints
    blocks: Ints | None
    tiles_completed: int
    upcoming: Ints | None = None

    def pieces(self) -> Ints:
        """For each target: its buffer and row, the overlap's place in tile and block, its size."""
        block_size = self.source.level.block
        assert self.blocks is not None and block_size is not None
        block_origin = self.blocks[self.targets[:, GROUP], :2] * block_size
        tile_origin = self.targets[:, [X, Y]]
        start = np.maximum(block_origin, tile_origin)
        end = np.minimum(block_origin + block_size, tile_origin + self.source.size)
        places = [start - tile_origin, start - block_origin, end - start]
        return np.hstack([self.targets[:, [BATCH, ROW]], *places])


@dataclass
class Reading:
    """What a job cost. `failed` lists rows of its targets, and `error` says why they failed."""

    read_ns: int = 0
    storage_ns: int | None = None
    decode_ns: int | None = None
    bytes_read: int | None = None
    pixels_decoded: int | None = None
    failed: list[int] = field(default_factory=list)
    error: str | None = None


class Reader(Protocol):
    def read(self, job: Job, buffers: Sequence[Pixels]) -> Reading: ...

    def close(self) -> None: ...
