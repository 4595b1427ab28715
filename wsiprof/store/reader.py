"""Reading a session, finished or still growing."""

import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from wsiprof.errors import InputError, first_line
from wsiprof.events import Event, Rollup, codec
from wsiprof.store import format, json_text, validate
from wsiprof.store.locks import is_locked

# Locks may not reach other machines, and those see a shared file's changes late.
REMOTE_SILENCE_SECONDS = 90
_CHUNK_BYTES = 1 << 20
_HEAD_LINES = 4
_IDENTIFYING_BYTES = 96
_AFTER_EVENT = b", \t\r\n"
_END = re.compile(rb'\{"kind":"end",.*\}')
_NOT_EVENTS = (b"", format.EVENTS_CLOSE.strip())


class _RunId(msgspec.Struct):
    id: str


class _Successor(format.Stamp):
    """All that a follower needs of the file that is swapped in. A cohort's whole head is large."""

    run: _RunId
    generation: int = 0
    events: list[msgspec.Raw] = msgspec.field(default_factory=list)


_AnyHead = TypeVar("_AnyHead", format.Head, _Successor)


def _identify(file: BinaryIO) -> tuple[int, bytes]:
    """Inode numbers are used again, so the first bytes count too."""
    return os.fstat(file.fileno()).st_ino, os.pread(file.fileno(), _IDENTIFYING_BYTES, 0)


def _streamed_head(file: BinaryIO) -> bytes | None:
    """All but the events, if the file is laid out as it was written, so that they can follow."""
    file.seek(0)
    lines: list[bytes] = []
    while len(lines) < _HEAD_LINES and (line := json_text.read_line(file)):
        lines.append(line)
        is_journal = format.JOURNAL_FORMAT.encode() in lines[0][:40] and line.rstrip()[-1:] == b"}"
        if is_journal or (len(lines) == _HEAD_LINES and line.rstrip() == format.EVENTS_OPEN[:-1]):
            head = b"".join(lines if is_journal else [*lines, format.EVENTS_CLOSE])
            text = json_text.as_utf8(head)
            json_text.check_shape(text)
            return text
    return None


