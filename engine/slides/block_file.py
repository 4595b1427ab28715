"""Getting blocks' bytes out of a slide's file in few, early reads."""

import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from wsiprof.engine.slides.header import Ints
from wsiprof.engine.slides.storage import SteadyFile, StorageError

# Neighbouring blocks are fetched in one read when no more than this lies between them.
_MERGE_GAP = 4096

Stream = memoryview | OSError


class BlockFile:
    def __init__(self, path: str) -> None:
        self._file = SteadyFile(path)

    def close(self) -> None:
        self._file.close()

    def fetch(self, blocks: Ints, upcoming: Ints | None = None) -> tuple[dict[int, Stream], int]:
        """Each stored block's bytes or the reason for their lack, by row; and the bytes read.

        The kernel is then asked to bring in the `upcoming` ranges. It could not guess them, since
        each worker sees only scattered parts of the file.
        """
        streams: dict[int, Stream] = {}
        total = 0
        places = blocks[:, 2:].tolist()
        for start, end, members in _merged_spans(blocks):
            try:
                data = memoryview(self._file.read_at(start, end - start))
            except (OSError, StorageError) as error:
                cause = error.cause if isinstance(error, StorageError) else error
                streams.update(dict.fromkeys(members.tolist(), cause))
                continue
            total += len(data)
            for group in members.tolist():
                offset, count = places[group]
                stream = data[offset - start : offset - start + count]
                streams[group] = stream if len(stream) == count else OSError("the file ends early")
        for start, end in () if upcoming is None else upcoming.tolist():
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)
        return streams, total


def byte_ranges(blocks: Ints) -> Ints:
    """The start and end of each read that these blocks need."""
    return np.array([span[:2] for span in _merged_spans(blocks)], np.int64).reshape(-1, 2)


def _merged_spans(blocks: Ints) -> Iterator[tuple[int, int, Ints]]:
    """Byte ranges to read, each with the rows of the blocks in it."""
    rows = np.flatnonzero(blocks[:, 3])
    rows = rows[np.argsort(blocks[rows, 2], kind="stable")]
    starts = blocks[rows, 2]
    ends = np.maximum.accumulate(starts + blocks[rows, 3])
    breaks = (np.flatnonzero(starts[1:] > ends[:-1] + _MERGE_GAP) + 1).tolist()
    for first, last in zip([0, *breaks], [*breaks, len(rows)], strict=True):
        if first < last:
            yield int(starts[first]), int(ends[last - 1]), rows[first:last]
