"""Sends events to the recorder without ever making the loop wait."""

import os

from wsiprof.events import Batch, Dropped, Event, Waiting, WorkerBatch, codec
from wsiprof.units import MIB

BACKLOG_BYTES = 8 * MIB


class Emitter:
    """Writes lines to a pipe. Past a bounded backlog, per-batch events are counted and dropped.

    The rest are few and say what the run was, so they are always kept.
    """

    def __init__(self, fd: int, backlog_bytes: int = BACKLOG_BYTES) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._limit = backlog_bytes
        self._backlog = bytearray()
        self._dropped = 0
        self._dropped_tiles = 0

    def emit(self, event: Event) -> None:
        if len(self._backlog) > self._limit and isinstance(event, Batch | WorkerBatch | Waiting):
            self._dropped += 1
            self._dropped_tiles += (event.tiles or 0) if isinstance(event, Batch) else 0
        else:
            if self._dropped:
                loss = Dropped(t=event.t, count=self._dropped, tiles=self._dropped_tiles)
                self._backlog += codec.encode(loss)
                self._dropped = self._dropped_tiles = 0
            self._backlog += codec.encode(event)
        self._write()

    def flush(self) -> None:
        """Wait until everything has been sent."""
        os.set_blocking(self._fd, True)
        while self._backlog:
            self._write()
        os.set_blocking(self._fd, False)

    def close(self) -> None:
        self.flush()
        os.close(self._fd)

    def _write(self) -> None:
        try:
            del self._backlog[: os.write(self._fd, self._backlog)]
        except BlockingIOError:
            return
