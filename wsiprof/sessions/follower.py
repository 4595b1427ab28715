"""Folding a session file into a timeline, as far as it has been written."""

import os
from contextlib import suppress
from typing import Any

import msgspec

from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import Event, Notice
from wsiprof.store.format import JOURNAL_FORMAT
from wsiprof.store.reader import SessionReader


class Follower:
    """Keeps a timeline up with a file. Live viewing and replay differ only in when they call it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reader = SessionReader(path)
        self.path = self._reader.path
        self.timeline = Timeline(self._reader.head.run)
        self._damage_told = 0
        self._missing_end_told = False
        #: The summary in a finished session's head, if it still holds.
        self.saved_summary: Summary | None = None
        with suppress(msgspec.ValidationError):
            self.saved_summary = msgspec.convert(valid_cache(self._reader), Summary)
        # The events say all this again, and a large cohort should not be held twice.
        self._reader.head.run, self._reader.head.summary = self.timeline.head, None

    def advance(self) -> bool:
        """Fold in one more chunk of the file. Returns False when there was nothing new."""
        generation, events = self._reader.head.generation, self._reader.read()
        if self._reader.head.generation != generation:
            # Read all at once, or a viewer would show the run half forgotten.
            self.timeline.restart()
            self._fold(events)
            self.catch_up()
            return True
        self._fold(events)
        self.timeline.set_recording(self._reader.recording)
        if damaged := self._reader.damaged_lines - self._damage_told:
            self._damage_told += damaged
            message = f"{damaged:,} damaged lines of the session file were skipped"
            self.timeline.add(Notice(t=self.timeline.now, message=message))
        if not (events or self._missing_end_told) and (reason := self._why_no_end()):
            self._missing_end_told = True
            self.timeline.add(Notice(t=self.timeline.now, message=reason))
        return bool(events)

    def _why_no_end(self) -> str | None:
        reader = self._reader
        if reader.recording or self.timeline.end or not self.path.exists():
            return None
        if reader.head.format == JOURNAL_FORMAT:
            return "the session stops short: its recorder was killed, or could not write any more"
        return "the session file is cut short, so the end of the run is missing"

    def _fold(self, events: list[Event]) -> None:
        for event in events:
            try:
                self.timeline.add(event)
            except ValueError:  # Packed rows are only found to be damaged as they are unpacked.
                self._reader.damaged_lines += 1

    def catch_up(self) -> Timeline:
        while self.advance():
            pass
        return self.timeline


def valid_cache(reader: SessionReader) -> dict[str, Any] | None:
    return reader.head.summary if reader.whole and reader.head.rules == RULES_VERSION else None
