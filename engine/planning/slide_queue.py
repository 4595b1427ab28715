"""The one queue from which all the lanes of a run take their slides."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from wsiprof.inputs.slide_names import SlideEntry

_BYTES = 16


class SlideQueue:
    """Counters in the memory file `fd`, which starts empty. A lone lane needs none.

    Each lane's first slide is kept for it, or the lane that started first could take them all.
    For the same reason, each has an equal part of `max_tiles`.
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
        self._lanes, self._fd = lanes, fd
        self.tiles_left = max_tiles and max_tiles // lanes + (lane < max_tiles % lanes)
        self._kept = lane if lane < len(slides) else None
        if fd is not None:
            os.ftruncate(fd, _BYTES)
        memory = bytearray(_BYTES) if fd is None else mmap.mmap(fd, _BYTES)
        self._taken = memoryview(memory).cast("q")

    @property
    def waiting(self) -> int:
        """How many slides this lane could still be given."""
        if self.tiles_left == 0:
            return 0
        shared = len(self.slides) - self._lanes - self._taken[0]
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
                number = self._lanes + self._taken[0]
                self._taken[0] += 1
            return number

    def next_number(self) -> int:
        """For a slide that is taken over from another task, and comes after this one's own."""
        with self._locked():
            self._taken[1] += 1
            return len(self.slides) + self._taken[1] - 1

    def take_tiles(self, count: int) -> None:
        if self.tiles_left:
            self.tiles_left = max(0, self.tiles_left - count)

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
