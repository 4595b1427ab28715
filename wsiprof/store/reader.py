"""Reading a session, finished or still growing."""

import codecs
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from wsiprof.errors import InputError, first_line
from wsiprof.events import Event, codec
from wsiprof.store import layout
from wsiprof.store.journal import is_locked

# Locks may not reach other machines, and those see a shared file's changes late.
REMOTE_SILENCE_SECONDS = 90
_CHUNK_BYTES = 1 << 20
_HEAD_LINES = 4
_IDENTIFYING_BYTES = 96
_NOT_EVENTS = (b"", layout.EVENTS_CLOSE.strip())
_MAX_LINE_BYTES = 1 << 26


def _identify(file: BinaryIO) -> tuple[int, bytes]:
    """Inode numbers are used again, so the first bytes count too."""
    return os.fstat(file.fileno()).st_ino, os.pread(file.fileno(), _IDENTIFYING_BYTES, 0)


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
                self.head = self._read_head(file)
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
        chunk = file.read(_CHUNK_BYTES) + file.readline(_MAX_LINE_BYTES)
        whole = chunk[: chunk.rfind(b"\n") + 1]
        self._offset += len(whole)
        file.seek(self._offset)
        lines = whole.splitlines()
        self._lines_read += len(lines)
        return [line.removesuffix(b",") for line in lines]

    def _decode(self, lines: list[bytes] | list[msgspec.Raw]) -> list[Event]:
        events = []
        for line in lines:
            try:
                if line not in _NOT_EVENTS and (event := codec.decode(line)):
                    events.append(event)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self.damaged_lines += 1
        return events

    def _was_swapped(self, file: BinaryIO) -> bool:
        return _identify(file) != self._identity

    def _follow_swap(self, file: BinaryIO) -> bool:
        """Find our place in the file that took the journal's name, if it holds the same run."""
        place = self._identity, self._offset
        head = self._read_head(file)
        if head.run.id != self.head.run.id:
            self._identity, self._offset = place
            return False
        if head.generation != self.head.generation:
            self._lines_read = 0
        self.head = head
        self._offset += sum(len(file.readline()) for _ in range(self._lines_read))
        return True

    def _is_recording(self, file: BinaryIO) -> bool:
        if self.head.format != layout.JOURNAL_FORMAT:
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
        return bool(self.head.events) or file.read().split()[-1:] == [layout.EVENTS_CLOSE.strip()]

    def _read_head(self, file: BinaryIO) -> layout.Head:
        text = file.readline(_MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
        if not text.lstrip().startswith(b"{") and text.strip():
            raise self._not_a_session("it is not a JSON object")
        if layout.JOURNAL_FORMAT.encode() not in text[:40]:
            lines = [file.readline(_MAX_LINE_BYTES) for _ in range(_HEAD_LINES - 1)]
            streams = lines[-1].rstrip() == layout.EVENTS_OPEN.rstrip()
            # A document that another tool has laid out differently is read whole.
            text += b"".join(lines) + (layout.EVENTS_CLOSE if streams else file.read())
        self._identity, self._offset = _identify(file), file.tell()
        if not text.strip():
            raise self._not_a_session("it is empty")
        try:
            stamp = msgspec.json.decode(text, type=layout.Stamp)
            if stamp.format == layout.BENCH_FORMAT:
                raise InputError(f"{self.path} is a bench result; `report` and `compare` open it")
            if stamp.format not in (layout.SESSION_FORMAT, layout.JOURNAL_FORMAT):
                raise self._not_a_session(f"its format is {stamp.format!r}")
            if stamp.version > layout.VERSION:
                raise InputError(
                    f"{self.path} has format version {stamp.version}, and this wsiprof reads up to"
                    f" {layout.VERSION}; upgrade wsiprof"
                )
            return msgspec.json.decode(text, type=layout.Head)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._not_a_session(first_line(error)) from None

    def _not_a_session(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} is not a wsiprof session ({reason}); give one that `record` saved"
        )