class SessionReader:
    """Each `read` returns the events that are new since the last one.

    The path is opened afresh each time. That is what makes NFS show new data, and it carries a
    follower across the moment when the journal is swapped for the document. If it was
    rolled up meanwhile, `head.generation` changes and the events start again from the first.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.recording = False
        self.damaged_lines = 0
        self._lines_read = 0
        self._identity, self._offset = (0, b""), 0
        try:
            with self.path.open("rb") as file:
                self.head = self._read_head(file, format.Head)
                self.whole = self._ends_whole(file)
        except OSError as error:
            raise InputError(
                f"cannot open session {path}: {first_line(error)}; check the path"
            ) from None

    def read_all(self) -> Iterator[Event]:
        while events := self.read():
            yield from events

    def read(self) -> list[Event]:
        """Up to about a megabyte of events; none once there are no more for now."""
        if self.head.events:
            raw, self.head.events = self.head.events, []
            self._lines_read += len(raw)
            return self._decode(raw)
        try:
            with self.path.open("rb") as file:
                if self._was_swapped(file) and not self._follow_swap(file):
                    self.recording = False
                    return []
                # Asked first: if nobody records now, what follows is all there will ever be.
                self.recording = self._is_recording(file)
                file.seek(self._offset)
                while lines := self._next_lines(file):
                    if events := self._decode(lines):
                        return events
        except (FileNotFoundError, InputError):
            self.recording = False
        except OSError:  # A network file system may fail for a moment.
            pass
        return []

    def _next_lines(self, file: BinaryIO) -> list[bytes]:
        chunk = file.read(_CHUNK_BYTES)
        if not (whole := chunk[: chunk.rfind(b"\n") + 1]):
            file.seek(self._offset)
            return self._next_line(file)
        self._offset += len(whole)
        file.seek(self._offset)
        lines = whole.split(b"\n")[:-1]
        self._lines_read += len(lines)
        return [line.rstrip(_AFTER_EVENT) for line in lines]

    def _next_line(self, file: BinaryIO) -> list[bytes]:
        """One that is long, or not yet whole."""
        if (line := json_text.read_line(file)) is None:
            while (rest := file.readline(_CHUNK_BYTES)) and not rest.endswith(b"\n"):
                pass
            line = b"too long\n"
        # An editor may drop the last newline. After any other event, more may be on its way.
        if not line.endswith(b"\n") and not _END.fullmatch(line):
            return []
        self._offset, self._lines_read = file.tell(), self._lines_read + 1
        return [line.rstrip(_AFTER_EVENT)]

    def _decode(self, lines: list[bytes] | list[msgspec.Raw]) -> list[Event]:
        events = []
        for line in lines:
            try:
                if len(line) > _CHUNK_BYTES:
                    json_text.check_shape(bytes(line))
                if line not in _NOT_EVENTS and (event := codec.decode(line)):
                    if isinstance(event, Rollup):  # Only its verdicts have no fixed shape.
                        json_text.check_shape(bytes(line))
                    validate.check_event(event)
                    events.append(event)
            except json_text.DAMAGE:
                self.damaged_lines += 1
        return events

    def _was_swapped(self, file: BinaryIO) -> bool:
        return _identify(file) != self._identity

    def _follow_swap(self, file: BinaryIO) -> bool:
        """Find our place in the file that took the journal's name, if it holds the same run."""
        place = self._identity, self._offset
        head = self._read_head(file, _Successor)
        if head.run.id != self.head.run.id:
            self._identity, self._offset = place
            return False
        if head.generation != self.head.generation:
            self._lines_read = 0
        self.head.format, self.head.generation = head.format, head.generation
        self.head.events = head.events[self._lines_read :]
        self._offset += sum(len(file.readline()) for _ in range(self._lines_read))
        return True

    def _is_recording(self, file: BinaryIO) -> bool:
        if self.head.format != format.JOURNAL_FORMAT:
            return False
        # A recorder that has just swapped in another file has let go of this one.
        locked = is_locked(file.fileno())
        if self.path.stat().st_ino != self._identity[0]:
            return True
        if locked or (locked is False and self.head.run.machine.host == socket.gethostname()):
            return locked
        return time.time() - os.fstat(file.fileno()).st_mtime < REMOTE_SILENCE_SECONDS

    def _ends_whole(self, file: BinaryIO) -> bool:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        return bool(self.head.events) or file.read().split()[-1:] == [format.EVENTS_CLOSE.strip()]

    def _read_head(self, file: BinaryIO, kind: type[_AnyHead]) -> _AnyHead:
        try:
            start = json_text.as_utf8(file.read(_IDENTIFYING_BYTES), "replace").strip()
            if start and not start.startswith(b"{"):
                raise self._not_a_session("it is not a JSON object")
            # A file that another tool has laid out differently is read whole.
            text = _streamed_head(file) or json_text.read_document(file)
            self._identity, self._offset = _identify(file), file.tell()
            if not text or text.isspace():
                raise self._not_a_session("it is empty")
            return self._decode_head(text, kind)
        except InputError:
            raise
        except (json_text.TooLarge, MemoryError) as error:
            raise InputError(
                f"{self.path} is too large to open ({first_line(error)}); give it as `record`"
                " saved it"
            ) from None
        except json_text.DAMAGE as error:
            raise self._not_a_session(first_line(error)) from None

    def _decode_head(self, text: bytes, kind: type[_AnyHead]) -> _AnyHead:
        events: list[bytes] = []
        try:
            stamp = msgspec.json.decode(text, type=format.Stamp)
        except msgspec.DecodeError as error:
            if "trailing characters" not in str(error):
                raise
            # A journal is many values. However they are indented, each begins a line.
            text, *events = re.split(rb"\n(?=\{)", text)
            stamp = msgspec.json.decode(text, type=format.Stamp)
        if stamp.format == format.BENCH_FORMAT:
            raise InputError(f"{self.path} is a bench result; `report` and `compare` open it")
        if stamp.format not in (format.SESSION_FORMAT, format.JOURNAL_FORMAT):
            raise self._not_a_session(f"its format is {stamp.format[:40]!r}")
        if stamp.version > format.VERSION:
            raise InputError(
                f"{self.path} has format version {stamp.version}, and this wsiprof reads up to"
                f" {format.VERSION}; upgrade wsiprof"
            )
        head = msgspec.json.decode(text, type=kind)
        head.events = head.events or [*map(msgspec.Raw, events)]
        if isinstance(head, format.Head):
            validate.check_head(head)
        return head

    def _not_a_session(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} is not a wsiprof session ({reason}); give one that `record` saved"
        )
