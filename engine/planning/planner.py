"""Prepares slides in a process of its own, so that tiling the next never holds the loop's GIL."""

import ctypes
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import openslide
from PIL import Image

from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.planning.replies import Failed, Found, Passed, Progress, Remark, Reply, Request
from wsiprof.engine.readers.core_speed import reference_ns
from wsiprof.engine.tiling.overview import reporting_progress
from wsiprof.errors import InputError, first_line
from wsiprof.inputs.slide_claims import Claims, Relief
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.system import children, shortages

_PROGRESS_SECONDS = 1.0


class Planner:
    """One request at a time. With `claims`, it also finds slides to take among the `others`."""

    def __init__(
        self, claims: Claims | None = None, others: list[SlideEntry] | None = None
    ) -> None:
        self._launch = claims, others if claims else None
        self._request: Request = None
        self._retried = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self._process = children.spawn(
                "wsiprof.engine.planning.planner", fd, env=children.SINGLE_THREADED, pass_fds=[fd]
            )
        self._connection = Connection(ours.detach())
        self._started = False

    def wait_until_started(self) -> None:
        """Its imports belong to the start-up phase. `answer` reports a process that has gone."""
        if not self._started:
            with suppress(EOFError, OSError):
                self._connection.recv()
                self._connection.send(self._launch)
            self._started = True

    def ask(self, request: Request) -> None:
        self._request, self._retried = request, False
        if self._started:
            self._send()

    def _send(self) -> None:
        with suppress(ConnectionError):  # `answer` will find that the process has gone.
            self._connection.send(self._request)

    def answer(self, timeout: float | None) -> Reply | None:
        """The next reply, or None if none has come within `timeout` seconds."""
        if not self._started and self._connection.poll(timeout):
            self.wait_until_started()
            self._send()
        if not (self._started and self._connection.poll(timeout)):
            return None
        try:
            reply: Reply = self._connection.recv()
        except (EOFError, OSError):
            self._process.wait()
            ending = self._process.describe_end()
            self.close()
            self._start()
            if not self._retried:
                self._retried = True  # It may have been killed for no fault of this slide's.
                return self.answer(timeout)
            work = f"tiling {self._request.path}" if self._request else "looking for slides"
            return Failed(f"the process that was {work} {ending}", crashed=True)
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def main(fd: int) -> None:
    children.become_helper()
    connection = Connection(fd)
    # These load the JPEG codecs now, while the engine is busy importing torch.
    reference_ns()
    Image.preinit()
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        claims, others = connection.recv()
        relief = Relief(claims, others) if claims else None
        while True:
            if (request := connection.recv()) is None:
                connection.send(Found(relief.next_slide() if relief else None))
                continue
            with reporting_progress(_ProgressReports(connection.send)):
                connection.send(_reply(request, relief, connection.send))
            _return_freed_memory()


def _reply(request: SlideRequest, relief: Relief | None, send: Callable[[Reply], None]) -> Reply:
    try:
        if relief and request.listed and relief.leaves(request.listed):
            return Passed(to_peer=True)
        finished = frozenset[int]()
        if request.settings.resume:
            from wsiprof.engine.planning.review import finished_models

            finished = finished_models(request, lambda message: send(Remark(message)))
            if len(finished) > len(request.other_sizes):
                return Passed(to_peer=False)
        return replace(prepare_slide(request), finished=finished)
    except InputError as error:
        return Failed(str(error))
    except (OSError, openslide.OpenSlideError) as error:
        return Failed(f"cannot read {request.path}: {first_line(error)}; check the file")
    except (RuntimeError, MemoryError) as error:
        if (shortage := shortages.explain(error)) is None:
            raise
        return Failed(f"cannot tile {request.path}: {shortage}", crashed=True)


class _ProgressReports:
    """At most one a second, so an ordinary slide sends none. Any thread may call it."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send, self._lock = send, threading.Lock()
        self._due = time.monotonic() + _PROGRESS_SECONDS

    def __call__(self, fraction: float) -> None:
        with self._lock:
            if (now := time.monotonic()) >= self._due:
                self._due = now + _PROGRESS_SECONDS
                self._send(Progress(fraction))


def _return_freed_memory() -> None:
    with suppress(AttributeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
