"""Messages to the recorder, through a named pipe. Sending never waits and never raises.

The pipe is opened for each write, so a script that closes or reuses descriptors is safe. It is
opened for reading too, so that a recorder that has died causes no SIGPIPE.

This is used from Python's start, so it imports nothing that Python has not already loaded.
"""

import marshal
import os
import time

from .shared.signals import raise_if_scripts

CHANNEL_VARIABLE = "WSIPROF_CHANNEL"
APPLY_VARIABLE = "WSIPROF_APPLY"
#: Writes up to this size are atomic, so processes can share the pipe.
MAX_WRITE = 4096
LENGTH_BYTES = 2
_MAX_BACKLOG = 10_000
_MARSHAL_VERSION = 4

now = time.monotonic_ns


class _Channel:
    def __init__(self) -> None:
        self.path = os.environ.get(CHANNEL_VARIABLE)
        self.restart()
        os.register_at_fork(after_in_child=self.restart)

    def restart(self) -> None:
        self.pid = os.getpid()
        self._backlog: list[bytes] = []
        self._greeted = False
        self._dropped = self.written = 0

    def queue(self, kind: str, **fields: object) -> None:
        if not self._greeted:
            self._greeted = True
            rank = os.environ.get("LOCAL_RANK", "")
            self.queue("hello", parent=os.getppid(), rank=int(rank) if rank.isdigit() else None)
        body = marshal.dumps({"kind": kind, "pid": self.pid, **fields}, _MARSHAL_VERSION)
        if len(self._backlog) < _MAX_BACKLOG and LENGTH_BYTES + len(body) <= MAX_WRITE:
            self._backlog.append(len(body).to_bytes(LENGTH_BYTES, "little") + body)
        else:
            self._dropped += 1

    def send(self, kind: str, **fields: object) -> None:
        if self.path is None:
            return
        if self._dropped and len(self._backlog) < _MAX_BACKLOG:
            count, self._dropped = self._dropped, 0
            self.queue("dropped", t=now(), count=count)
        self.queue(kind, **fields)
        try:
            fd = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        except FileNotFoundError:  # The recording is over.
            self.path = None
            return
        except OSError as error:
            raise_if_scripts(error)
            return
        try:
            self._drain(fd)
        finally:
            os.close(fd)

    def _drain(self, fd: int) -> None:
        # Other threads send too, so each message is taken out before it is looked at.
        backlog, chunk = self._backlog, b""
        try:
            while True:
                try:
                    message = backlog.pop(0)
                except IndexError:
                    self.written += os.write(fd, chunk)
                    return
                if len(chunk) + len(message) > MAX_WRITE:
                    backlog.insert(0, message)
                    self.written += os.write(fd, chunk)
                    chunk = b""
                else:
                    chunk += message
        except BlockingIOError:
            backlog.insert(0, chunk)


_channel = _Channel()
queue, send = _channel.queue, _channel.send


def bytes_sent() -> int:
    return _channel.written


def mute() -> None:
    _channel.path = None
