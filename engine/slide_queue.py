"""The one queue from which all the lanes of a run take their slides."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from wsiprof.slide_files import SlideEntry

_SLIDES_TAKEN, _TILES_TAKEN = range(2)
_BYTES = 16


class SlideQueue:
    """Two counters in the memory file `fd`, which starts empty. A lone lane needs none.

    Each lane's first slide is kept for it, or the lane that started first could take them all.
    """

    def __init__(
        self,
        slides: list[SlideEntry],
        max_tiles: int | None = None,
        lane: int = 0,
        lanes: int = 1,
        fd: int | None = None,
    ) -> None:
        self.slides = slides
        self._max_tiles, self._lanes, self._fd = max_tiles, lanes, fd
        self._kept = lane if lane < len(slides) else None
        if fd is not None:
            os.ftruncate(fd, _BYTES)
        memory = bytearray(_BYTES) if fd is None else mmap.mmap(fd, _BYTES)
        self._counts = memoryview(memory).cast("q")

    @property
    def tiles_left(self) -> int | None:
        return self._max_tiles and self._max_tiles - self._counts[_TILES_TAKEN]

    @property
    def waiting(self) -> int:
        """How many slides this lane could still be given."""
        if self.tiles_left == 0:
            return 0
        shared = len(self.slides) - self._lanes - self._counts[_SLIDES_TAKEN]
        return max(0, shared) + (self._kept is not None)

    @property
    def plentiful(self) -> bool:
        """Whether a lane can take a slide early without leaving another idle at the end."""
        return self.waiting >= self._lanes

    def take(self) -> int | None:
        with self._locked():
            if not self.waiting:
                return None
            number, self._kept = self._kept, None
            if number is None:
                number = self._lanes + self._counts[_SLIDES_TAKEN]
                self._counts[_SLIDES_TAKEN] += 1
            return number

    def take_tiles(self, count: int) -> bool:
        """False if another lane has meanwhile left fewer than that."""
        with self._locked():
            if (left := self.tiles_left) is not None and count > left:
                return False
            self._counts[_TILES_TAKEN] += count
            return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self._fd is None:
            yield
            return
        # This kind of lock is a process's, so it works on a descriptor that all have inherited.
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)
