"""What every recorder does: sample beside a process, write events, and close the session."""

import time
from collections.abc import Callable, Iterable, Sequence

from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import End, Event, Notice, RunClock
from wsiprof.events.facts import Run
from wsiprof.probes.sampler import TICK_SECONDS, Sampler
from wsiprof.record.stall_watch import StallWatch
from wsiprof.record.writer import SessionWriter
from wsiprof.store.journal import Journal
from wsiprof.system.children import describe_error

Watch = Callable[[Event, Timeline], None]


class Recorder:
    """`watch` is shown each event as it is written, and the timeline that it is now part of."""

    def __init__(
        self, journal: Journal, run: Run, pids: Sequence[int], watch: Watch | None = None
    ) -> None:
        self._writer = SessionWriter(journal, run)
        self._watch = watch
        clock = RunClock(run.monotonic_origin_ns)
        self._sampler = Sampler(pids[0], clock, stacks=run.settings["stacks"], watched=run.watched)
        for pid in pids[1:]:
            self._sampler.add_engine(pid)
        self._stalls = StallWatch(self._sampler.stacks, self._writer.timeline)
        self._next_tick = time.monotonic()

    def sample(self, last: bool) -> list[Event]:
        """Take these first and write them last, so none is ahead of a batch that preceded it."""
        return self._sampler.tick() + (self._sampler.close() if last else [])

    def write(self, events: Iterable[Event]) -> None:
        for event in events:
            self._writer.add(event)
            self._sampler.observe(event)
            with self._sampler.guarding("stacks"):
                self._stalls.add(event)
            self._show(event)
        if notices := self._writer.save():
            self.write(notices)

    def _show(self, event: Event) -> None:
        try:
            if self._watch:
                self._watch(event, self._writer.timeline)
        except Exception as error:
            self._watch = None
            message = f"showing progress failed ({describe_error(error)})"
            self._writer.add(Notice(t=event.t, message=message))

    def pause(self) -> None:
        now = time.monotonic()
        self._next_tick = max(self._next_tick + TICK_SECONDS, now + TICK_SECONDS / 2)
        time.sleep(self._next_tick - now)

    def finish(self, end: End) -> None:
        self.write([end])
        self._writer.finish()
