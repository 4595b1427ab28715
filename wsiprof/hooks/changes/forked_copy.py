"""A forked copy of the job's process, cut off so that nothing it does can reach the job."""

from __future__ import annotations

import marshal
import os
import select
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import channel

_PATIENCE_SECONDS = 15


class Copy:
    """`tried_to_write` is whether it came to make or remove a file, which it is never let do."""

    def __init__(self, reply: int) -> None:
        from .confinement import confine  # Only here, so that the job imports no more than it did.

        channel.mute()
        self.tried_to_write = False
        self._places: dict[int, int] = {}
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd != reply:
                with suppress(FileNotFoundError):  # That of the listing itself.
                    self._cut_off(fd, f"/proc/self/fd/{fd}")
        signal.set_wakeup_fd(-1)
        sys.dont_write_bytecode = True
        confine(self._stop_writing)

    def _cut_off(self, fd: int, path: str) -> None:
        """A file's position, a pipe and a socket would all be shared with the job."""
        mode, own = os.stat(path).st_mode, None
        if fd in (1, 2):
            own = os.open(os.devnull, os.O_WRONLY)
        elif stat.S_ISREG(mode):
            with suppress(OSError):
                own = os.open(path, os.O_RDONLY)
                self._places[fd] = os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        elif fd and not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return
        if own is None:
            own = os.open(os.devnull, os.O_PATH)  # On which every call fails.
        os.dup2(own, fd)
        os.close(own)

    def _stop_writing(self, *_: object) -> None:
        self.tried_to_write = True
        raise SystemExit

    @property
    def has_moved(self) -> bool:
        """Whether it has read on in a file that the job has open."""
        for fd, place in self._places.items():
            with suppress(OSError):
                if os.lseek(fd, 0, os.SEEK_CUR) != place:
                    return True
        return False


def _confined(work: Callable[[Copy], tuple[Any, ...]], reply: int) -> tuple[Any, ...]:
    try:
        copy = Copy(reply)
    except (OSError, KeyError):  # Or it is a kind of processor whose calls are not listed.
        return ()
    return tuple(work(copy))


def in_a_copy(work: Callable[[Copy], tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """What `work` gives there, nothing if no copy can be confined here, and None if it crashes.

    Raises `TimeoutError`.
    """
    answer, reply = os.pipe()
    try:
        if not (pid := os.fork()):
            try:
                os.write(reply, marshal.dumps(_confined(work, reply)))
            finally:
                os._exit(0)
    finally:
        os.close(reply)
    try:
        waiting = select.poll()
        waiting.register(answer)
        if not waiting.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError(f"the dataset gave no item in {_PATIENCE_SECONDS} s")
        told = os.read(answer, channel.MAX_WRITE)
        return marshal.loads(told) if told else None
    finally:
        os.close(answer)
        with suppress(ProcessLookupError, ChildProcessError):  # The script may reap it.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
