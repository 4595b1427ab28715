"""Reading a slide's file through a few seconds of errors, as network storage has on a bad day."""

import errno
import io
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from wsiprof.errors import InputError, first_line

#: The pauses between tries, in seconds.
BACK_OFF: tuple[float, ...] = (0.1, 0.15, 0.25, 0.5, *[1.0] * 7)
#: What storage may recover from. A file that is missing or forbidden is not waited for.
PASSING_ERRORS = frozenset(
    {
        *(errno.EIO, errno.EREMOTEIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN),
        *(errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.ECONNREFUSED),
        *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    }
)
# Once a file has outlasted the back-off, its reads get one try each for this long.
_IMPATIENT_SECONDS = 60
_impatient_until: dict[str, float] = {}

Result = TypeVar("Result")


class StorageError(InputError):
    """The storage kept failing, which says nothing about what the file holds."""

    def __init__(self, path: str, cause: OSError) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return (
            f"cannot read {self.path}: {first_line(self.cause)}, for over {sum(BACK_OFF):.0f} s;"
            " check its storage, and run again"
        )


def persist(path: str, attempt: Callable[[], Result]) -> Result:
    """What `attempt` returns, once the storage of `path` lets it. Raises `StorageError`."""
    pauses = iter(BACK_OFF)
    while True:
        try:
            return attempt()
        except OSError as error:
            if error.errno not in PASSING_ERRORS:
                raise
            if time.monotonic() < _impatient_until.get(path, 0):
                raise StorageError(path, error) from None
            if (pause := next(pauses, None)) is None:
                _impatient_until[path] = time.monotonic() + _IMPATIENT_SECONDS
                raise StorageError(path, error) from None
        time.sleep(pause)


def read_whole(fd: int, count: int, offset: int, opened: os.stat_result) -> bytes:
    """`count` bytes, or fewer only where the file really ends. `opened` is its earlier status.

    A read that meets an error part of the way returns what it has. Only the next one fails.
    """
    data = os.pread(fd, count, offset)
    while len(data) < count:
        at = offset + len(data)
        if more := os.pread(fd, count - len(data), at):
            data += more
            continue
        # After a short reply FUSE takes the file to end there, but a real cut changes its time.
        now = os.fstat(fd)
        if at < (opened if now.st_mtime_ns == opened.st_mtime_ns else now).st_size:
            raise OSError(errno.EIO, "the storage returns less than the file holds")
        break
    return data


class SteadyFile(io.RawIOBase):
    """A file whose reads are retried. `fault` keeps a failure that a library may have swallowed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.fault: StorageError | None = None
        self._fd, self._position, self._is_stale = -1, 0, False
        self._fd, self._status = persist(self.name, self._open)

    @property
    def size(self) -> int:
        return self._status.st_size

    def read_at(self, offset: int, count: int) -> bytes:
        try:
            return persist(self.name, lambda: self._read_at(offset, count))
        except StorageError as fault:
            self.fault = fault
            raise

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = min(len(target), self.size - self._position)
        data = self.read_at(self._position, count) if count > 0 else b""
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        if self._fd >= 0 and not self.closed:
            os.close(self._fd)
        super().close()

    def _open(self) -> tuple[int, os.stat_result]:
        fd = os.open(self.name, os.O_RDONLY)
        try:
            return fd, os.fstat(fd)
        except OSError:
            os.close(fd)
            raise

    def _read_at(self, offset: int, count: int) -> bytes:
        if self._is_stale:  # A descriptor may stay broken after its server is back.
            fd, status = self._open()
            if status.st_mtime_ns != self._status.st_mtime_ns:
                os.close(fd)
                raise OSError("the file changed while it was read")
            os.close(self._fd)
            self._fd = fd
        self._is_stale = True
        data = read_whole(self._fd, count, offset, self._status)
        self._is_stale = False
        return data
