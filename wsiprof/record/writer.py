"""A recording's journal and its timeline, kept in step and kept small."""

from wsiprof import events as ev
from wsiprof.analysis.metrics.stages import stage_sketches
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.rollup.packing import pack
from wsiprof.analysis.rollup.rollup import Budget, roll_up, weight
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.errors import RunError, first_line
from wsiprof.events import Batch, Dropped, Event, Notice
from wsiprof.events.facts import Run
from wsiprof.sessions.follower import Follower
from wsiprof.store.journal import Journal
from wsiprof.system.children import describe_error
from wsiprof.units import MIB

MAX_UNWRITTEN_BYTES = 32 * MIB
_READINGS = (
    *(ev.Batch, ev.WorkerBatch, ev.Waiting, ev.GilProbe, ev.StackSamples, ev.SystemSample),
    *(ev.LoopSample, ev.GpuSample, ev.GpuBusy, ev.GpuProcesses),
)


class SessionWriter:
    """Nothing that goes wrong in the analysis ends a run, nor does a full disk if the run has
    embeddings to save. `save` returns what the user should be told of it.
    """

    def __init__(self, journal: Journal, run: Run, budget: Budget | None = None) -> None:
        self._journal = journal
        self._budget = budget or Budget()
        self._room = float("inf") if run.typed_settings.keep_detail else self._budget.first
        self._outlasts_disk = run.typed_settings.embeddings is not None
        self._is_blocked = self._is_spoiled = False
        self._dropped = self._dropped_tiles = 0
        self._news: list[str] = []
        self.timeline = Timeline(run)
        self.timeline.set_recording(True)

    def add(self, event: Event) -> None:
        if self._journal.unwritten_bytes > MAX_UNWRITTEN_BYTES and isinstance(event, _READINGS):
            self._dropped += 1
            self._dropped_tiles += (event.tiles or 0) if isinstance(event, Batch) else 0
        else:
            self._journal.append(event)
        try:
            self.timeline.add(event)
        except Exception as error:
            self._spoil("following the run", error)
        self._room -= weight(event)

    def save(self) -> list[Event]:
        """Returns notices, which are yet to be added."""
        self._flush()
        if self._room <= 0 and self.timeline.end is None:
            self._room = self._budget.every
            self._roll_up()
        news, self._news = self._news, []
        return [Notice(t=self.timeline.now, message=message) for message in news]

    def _flush(self) -> None:
        try:
            self._journal.flush()
        except OSError as error:
            if not self._outlasts_disk:
                raise
            if not self._is_blocked:
                self._news.append(
                    f"cannot write {self._journal.path}: {first_line(error)}; the run goes on for"
                    " its embeddings, and the session will catch up if room is made"
                )
            self._is_blocked = True
            return
        self._is_blocked = False
        if self._dropped:
            loss = Dropped(t=self.timeline.now, count=self._dropped, tiles=self._dropped_tiles)
            self._journal.append(loss)
            self._dropped = self._dropped_tiles = 0

    def _roll_up(self) -> None:
        try:
            roll_up(self.timeline, self._budget)
            self._journal.rewrite(pack(self.timeline))
        except OSError:  # With no room for a second copy, the journal as it stands is still whole.
            return
        except Exception as error:
            self._spoil("rolling the session up", error)
        else:
            self._dropped = self._dropped_tiles = 0

    def _spoil(self, task: str, error: Exception) -> None:
        """The timeline may be half changed, so from now on only the journal is to be trusted."""
        if not self._is_spoiled:
            self._news.append(f"{task} failed ({describe_error(error)}), so it keeps every reading")
        self._is_spoiled, self._room = True, float("inf")

    def finish(self) -> None:
        """Once the last event has been saved. If this fails, the journal stays as the session."""
        journal = self._journal
        journal.flush()
        try:
            timeline = Follower(journal.path).catch_up() if self._is_spoiled else self.timeline
            stages = stage_sketches(timeline.running_lanes) if timeline.head.share else None
            journal.finish(timeline.run, RULES_VERSION, summarise(timeline), stages)
        except OSError:
            raise
        except Exception as error:
            raise RunError(
                f"{journal.path} holds the whole run, but summing it up failed"
                f" ({describe_error(error)})"
            ) from None
