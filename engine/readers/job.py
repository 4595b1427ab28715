"""The unit of work that a reader is given, and what it reports back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from wsiprof.engine.readers.tiff import BlockFormat
from wsiprof.engine.slides import Ints, Level, Pixels
from wsiprof.hooks.decode_model import OPENSLIDE_DEFAULT_CACHE as OPENSLIDE_DEFAULT_CACHE

# Columns of `Job.targets`.
GROUP, X, Y, BATCH, ROW = range(5)


@dataclass(frozen=True)
class Source:
    """One level of one slide, cut into `size` px tiles. With no `format`, OpenSlide reads it."""

    path: str
    level: Level
    size: int
    format: BlockFormat | None = None
    supertile: int = 1
    cache_bytes: int | None = None


@dataclass(frozen=True)
class Job:
    """Some blocks or regions ("groups"), and the tiles that each one feeds.

    A row of `targets` says that the tile at X, Y takes pixels from GROUP, and lives at ROW of
    the BATCH-th buffer given with the job. Rows are sorted by group. For the blocks reader, a
    row of `blocks` is a group's column, row, file offset and byte count.
    """

    source: Source
    targets: Ints
    blocks: Ints | None
    tiles_completed: int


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
