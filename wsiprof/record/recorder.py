"""The one recording loop: follow a source of events, sample beside it, and write both down.

A new source of events is one module with a class that fits `Source`. To record it, open a
`Journal`, make a `Recorder` for the source's pids, and hand what `follow` returns to `finish`.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import End, Event, Notice, RunClock
from wsiprof.events.facts import Run
from wsiprof.probes.sampler import TICK_SECONDS, Sampler
from wsiprof.record.stall_watch import StallWatch
from wsiprof.record.writer import SessionWriter
from wsiprof.store.journal import Journal
from wsiprof.system.children import describe_error

EXIT_CODES = {"complete": 0, "failed": 1, "interrupted": 130}
Watch = Callable[[Event, Timeline], None]


class Source(Protocol):
    """Processes at work, and the events that tell what they do.

    What a signal means is for each source to say: our engines are stopped, and a user's command
    is sent the signal.
    """

    @property
    def pids(self) -> Sequence[int]:
        """The processes to sample, each with its descendants."""

    def exited(self) -> bool:
        """Whether the work is over. Once it is, the next call of `events` is the last."""

    def events(self) -> Iterable[Event]:
        """Those that are new since the last call. It never blocks."""

    def wait(self, seconds: float) -> None:
        """Pass the time until the next tick, or less if the work may be over."""

    def ending(self) -> End:
        """How the work ended, once it has."""


def follow(
    source: Source, sample: Callable[[bool], list[Event]], write: Callable[[list[Event]], None]
) -> End:
    """Write the source's events and our samples at each tick. `sample` is told of the last."""
    next_tick = time.monotonic()
    while True:
        exited = source.exited()
        # Taken first and written last, so that no sample is ahead of a batch that preceded it.
        samples = sample(exited)
        write([*source.events(), *samples])
        if exited:
            return source.ending()
        now = time.monotonic()
        next_tick = max(next_tick + TICK_SECONDS, now + TICK_SECONDS / 2)
        source.wait(next_tick - now)


class Recorder:
    """Samples and writes for `follow`, into a session.

    `watch` is shown each event as it is written, and the timeline that it is now part of.
    """

    def __init__(
        self, journal: Journal, run: Run, pids: Sequence[int], watch: Watch | None = None
    ) -> None:
        self._writer = SessionWriter(journal, run)
        self._watch = watch
        clock = RunClock(run.monotonic_origin_ns)
        stacks, watched = run.typed_settings.stacks, not run.origin.own_loop
        self._sampler = Sampler(
            pids[0], clock, stacks=stacks, watched=watched, attached=run.origin.sampled
        )
        for pid in pids[1:]:
            self._sampler.add_engine(pid)
        self._stalls = StallWatch(self._sampler.stacks, self._writer.timeline)

    def sample(self, last: bool) -> list[Event]:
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

    def finish(self, end: End) -> None:
        self.write([end])
        self._writer.finish()
