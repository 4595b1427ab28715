"""Writing a session, so that whatever happens the path holds something that opens."""

import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from wsiprof.events import Event, codec
from wsiprof.events.facts import Run
from wsiprof.events.rollups import Sketch
from wsiprof.store import format, locks
from wsiprof.system.atomic import written_whole

_SYNC_SECONDS = 1.0


def _opening(name: str, generation: int) -> bytes:
    """The generation comes first, so that a follower can tell it from the first bytes."""
    stamp = msgspec.json.encode(format.Stamp(name, format.VERSION))[:-1]
    return stamp + (b',"generation":%d,' % generation if generation else b",")


class Journal:
    """A file that `force` replaces is only set aside until `accept`, so bad input can undo it.

    One that a resumed run finds is an earlier attempt, and is set aside for good.
    """

    def __init__(self, path: Path, run: Run, force: bool) -> None:
        self.path = path
        self._set_aside: Path | None = None
        self._run, self._generation = run, 0
        self._buffer = bytearray(self._first_line(self._generation))
        with locks.taking_turns(path.parent):
            self._fd = self._create(force or run.resume is not None, run.id)
            locks.lock(self._fd)
        self._closed = threading.Event()
        # A slow disk must not hold up the samples or the alerts.
        self._syncer = threading.Thread(target=self._sync, name="sync", daemon=True)
        try:
            self._syncer.start()
            self.flush()
        except OSError as error:
            self.discard()
            raise locks.unwritable(path, error) from None
        except RuntimeError:  # A limit on processes refused the thread.
            self.discard()
            raise

    def _first_line(self, generation: int) -> bytes:
        opening = _opening(format.JOURNAL_FORMAT, generation)
        return b'%b"run":%b}\n' % (opening, msgspec.json.encode(self._run))

    def _create(self, force: bool, run_id: str) -> int:
        locks.check_out(self.path, force)
        try:
            if force and os.path.lexists(self.path):
                aside = self.path.with_name(f"{self.path.name}.old-{run_id[:4]}")
                self._set_aside = self.path.rename(
                    format.earlier_path(self.path) if self._run.resume else aside
                )
            return os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        except OSError as error:
            if self._set_aside and not self.path.exists():
                self._set_aside.rename(self.path)
            raise locks.unwritable(self.path, error) from None

    def _keep_own_path(self) -> None:
        """If another file has taken the name, as it can where there are no locks, spare it."""
        with suppress(FileNotFoundError):
            if not locks.is_at(self._fd, self.path):
                self.path = self.path.with_stem(f"{self.path.stem}-{self._run.id[:8]}")

    @property
    def unwritten_bytes(self) -> int:
        return len(self._buffer)

    def append(self, event: Event) -> None:
        self._buffer += codec.encode(event)

    def flush(self) -> None:
        while self._buffer:
            del self._buffer[: os.write(self._fd, self._buffer)]

    def rewrite(self, events: Iterable[Event]) -> None:
        """Swap in a journal that holds these instead, and go on writing to that."""
        self._keep_own_path()
        with ExitStack() as stack:
            with written_whole(self.path) as partial:
                file = stack.enter_context(partial.open("a+b"))
                locks.lock(file.fileno())
                file.write(self._first_line(self._generation + 1))
                file.writelines(map(codec.encode, events))
                file.flush()
                os.fsync(file.fileno())
            os.dup2(file.fileno(), self._fd, inheritable=False)
        self._buffer.clear()
        self._generation += 1

    @property
    def earlier_attempt(self) -> Path | None:
        return self._set_aside if self._run.resume else None

    @property
    def displaces_a_file(self) -> bool:
        return self._set_aside is not None and not self._run.resume

    def accept(self) -> None:
        if self._set_aside and not self._run.resume:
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
        encode = codec.to_json
        self._keep_own_path()
        with (
            written_whole(self.path) as partial,
            # By its descriptor, so that a journal that was deleted meanwhile is saved all the same.
            os.fdopen(os.dup(self._fd), "rb") as journal,
            partial.open("wb") as document,
        ):
            opening = _opening(format.SESSION_FORMAT, self._generation)
            document.write(b'%b\n"run":%b,\n' % (opening, encode(run)))
            document.write(b'"rules":%d,"summary":%b,' % (rules, encode(summary)))
            document.write(b'"stages":%b,\n' % encode(stages) if stages else b"\n")
            document.write(format.EVENTS_OPEN)
            journal.seek(0)
            journal.readline()
            previous = journal.readline()
            for line in journal:
                document.write(previous[:-1] + b",\n")
                previous = line
            document.write(previous + format.EVENTS_CLOSE)
            document.flush()
            os.fsync(document.fileno())

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            if self._syncer.is_alive():
                self._syncer.join()
            os.close(self._fd)

    def _sync(self) -> None:
        while not self._closed.wait(_SYNC_SECONDS):
            with suppress(OSError):  # The next write reports it.
                os.fsync(self._fd)
