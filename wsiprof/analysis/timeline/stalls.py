"""Finding stalls in a stream of events. The recorder and every viewer run this same detector."""

from collections import deque
from dataclasses import dataclass, replace
from statistics import median

from wsiprof.analysis.thresholds import (
    STALL_HISTORY,
    STALL_JOBS,
    STALL_MEDIANS,
    STALL_MIN_NS,
    WATCHED_FIRST_BATCH_NS,
)
from wsiprof.events import (
    Batch,
    Ceiling,
    Dropped,
    End,
    Event,
    LaneStarted,
    LoopEntered,
    LoopLeft,
    Phase,
    Standstill,
    SystemSample,
    Waiting,
    WorkerBatch,
    WorkerDied,
    WorkersStarted,
)
from wsiprof.events.rollups import DetectorState
from wsiprof.units import SECOND, number


@dataclass(frozen=True)
class Stall:
    """`noticed` is when the alert appeared. `end` is None while it goes on."""

    start: int
    noticed: int
    end: int | None = None
    usual_interval_ns: int | None = None
    stopped: tuple[int, ...] = ()
    dead: tuple[int, ...] = ()
    stopped_pids: tuple[int, ...] = ()

    @property
    def has_culprit(self) -> bool:
        return bool(self.stopped or self.dead)

    @property
    def symptom(self) -> str:
        for workers, state in ((self.dead, "died"), (self.stopped, "stopped by a signal")):
            if workers:
                names = ", ".join(map(str, workers))
                noun = "workers" if len(workers) > 1 else "worker"
                return f"{noun} {names} {state}"
        if self.usual_interval_ns is None:
            return "the first batch is slow to come"
        return f"no batch; usually every {_span(self.usual_interval_ns)}"


def _span(nanoseconds: int) -> str:
    seconds = nanoseconds / SECOND
    return number(seconds, " s") if seconds >= 1 else number(seconds * 1000, " ms")


