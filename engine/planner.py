"""Prepares slides in a process of its own, so that tiling the next never holds the loop's GIL."""

import ctypes
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import openslide
from PIL import Image

from wsiprof import children
from wsiprof.engine.core_speed import reference_ns
from wsiprof.engine.prepare import PreparedSlide, SlideRequest, prepare_slide
from wsiprof.errors import InputError, first_line


class Planner:
    """One request at a time. A slide that cannot be prepared is answered with the reason."""

    def __init__(self) -> None:
        self._request: SlideRequest | None = None
        self._retried = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            self._process = children.spawn("wsiprof.engine.planner", fd, pass_fds=[fd])
        self._connection = Connection(ours.detach())
        self._started = False

    def wait_until_started(self) -> None:
        """Its imports belong to the start-up phase. `answer` reports a process that has gone."""
        if not self._started:
            with suppress(EOFError, OSError):
                self._connection.recv()
            self._started = True

    def ask(self, request: SlideRequest) -> None:
        self._request, self._retried = request, False
        self._send()

    def _send(self) -> None:
        with suppress(ConnectionError):  # `answer` will find that the process has gone.
            self._connection.send(self._request)

    def answer(self, timeout: float | None) -> PreparedSlide | str | None:
        """The reply, or None if it has not come within `timeout` seconds."""
        if not self._started and self._connection.poll(timeout):
            self.wait_until_started()
        if not (self._started and self._connection.poll(timeout)):
            return None
        try:
            reply: PreparedSlide | str = self._connection.recv()
        except (EOFError, OSError):
            ending = children.describe_exit(self._process.wait())
            self.close()
            self._start()
            assert self._request
            if self._retried:
                return f"the process that was tiling {self._request.path} {ending}"
            self._retried = True  # It may have been killed for no fault of this slide's.
            self._send()
            return self.answer(timeout)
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
        while True:
            request: SlideRequest = connection.recv()
            reply: PreparedSlide | str
            try:
                reply = prepare_slide(request)
            except InputError as error:
                reply = str(error)
            except (OSError, openslide.OpenSlideError) as error:
                reply = f"cannot read {request.path}: {first_line(error)}; check the file"
            connection.send(reply)
            del reply
            _return_freed_memory()


def _return_freed_memory() -> None:
    with suppress(AttributeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
