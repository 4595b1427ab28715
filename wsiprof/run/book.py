"""A recording's journal and its timeline, kept in step and kept small."""

from contextlib import suppress

from wsiprof.analysis.packing import pack
from wsiprof.analysis.rollup import Budget, roll_up, weight
from wsiprof.analysis.stages import stage_sketches
from wsiprof.analysis.summary import summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline import Timeline
from wsiprof.events import Event
from wsiprof.events.facts import Run
from wsiprof.store.journal import Journal


class Book:
    def __init__(self, journal: Journal, run: Run, budget: Budget | None = None) -> None:
        self._journal = journal
        self._budget = budget or Budget()
        self._room = float("inf") if run.settings.get("keep_detail") else self._budget.first
        self.timeline = Timeline(run)
        self.timeline.recording = True

    def add(self, event: Event) -> None:
        self._journal.append(event)
        self.timeline.add(event)
        self._room -= weight(event)

    def save(self) -> None:
        self._journal.flush()
        if self._room <= 0 and self.timeline.end is None:
            self._room = self._budget.every
            roll_up(self.timeline, self._budget)
            # With no room for a second copy, the journal as it stands is still whole.
            with suppress(OSError):
                self._journal.rewrite(pack(self.timeline))

    def finish(self) -> None:
        """Once the last event has been saved."""
        timeline = self.timeline
        stages = stage_sketches(timeline.running_lanes) if timeline.head.share else None
        self._journal.finish(timeline.run, RULES_VERSION, summarise(timeline), stages)
