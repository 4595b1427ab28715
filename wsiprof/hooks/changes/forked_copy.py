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

_PATIENCE_SECONDS = 30
_WRITING = os.O_WRONLY | os.O_RDWR


class Copy:
    """`tried_to_write` is whether it opened a file to write it, which it is never let do."""

    def __init__(self, reply: int) -> None:
        import resource  # Only here, so that the job's own modules are as they were.

        channel.mute()
        self.tried_to_write = False
        self._places: dict[int, int] = {}
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd != reply:
                with suppress(FileNotFoundError):  # That of the listing itself.
                    self._cut_off(fd, f"/proc/self/fd/{fd}")
        signal.set_wakeup_fd(-1)
        sys.dont_write_bytecode = True
        sys.addaudithook(self._refuse_writing)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # For libraries that open their own.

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

    def _refuse_writing(self, event: str, arguments: tuple[Any, ...]) -> None:
        opens = event == "open" and arguments[2] & _WRITING and arguments[0] != os.devnull
        if opens or event in ("os.remove", "os.rename", "os.truncate"):
            self.tried_to_write = True
            raise PermissionError

    @property
    def has_moved(self) -> bool:
        """Whether it has read on in a file that the job has open."""
        for fd, place in self._places.items():
            with suppress(OSError):
                if os.lseek(fd, 0, os.SEEK_CUR) != place:
                    return True
        return False


def in_a_copy(work: Callable[[Copy], tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """What `work` gives there, or None if the copy crashes."""
    answer, reply = os.pipe()
    try:
        if not (pid := os.fork()):
            try:
                os.write(reply, marshal.dumps(tuple(work(Copy(reply)))))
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
