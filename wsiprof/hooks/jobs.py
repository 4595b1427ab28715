"""A job: fetching one batch, or a run of slide reads outside any loader."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import channel, collector
from .loop import LOOP
from .shared import meter

# Reads in the loop are reported at least this often, so that a slow loop shows while it runs.
_MAX_LOOSE_NS = 250_000_000
# So long after a read, the script has gone on to other work.
_PAUSE_NS = 1_000_000_000
_CELLS_A_MESSAGE = 256
#: The libraries in use that decode in threads of their own.
POOLED: set[str] = set()


class _Current(threading.local):
    job: Job | None = None
    in_library = False


class SlideReads:
    """A job's reads of one level of one slide. `cells` has what a read cost in each map cell."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.count = 0
        self.cells: dict[int, int] = {}

    def queue(self, path: str, level: int) -> None:
        cells, costs = list(self.cells), [min(ns // 1000, 2**31 - 1) for ns in self.cells.values()]
        for first in range(0, max(1, len(cells)), _CELLS_A_MESSAGE):
            some = slice(first, first + _CELLS_A_MESSAGE)
            place = {"thread": threading.get_native_id(), "path": path, "level": level}
            amounts = {"count": 0 if first else self.count, "cells": cells[some]}
            channel.queue("reads", size=self.size, costs_us=costs[some], **place, **amounts)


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
        self.start = LOOP.begin_wait(loose=True) if place == "loop" else channel.now()
        self._usage, self._bytes = meter.read(whole_process), meter.bytes_read(whole_process)
        self._cpu_start = self.cpu_clock()
        self._last_read = self.start, self._cpu_start
        self.reads = self.read_ns = self.open_ns = self.read_cpu_ns = self.pixels_covered = 0
        self.collate_ns = self.collate_cpu_ns = 0
        self.pixels_decoded: int | None = None
        self.pixels_if_cached: int | None = None
        self.first: tuple[int, int] | None = None
        self.slides: dict[tuple[str, int], SlideReads] = {}
        #: The library and the path of its first read of a file that is not known as a slide.
        self.file: tuple[str, str | None] | None = None
        #: What it reads from, if it is no loader's.
        self.source: object = None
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

    def add_time(self, began: int, cpu_began: int, opening: bool = False) -> int:
        self._last_read = ended, cpu = channel.now(), self.cpu_clock()
        self.read_cpu_ns += cpu - cpu_began
        if opening:
            self.open_ns += ended - began
        else:
            self.read_ns += ended - began
        return ended - began

    @property
    def has_paused(self) -> bool:
        return channel.now() - self._last_read[0] > _PAUSE_NS

    def end_if_due(self) -> None:
        overdue = self._last_read[0] - self.start > _MAX_LOOSE_NS
        if self.place == "elsewhere" or (self.place == "loop" and overdue):
            self.end(self.reads)

    def end(self, tiles: int | None) -> None:
        _current.job = None
        self.end_series()
        used = meter.read(self._whole_process)
        usage = meter.since(self._usage, used)
        ended, read = channel.now(), meter.bytes_read(self._whole_process)
        if self.place == "loop":  # What follows the last read is the loop's own work.
            ended, usage["cpu_ns"] = self._last_read[0], self._last_read[1] - self._cpu_start
        for (path, level), reads in self.slides.items():
            reads.queue(path, level)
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
            file=self.file,
            gc_ns=collector.take_ns() if self.place == "loader" else None,
            threads=meter.busy_threads(self._usage, used) if self._whole_process else None,
        )


def current() -> Job | None:
    return _current.job


def in_loader() -> bool:
    return _current.job is not None and _current.job.place == "loader"


def end_loose_reads() -> None:
    if (job := _current.job) and job.place != "loader":
        job.end(job.reads)


def reading(source: object, is_pooled: bool) -> Job:
    """The job that a read belongs to. Outside a loader, each slide has jobs of its own."""
    job = _current.job
    if job and job.place != "loader" and (job.source != source or job.has_paused):
        job.end(job.reads)
    # The process's time cannot be told apart among several reading threads.
    job = _current.job or (Job("loop", is_pooled) if LOOP.is_here() else Job("elsewhere", False))
    job.source = source
    return job


def enter_library() -> bool:
    """False inside another library's call, as when tiffslide reads through zarr."""
    was_inside, _current.in_library = _current.in_library, True
    return not was_inside


def leave_library() -> None:
    _current.in_library = False


def path_text(path: Any) -> str:
    text = os.fsdecode(path)
    text = text if "://" in text else os.path.abspath(text)
    return text.encode(errors="backslashreplace").decode()
