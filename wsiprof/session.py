"""A session file, opened. Reports, the TUI and users' scripts all come in through here."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from wsiprof.analysis.summary import Summary, summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline import Timeline
from wsiprof.events import Event, Notice
from wsiprof.store.reader import SessionReader


class Follower:
    """Keeps a timeline up with a file. Live viewing and replay differ only in when they call it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reader = SessionReader(path)
        self.path = self._reader.path
        self.timeline = Timeline(self._reader.head.run)
        self._damage_told = 0
        self._cut_short = self._reader.head.summary is not None and not self._reader.whole

    @cached_property
    def saved_summary(self) -> Summary | None:
        """The summary in a finished session's head, if it still holds."""
        with suppress(msgspec.ValidationError):
            return msgspec.convert(_valid_cache(self._reader), Summary)
        return None

    def advance(self) -> bool:
        """Fold in one more chunk of the file. Returns False when there was nothing new."""
        events = self._reader.read()
        for event in events:
            self.timeline.add(event)
        self.timeline.recording = self._reader.recording
        if damaged := self._reader.damaged_lines - self._damage_told:
            self._damage_told += damaged
            message = f"{damaged:,} damaged lines of the session file were skipped"
            self.timeline.add(Notice(t=self.timeline.now, message=message))
        if not events and self._cut_short:
            self._cut_short = False
            message = "the session file is cut short, so the end of the run is missing"
            self.timeline.add(Notice(t=self.timeline.now, message=message))
        return bool(events)

    def catch_up(self) -> Timeline:
        while self.advance():
            pass
        return self.timeline


class Session:
    """A recorded run: finished, still running or killed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        reader = SessionReader(path)
        self._head, self._cache = reader.head, _valid_cache(reader)

    @cached_property
    def _timeline(self) -> Timeline:
        return Follower(self.path).catch_up()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `wsiprof report --json` prints."""
        return self._cache or _plain(summarise(self._timeline))

    @cached_property
    def run(self) -> dict[str, Any]:
        """The settings, machine, model, slides and fingerprints."""
        return _plain(self._head.run if self._cache else self._timeline.run)

    def events(self) -> Iterator[Event]:
        """The raw readings, as the classes in `wsiprof.events`."""
        return SessionReader(self.path).read_all()


def load(path: str | os.PathLike[str]) -> Session:
    """Open a session. Raises `InputError` if the file is not one."""
    return Session(path)


def _valid_cache(reader: SessionReader) -> dict[str, Any] | None:
    return reader.head.summary if reader.whole and reader.head.rules == RULES_VERSION else None


def _plain(value: object) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])
