"""The script's main loop: its waits for input, and which tiles each pass of its model is for."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import channel, collector
from .shared.meter import GilMeter, bytes_written, written_between

# Older batches that no pass has taken are counted together.
_MAX_UNCLAIMED = 256


class Loop:
    def __init__(self) -> None:
        #: Each reports what it still can, and returns how many passes it cannot yet.
        self.reporters: list[Callable[[], int]] = []
        self.when_fed_by_others: list[Callable[[], object]] = []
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
        #: Inside the outermost torch module.
        self.in_module = False
        #: How many loaders have been started, and passes begun.
        self.loaders = self.passes = 0
        #: Whether the loop has waited since its latest pass.
        self.has_waited = False
        # Whether its own thread has fetched input since that pass, and whether it had before it.
        self._has_fetched = self._feeds_itself = False
        self._written: tuple[int, int] | None = None

    @property
    def in_pass(self) -> bool:
        return self.in_named_pass or self.in_module

    def is_here(self) -> bool:
        """Whether this thread is the loop's, and not a reader's."""
        if self._thread is not None:
            return self._thread == threading.get_ident()
        spawned = sys.modules.get("multiprocessing.process")
        is_child = spawned is not None and spawned.parent_process() is not None
        return not is_child and threading.current_thread() is threading.main_thread()

    def awaits_others(self) -> bool:
        """Whether a wait of this thread's can only be for input that others read."""
        is_loop = self._thread == threading.get_ident()
        return is_loop and not (self._feeds_itself or self._has_fetched or self.in_pass)

    def report(self) -> int:
        return sum([reporter() for reporter in self.reporters])

    def begin_wait(self, loose: bool = False) -> int:
        """It is `loose` if it is not for a loader."""
        since_last: dict[str, int | None] = {}
        if in_loop := self.is_here():
            self.has_waited = True
            if probed := self._gil.probe_if_due():
                channel.queue("gil", t=channel.now(), wait_ns=probed[0], holder=probed[1])
            since_last = {"gc_ns": collector.take_ns(), "written_bytes": self._newly_written()}
        in_flight, began = self.report(), channel.now()
        channel.send(
            "wait", t=began, in_flight=in_flight, loose=loose, in_loop=in_loop, **since_last
        )
        return began

    def _newly_written(self) -> int | None:
        before, counts = self._written, bytes_written()
        self._written = counts and (counts[0] - channel.bytes_sent(), counts[1])
        if not (before and self._written):
            return None
        return written_between(before, self._written)

    def start_loader(self, began: int, **facts: object) -> None:
        if self.is_here():  # A thread that prefetches may still have batches on their way.
            self._unclaimed.clear()
        self.fed = True
        self._has_fetched |= self.is_here()
        self.loaders += 1
        thread = threading.current_thread()
        place = {"site": call_site(), "thread": (thread.native_id, thread.name)}
        channel.send("loader", t=channel.now(), start=began, **place, **facts)

    def end_wait(self, began: int, tiles: int | None, nbytes: int = 0) -> None:
        """A loader gave a batch, which may hold only coordinates."""
        ended = channel.now()
        self.report()
        self._delivered += 1
        self._has_fetched |= self.is_here()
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
        self._has_fetched |= self.is_here()
        self._loader_counts = False

    def claim(self, model: int | None, images: int | None, rows: int | None) -> dict[str, Any]:
        """What the recorder is told of a pass that begins."""
        self._thread = threading.get_ident()
        self.passes += 1
        tiles, serial = self._take_tiles(model, images, rows)
        if tiles:
            self._feeds_itself = self._has_fetched or (self._feeds_itself and serial is not None)
            self._has_fetched = self.has_waited = False
            for hook in () if self._feeds_itself else self.when_fed_by_others:
                hook()
        given = {"images": images or rows, "fed": self.fed, "launched": channel.now()}
        return {"model": model, "tiles": tiles, "serial": serial, **given}

    def _take_tiles(
        self, model: int | None, images: int | None, rows: int | None
    ) -> tuple[int, int | None]:
        """The tiles that a pass is the first to take, and the serial number of their batch.

        A second model, a flipped copy or a padded batch must not count a tile again.
        """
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


def call_site() -> int:
    """A number for the whole chain of calls that led here, which is the same in every process."""
    frame: FrameType | None = sys._getframe(1)
    places = []
    while frame:
        places += [frame.f_code.co_firstlineno, frame.f_lasti]
        frame = frame.f_back
    return hash(tuple(places))


LOOP = Loop()
