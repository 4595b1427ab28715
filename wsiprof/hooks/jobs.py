"""A job: fetching one batch, or a run of slide reads outside any loader."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import channel
from .loop import LOOP
from .shared import meter

# Reads in the loop are reported at least this often, so that a slow loop shows while it runs.
_MAX_LOOSE_NS = 250_000_000
MAX_CELLS = 256


class _Current(threading.local):
    job: Job | None = None


_current = _Current()
os.register_at_fork(after_in_child=_current.__dict__.clear)


class Job:
    """`place` is "loader", "loop", or "elsewhere" for a thread or a process that the script made.

    With `whole_process`, other threads' time counts too, as some readers decode in a pool.
    """

    def __init__(self, place: str, whole_process: bool, worker: int | None = None) -> None:
        self.place = place
        self._worker = worker
        self._whole_process = whole_process
        self.cpu_clock = time.process_time_ns if whole_process else time.thread_time_ns
        self.start = LOOP.begin_wait() if place == "loop" else channel.now()
        self._usage, self._bytes = meter.read(whole_process), meter.bytes_read(whole_process)
        self._cpu_start = self.cpu_clock()
        self._last_read = self.start, self._cpu_start
        self.reads = self.read_ns = self.open_ns = self.read_cpu_ns = self.pixels_covered = 0
        self.collating = False
        self.collate_ns = self.collate_cpu_ns = 0
        self.pixels_decoded: int | None = None
        self.pixels_if_cached: int | None = None
        self.first: tuple[str, int, int, int] | None = None
        self.cells: set[int] = set()
        #: Reads like the last one, and what will count them. Straight after a decode the
        #: processor's caches are cold, so counting them together costs a fraction.
        self.series: tuple[Any, ...] | None = None
        self.places: list[Any] = []
        self.count_places: Callable[[list[Any]], object] | None = None
        _current.job = self

    def end_series(self) -> None:
        places, self.places, self.series = self.places, [], None
        count, self.count_places = self.count_places, None
        if count and places:
            count(places)

    def add_time(self, began: int, cpu_began: int, opening: bool = False) -> None:
        self._last_read = ended, cpu = channel.now(), self.cpu_clock()
        self.read_cpu_ns += cpu - cpu_began
        if opening:
            self.open_ns += ended - began
        else:
            self.read_ns += ended - began

    def end_if_due(self) -> None:
        overdue = self._last_read[0] - self.start > _MAX_LOOSE_NS
        if self.place == "elsewhere" or (self.place == "loop" and overdue):
            self.end(self.reads)

    def end(self, tiles: int | None) -> None:
        _current.job = None
        self.end_series()
        usage: dict[str, Any] = meter.since(self._usage, self._whole_process)
        ended, read = channel.now(), meter.bytes_read(self._whole_process)
        if self.place == "loop":  # What follows the last read is the loop's own work.
            ended, usage["cpu_ns"] = self._last_read[0], self._last_read[1] - self._cpu_start
        channel.send(
            "job",
            t=ended,
            start=self.start,
            place=self.place,
            worker=self._worker,
            thread=threading.get_native_id(),
            tiles=tiles,
            usage=usage,
            bytes_read=None if read is None or self._bytes is None else read - self._bytes,
            reads=self.reads,
            read_ns=self.read_ns,
            open_ns=self.open_ns,
            read_cpu_ns=self.read_cpu_ns,
            collate_ns=self.collate_ns,
            collate_cpu_ns=self.collate_cpu_ns,
            pixels_covered=self.pixels_covered,
            pixels_decoded=self.pixels_decoded,
            pixels_if_cached=self.pixels_if_cached,
            first=self.first,
            cells=list(self.cells)[:MAX_CELLS],
        )


def current() -> Job | None:
    return _current.job


def in_loader() -> bool:
    return _current.job is not None and _current.job.place == "loader"


def end_loose_reads() -> None:
    if (job := _current.job) and job.place != "loader":
        job.end(job.reads)
