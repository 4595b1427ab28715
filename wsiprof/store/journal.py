"""Writing a session, so that whatever happens the path holds something that opens."""

import fcntl
import os
import stat
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from wsiprof.errors import InputError, first_line
from wsiprof.events import Event, codec
from wsiprof.events.facts import Run
from wsiprof.events.rollups import Sketch
from wsiprof.store import layout
from wsiprof.whole_file import written_whole

_SYNC_SECONDS = 1.0


def is_locked(fd: int) -> bool | None:
    """Whether a recorder holds this file, or None if its file system cannot say."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False


def _lock(fd: int) -> None:
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(fd, fcntl.LOCK_EX)


def _opening(format: str, generation: int) -> bytes:
    """The generation comes first, so that a follower can tell it from the first bytes."""
    stamp = msgspec.json.encode(layout.Stamp(format, layout.VERSION))[:-1]
    return stamp + (b',"generation":%d,' % generation if generation else b",")


class Journal:
    """A file that `force` replaces is only set aside until `accept`, so bad input can undo it."""

    def __init__(self, path: Path, run: Run, force: bool) -> None:
        self.path = path
        self._set_aside: Path | None = None
        self._run, self._generation = run, 0
        self._buffer = bytearray(self._first_line(self._generation))
        self._fd = self._create(force, run.id)
        _lock(self._fd)
        self._closed = threading.Event()
        # A slow disk must not hold up the samples or the alerts.
        self._syncer = threading.Thread(target=self._sync, name="sync", daemon=True)
        self._syncer.start()
        try:
            self.flush()
        except OSError as error:
            self.discard()
            raise self._unwritable(error) from None

    def _first_line(self, generation: int) -> bytes:
        opening = _opening(layout.JOURNAL_FORMAT, generation)
        return b'%b"run":%b}\n' % (opening, msgspec.json.encode(self._run))

    def _create(self, force: bool, run_id: str) -> int:
        try:
            if os.path.lexists(self.path):
                self._check_replaceable(force)
                self._set_aside = self.path.rename(
                    self.path.with_name(f"{self.path.name}.old-{run_id[:4]}")
                )
            return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        except OSError as error:
            if self._set_aside and not self.path.exists():
                self._set_aside.rename(self.path)
            raise self._unwritable(error) from None

    def _check_replaceable(self, force: bool) -> None:
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise InputError(f"--out {self.path} is not a regular file; give a file name")
        with self.path.open("rb") as file:
            if is_locked(file.fileno()):
                raise InputError(f"{self.path} is being recorded right now; choose another --out")
        if not force:
            raise InputError(
                f"{self.path} exists; choose another --out, or replace it with --force"
            )

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"cannot write {self.path}: {first_line(error)}; choose another --out")

    def append(self, event: Event) -> None:
        self._buffer += codec.encode(event)

    def append_line(self, line: bytes) -> None:
        self._buffer += line + b"\n"

    def flush(self) -> None:
        while self._buffer:
            del self._buffer[: os.write(self._fd, self._buffer)]

    def rewrite(self, events: Iterable[Event]) -> None:
        """Swap in a journal that holds these instead, and go on writing to that."""
        self.flush()
        with ExitStack() as stack:
            with written_whole(self.path) as partial:
                file = stack.enter_context(partial.open("ab"))
                _lock(file.fileno())
                file.write(self._first_line(self._generation + 1))
                file.writelines(map(codec.encode, events))
                file.flush()
                os.fsync(file.fileno())
            os.dup2(file.fileno(), self._fd, inheritable=False)
        self._generation += 1

    @property
    def displaces_a_file(self) -> bool:
        return self._set_aside is not None

    def accept(self) -> None:
        if self._set_aside:
            self._set_aside.unlink(missing_ok=True)
            self._set_aside = None

    def discard(self) -> None:
        """Leave the path as it was found."""
        if self._set_aside:
            self._set_aside.replace(self.path)
        else:
            self.path.unlink(missing_ok=True)
        self.close()

    def finish(
        self, run: Run, rules: int, summary: object, stages: dict[str, Sketch] | None = None
    ) -> None:
        """Rewrite the journal as one JSON document, still an event a line, and swap it in."""
        encode = msgspec.json.encode
        with (
            written_whole(self.path) as partial,
            self.path.open("rb") as journal,
            partial.open("wb") as document,
        ):
            opening = _opening(layout.SESSION_FORMAT, self._generation)
            document.write(b'%b\n"run":%b,\n' % (opening, encode(run)))
            document.write(b'"rules":%d,"summary":%b,' % (rules, encode(summary)))
            document.write(b'"stages":%b,\n' % encode(stages) if stages else b"\n")
            document.write(layout.EVENTS_OPEN)
            journal.readline()
            previous = journal.readline()
            for line in journal:
                document.write(previous[:-1] + b",\n")
                previous = line
            document.write(previous + layout.EVENTS_CLOSE)
            document.flush()
            os.fsync(document.fileno())

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._syncer.join()
            os.close(self._fd)

    def _sync(self) -> None:
        while not self._closed.wait(_SYNC_SECONDS):
            with suppress(OSError):  # The next write reports it.
                os.fsync(self._fd)
