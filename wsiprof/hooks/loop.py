"""The script's main loop: its waits for input, and which tiles each pass of its model is for."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from . import channel
from .shared.meter import GilMeter

# Older batches that no pass has taken are counted together.
_MAX_UNCLAIMED = 256


class Loop:
    def __init__(self) -> None:
        #: Each reports what it still can, and returns how many passes it cannot yet.
        self.reporters: list[Callable[[], int]] = []
        self.restart()
        os.register_at_fork(after_in_child=self.restart)

    def restart(self) -> None:
        self._thread: int | None = None
        self._gil = GilMeter()
        self._unclaimed: deque[list[Any]] = deque()
        self._delivered = 0
        self._loader_counts = self._fresh = False
        self._opener: int | None = None
        #: Whether any input has been seen. Passes before that may be a warm-up.
        self.fed = False
        #: Inside `stage("forward")`, which times the models in it.
        self.in_named_pass = False

    def is_here(self) -> bool:
        """Whether this thread is the loop's, and not a reader's."""
        if self._thread is not None:
            return self._thread == threading.get_ident()
        spawned = sys.modules.get("multiprocessing.process")
        is_child = spawned is not None and spawned.parent_process() is not None
        return not is_child and threading.current_thread() is threading.main_thread()

    def report(self) -> int:
        return sum([reporter() for reporter in self.reporters])

    def begin_wait(self) -> int:
        if self.is_here() and (probed := self._gil.probe_if_due()):
            channel.queue("gil", t=channel.now(), wait_ns=probed[0], holder=probed[1])
        in_flight, began = self.report(), channel.now()
        channel.send("wait", t=began, in_flight=in_flight)
        return began

    def new_loader(self) -> None:
        self._unclaimed.clear()
        self.fed = True

    def end_wait(self, began: int, tiles: int | None, nbytes: int = 0) -> None:
        """A loader gave a batch, which may hold only coordinates."""
        ended = channel.now()
        self.report()
        self._delivered += 1
        self._loader_counts = tiles is not None
        if tiles:
            self._unclaimed.append([self._delivered, tiles])
            if len(self._unclaimed) > _MAX_UNCLAIMED:
                _, oldest = self._unclaimed.popleft()
                self._unclaimed[0][1] += oldest
        else:
            self._fresh = True
        batch = {"serial": self._delivered, "tiles": tiles, "nbytes": nbytes}
        channel.send("waited", t=ended, start=began, in_loop=self.is_here(), **batch)

    def note_input(self) -> None:
        """Tiles arrived other than from a loader."""
        self.fed = self._fresh = True
        self._loader_counts = False

    def claim(self, model: int, images: int | None, rows: int | None) -> tuple[int, int | None]:
        """The tiles that a pass is the first to take, and the serial number of their batch.

        A second model, a flipped copy or a padded batch must not count a tile again.
        """
        self._thread = threading.get_ident()
        if self._unclaimed:
            serial = self._unclaimed[0][0]
            wanted, tiles = images or self._unclaimed[0][1], 0
            while self._unclaimed and tiles < wanted:
                taken = min(wanted - tiles, self._unclaimed[0][1])
                tiles += taken
                self._unclaimed[0][1] -= taken
                if not self._unclaimed[0][1]:
                    self._unclaimed.popleft()
            return tiles, serial
        fresh, self._fresh = self._fresh, False
        if self._loader_counts or not (fresh or (images and self._opener in (None, model))):
            return 0, None
        self._opener = model
        return images or rows or 0, None


LOOP = Loop()