class StallDetector:
    """Samples keep arriving through a hang, so a stall is found while it lasts.

    Symptoms that overlap in time make one stall.
    """

    def __init__(self) -> None:
        self.stalls: list[Stall] = []
        self._interruptions: list[Stall] = []
        self._searched = 0
        self._intervals: deque[int] = deque(maxlen=STALL_HISTORY)
        self._expected: int | None = None
        self._last_batch: int | None = None
        self._first_batch_ns = STALL_MIN_NS
        self._gap_open = self._model_ran = False
        self._stopped: tuple[int, ...] = ()
        self._dead: tuple[int, ...] = ()
        self._pids: list[int] = []
        # Of a watched loop: how long its jobs take, when it was entered if no batch has come
        # since, and whether the script is doing something else.
        self._jobs: deque[int] = deque(maxlen=STALL_HISTORY)
        self._entered: int | None = None
        self._away = False

    @property
    def interruptions(self) -> list[Stall]:
        """The stalls in which a worker stopped or died. Only the last two can still change."""
        settled = max(self._searched, len(self.stalls) - 2)
        self._interruptions += [s for s in self.stalls[self._searched : settled] if s.has_culprit]
        self._searched = settled
        return [*self._interruptions, *(s for s in self.stalls[settled:] if s.has_culprit)]

    @property
    def state(self) -> DetectorState:
        fields = {name: getattr(self, f"_{name}") for name in DetectorState.__struct_fields__}
        fields |= {"intervals": list(self._intervals), "jobs": list(self._jobs)}
        return DetectorState(**fields)

    def restore(self, state: DetectorState, stalls: list[Stall]) -> None:
        for name in DetectorState.__struct_fields__:
            setattr(self, f"_{name}", getattr(state, name))
        self._intervals = deque(state.intervals, STALL_HISTORY)
        self._jobs = deque(state.jobs, STALL_HISTORY)
        self.stalls, self._interruptions, self._searched = stalls, [], 0
        self._gap_open &= bool(stalls)

    def add(self, event: Event) -> None:
        if isinstance(event, Batch):
            self._on_batch(event)
        elif isinstance(event, WorkerBatch):
            self._jobs.append(event.t - event.start)
        elif isinstance(event, LoopEntered):
            self._last_batch = self._entered = event.t
            self._away, self._first_batch_ns = False, WATCHED_FIRST_BATCH_NS
        elif isinstance(event, Ceiling):
            self._expected = event.batch_ns
        elif isinstance(event, LaneStarted):
            # No warm-up says how long a watched loop's first batch should take.
            self._first_batch_ns = WATCHED_FIRST_BATCH_NS
        elif isinstance(event, Phase) and event.name == "steady":
            self._last_batch = event.t
        elif isinstance(event, WorkersStarted):
            self._stopped, self._dead, self._pids = (), (), event.pids
            self._update(event.t)
        elif self._last_batch is None:
            return
        elif isinstance(event, Phase | End | LoopLeft):
            last = self.stalls[-1] if self._gap_open else None
            on_time = isinstance(event, LoopLeft) and not self._is_stall(event.t - self._last_batch)
            if last and (on_time or event.t <= last.start) and not last.has_culprit:
                self.stalls.pop()  # A watched loop turns out to have been over already.
            self._gap_open, self._stopped, self._dead = False, (), ()
            self._away = isinstance(event, LoopLeft)
            self._last_batch = self._last_batch if self._away else None
            self._update(event.t)
        elif isinstance(event, Dropped):
            self._last_batch = max(self._last_batch, event.t)
        elif isinstance(event, WorkerDied):
            self._dead = (event.worker,)
            self._update(event.t)
        elif isinstance(event, SystemSample | Waiting):
            if isinstance(event, SystemSample):
                self._stopped = self._workers_among(event.stopped_pids)
                # The engine ends the others when one dies, and they are not to blame.
                self._dead = self._dead or self._workers_among(event.dead_pids)
            self._gap_open = self._is_stall(event.t - self._last_batch)
            self._update(event.t)

    def _on_batch(self, batch: Batch) -> None:
        start = max(batch.start, self._entered or 0)
        interval, ran = batch.t - start, batch.forward_ns is not None
        if ran != self._model_ran:  # A watched loop may fetch many batches before its model starts.
            self._model_ran = ran
            self._intervals.clear()
        if self._is_stall(interval):
            self._last_batch, self._gap_open = start, True
            self._update(batch.t)
        elif self._gap_open and not self.stalls[-1].has_culprit:
            self.stalls.pop()  # The batches came on time; only the news of them was late.
        self._last_batch, self._gap_open = max(batch.t, start), False
        if interval >= 0:  # Or it is from before the loop was entered again.
            self._entered = None
            self._intervals.append(interval)
        self._update(batch.t)

    def _workers_among(self, pids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._pids.index(pid) for pid in pids if pid in self._pids)

    def _usual_interval(self) -> int | None:
        return int(median(self._intervals)) if self._intervals else self._expected

    def _is_stall(self, gap: int) -> bool:
        least = STALL_MIN_NS if self._intervals and self._entered is None else self._first_batch_ns
        if self._away or gap <= least:
            return False
        job = median(self._jobs) if self._jobs else 0
        return gap > max(STALL_MEDIANS * (self._usual_interval() or 0), STALL_JOBS * job)

    def _worker_began_the_gap(self) -> bool:
        """Workers may be back just before the gap that they left is long enough to count."""
        if not (self._gap_open and self.stalls and self._last_batch is not None):
            return False
        return (last := self.stalls[-1]).has_culprit and (last.end or 0) > self._last_batch

    def _update(self, now: int) -> None:
        current = self.stalls[-1] if self.stalls and self.stalls[-1].end is None else None
        if not (self._gap_open or self._stopped or self._dead):
            if current:
                self.stalls[-1] = replace(current, end=max(now, current.start))
            return
        if current is None and self._worker_began_the_gap():
            current = replace(self.stalls[-1], end=None)
        if current is None:
            current = Stall(start=now, noticed=now, usual_interval_ns=self._usual_interval())
            self.stalls.append(current)
        start = current.start
        if self._gap_open and self._last_batch is not None:
            previous_end = self.stalls[-2].end if len(self.stalls) > 1 else None
            start = min(start, max(self._last_batch, previous_end or 0))
        self.stalls[-1] = replace(
            current,
            start=start,
            stopped=tuple(sorted({*current.stopped, *self._stopped})),
            stopped_pids=tuple(self._pids[n] for n in self._stopped) or current.stopped_pids,
            dead=tuple(sorted({*current.dead, *self._dead})),
        )


class StandstillDetector(StallDetector):
    """For a job whose batches cannot be seen. The recorder says when it stands still."""

    def add(self, event: Event) -> None:
        if isinstance(event, Standstill):
            if self._last_batch is not None:
                self._last_batch, self._gap_open = event.start, not event.over
                self._update(event.t)
        elif not isinstance(event, Batch):
            super().add(event)

    def _is_stall(self, gap: int) -> bool:
        return self._gap_open
