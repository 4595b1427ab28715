"""A reader worker: runs jobs into the ring and reports what each one cost."""

import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import openslide

from wsiprof.engine.loading.ring import Buffers, JobBuffers, Ring
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.core_speed import reference_ns
from wsiprof.engine.readers.job import Job, Reader, Reading, Source
from wsiprof.engine.readers.regions import RegionReader
from wsiprof.engine.slides.header import Pixels
from wsiprof.engine.slides.storage import StorageError
from wsiprof.errors import first_line
from wsiprof.events import Event, ReaderOpen, RunClock, WorkerBatch
from wsiprof.hooks.shared import meter
from wsiprof.system import children
from wsiprof.units import MS

MAX_MESSAGE = 1 << 17
READY = b"ready"
_REFERENCE_EVERY_NS = 300 * MS


class Ticket(NamedTuple):
    """Where to find a job in its plan's memory file, and the offsets of the buffers it fills.

    A negative offset is a `ring.pending_offset`.
    """

    plan: int
    slide: int
    job: int
    offset: int
    length: int
    batch_size: int
    buffers: list[int]


class Result(NamedTuple):
    """`failed` is a packed bit for each of the job's targets, or empty if all were read."""

    plan: int
    job: int
    events: list[Event]
    failed: bytes
    error: str | None


class ReaderMaker:
    """Opens the reader that a source calls for, passing a block's memory from slide to slide."""

    def __init__(self) -> None:
        self._spare: Pixels | None = None

    def __call__(self, source: Source) -> Reader:
        if source.format is None:
            self._spare = None
            return RegionReader(source)
        reader = BlockReader(source, self._spare)
        self._spare = reader.pixels
        return reader


class Worker:
    def __init__(
        self,
        number: int,
        ring: Buffers,
        clock: RunClock,
        open_reader: Callable[[Source], Reader] | None = None,
    ) -> None:
        self._number = number
        self._ring = ring
        self._clock = clock
        self._open_reader = open_reader or ReaderMaker()
        self._open: tuple[int, Reader] | None = None
        self._next_reference = 0

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def run(self, ticket: Ticket, plan_fd: int) -> Result:
        start, before = self._clock.now(), meter.read()
        job: Job = pickle.loads(os.pread(plan_fd, ticket.length, ticket.offset))
        size = job.source.size
        buffers = JobBuffers(
            ticket.buffers, plan_fd, lambda at: self._ring.buffer(at, ticket.batch_size, size)
        )
        events: list[Event] = []
        try:
            reading = self._reader(job.source, ticket, events).read(job, buffers)
        except (OSError, ValueError, openslide.OpenSlideError) as error:
            self.close()
            cause = error.cause if isinstance(error, StorageError) else error
            reading = Reading(
                failed=list(range(len(job.targets))),
                error=f"the slide can no longer be opened: {first_line(cause)}",
            )
        buffers.claim()  # Even a job that failed may not end before its batches have a place.
        used = meter.since(before)
        for name, waiting in buffers.waiting.items():
            used[name] = used[name] and max(0, used[name] - (waiting or 0))
        events.append(
            WorkerBatch(
                **used,
                t=self._clock.now(),
                worker=self._number,
                slide=ticket.slide,
                job=ticket.job,
                start=start + buffers.held_ns,
                held_ns=buffers.held_ns or None,
                tiles=job.tiles_completed,
                read_ns=reading.read_ns,
                storage_ns=reading.storage_ns,
                decode_ns=reading.decode_ns,
                bytes_read=reading.bytes_read,
                pixels_decoded=reading.pixels_decoded,
                pixels_covered=job.tiles_completed * size * size,
                reference_ns=None if job.source.format else self._time_reference(),
            )
        )
        failed = b""
        if reading.failed:
            failed = np.packbits(np.isin(np.arange(len(job.targets)), reading.failed)).tobytes()
        return Result(ticket.plan, ticket.job, events, failed, reading.error)

    def _time_reference(self) -> int | None:
        """Tells a forecast for the blocks reader how fast the cores are during this run."""
        if (now := self._clock.now()) < self._next_reference:
            return None
        self._next_reference = now + _REFERENCE_EVERY_NS
        return reference_ns()

    def _reader(self, source: Source, ticket: Ticket, events: list[Event]) -> Reader:
        # A second pass over one slide starts afresh too, or it would not decode what it claims to.
        if self._open is None or self._open[0] != ticket.plan:
            self.close()
            start = self._clock.now()
            self._open = ticket.plan, self._open_reader(source)
            opened = ReaderOpen(
                t=self._clock.now(), start=start, worker=self._number, slide=ticket.slide
            )
            events.append(opened)
        return self._open[1]


def main(number: int, ring_fd: int, channel_fd: int, origin: int) -> None:
    children.become_helper()
    channel = socket.socket(fileno=channel_fd)
    with (
        closing(Worker(number, Ring(ring_fd), RunClock(origin))) as worker,
        suppress(ConnectionError),
    ):
        reference_ns()  # Which loads the JPEG decoder, as the first job would otherwise have to.
        channel.send(READY)
        while True:
            message, fds, _, _ = socket.recv_fds(channel, MAX_MESSAGE, 1)
            if not message:
                return
            result = worker.run(Ticket(*pickle.loads(message)), fds[0])
            os.close(fds[0])
            channel.send(pickle.dumps(tuple(result)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
