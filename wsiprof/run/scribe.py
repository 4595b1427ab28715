"""What every recorder does: sample beside a process, write events, and close the session."""

import time
from collections.abc import Iterable

import msgspec

from wsiprof.analysis.summary import summarise
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.events import Emit, End, Event, RunClock
from wsiprof.events.facts import Run
from wsiprof.probes.sampler import TICK_SECONDS, Sampler
from wsiprof.run.stall_watch import StallWatch
from wsiprof.session import Follower
from wsiprof.store.journal import Journal


class Scribe:
    """`watch` is shown each event as it is written."""

    def __init__(
        self, journal: Journal, run: Run, pid: int, watch: Emit = lambda event: None
    ) -> None:
        self._journal = journal
        self._watch = watch
        clock = RunClock(run.monotonic_origin_ns)
        self._sampler = Sampler(pid, clock, stacks=run.settings["stacks"], watched=run.watched)
        self._stalls = StallWatch(self._sampler.stacks)
        self._next_tick = time.monotonic()

    def sample(self, last: bool) -> list[Event]:
        """Take these first and write them last, so none is ahead of a batch that preceded it."""
        return self._sampler.tick() + (self._sampler.close() if last else [])

    def write(self, events: Iterable[Event]) -> None:
        for event in events:
            self._journal.append(event)
            self._sampler.observe(event)
            self._stalls.add(event)
            self._watch(event)
        self._journal.flush()

    def pause(self) -> None:
        now = time.monotonic()
        self._next_tick = max(self._next_tick + TICK_SECONDS, now + TICK_SECONDS / 2)
        time.sleep(self._next_tick - now)

    def finish(self, end: End) -> None:
        self.write([end])
        timeline = Follower(self._journal.path).catch_up()
        summary = msgspec.to_builtins(summarise(timeline))
        self._journal.finish(timeline.run, RULES_VERSION, summary)
