"""The fold: a run's events, sorted into series and facts that can be asked about any moment."""

from bisect import bisect_right
from operator import attrgetter
from typing import Any

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.series import Series
from wsiprof.analysis.stalls import StallDetector
from wsiprof.events.facts import Engine, Gpu, Run

SCOPES = ("host", "cgroup")
_SYSTEM_FIELDS = ("t", "cpu_ns", "rss_bytes", "minor_faults", "major_faults")
_NO_PRESSURE = ev.Pressure()


def _numeric_fields(kind: type[ev.Event]) -> tuple[str, ...]:
    return ("t", *(name for name in kind.__struct_fields__ if name not in ("t", "lane")))


class Timeline:
    """`recording` is for the owner to keep up: events cannot tell a live run from a killed one."""

    def __init__(self, run: Run) -> None:
        # A finished session's head also holds what its events say, and they will say it again.
        machine = msgspec.structs.replace(run.machine, gpu=None)
        self._head = msgspec.structs.replace(run, machine=machine, slides=[], limits={})
        self.recording = False
        self.now = 0
        self.revision = 0
        self.phases: list[ev.Phase] = [ev.Phase(t=0, name="startup")]
        self.ready: ev.EngineReady | None = None
        self.ceiling: ev.Ceiling | None = None
        self.end: ev.End | None = None
        self.gpu: Gpu | None = None
        self.slides: dict[int, ev.SlideOpened] = {}
        self.limits: dict[str, str] = {}
        self.messages: list[ev.Event] = []
        self.detector = StallDetector()

        kinds = (ev.Batch, ev.WorkerBatch, ev.ReaderOpen, ev.Waiting, ev.GpuSample, ev.GpuBusy)
        self._tables: dict[type[ev.Event], tuple[Series, attrgetter[Any]]] = {
            kind: (Series(_numeric_fields(kind)), attrgetter(*_numeric_fields(kind)))
            for kind in kinds
        }
        self.batches, self.jobs, self.opens, self.waits, self.gpu_samples, self.gpu_busy = (
            series for series, _ in self._tables.values()
        )
        pressures = [
            f"{scope}_{name}" for scope in SCOPES for name in ev.Pressure.__struct_fields__
        ]
        self.system = Series([*_SYSTEM_FIELDS, *pressures])

    def add(self, event: ev.Event) -> None:
        self.revision += 1
        if event.t > self.now:
            self.now = event.t
        kind = type(event)
        if table := self._tables.get(kind):
            table[0].append(table[1](event))
            if kind is not ev.Batch and kind is not ev.Waiting:
                return
        else:
            self._add_fact(event)
        self.detector.add(event)

    def _add_fact(self, event: ev.Event) -> None:
        match event:
            case ev.SystemSample():
                row = [getattr(event, name) for name in _SYSTEM_FIELDS]
                for pressure in (event.host, event.cgroup):
                    row += msgspec.structs.astuple(pressure or _NO_PRESSURE)
                self.system.append(row)
            case ev.Phase():
                self.phases.append(event)
            case ev.EngineReady():
                self.ready, self.gpu = event, event.gpu
            case ev.GpuIdentified():
                self.gpu = event.gpu
            case ev.Ceiling():
                self.ceiling = event
            case ev.SlideOpened():
                self.slides[event.slide] = event
            case ev.Limit():
                self.limits[event.subject] = event.reason
            case ev.End():
                self.end = event
            case _:
                self.messages.append(event)

    @property
    def run(self) -> Run:
        """The run's description, with all that the events have added to it."""
        return msgspec.structs.replace(
            self._head,
            machine=msgspec.structs.replace(self._head.machine, gpu=self.gpu),
            engine=self.engine,
            slides=[opened.facts for opened in self.slides.values()],
            limits=dict(self.limits),
        )

    @property
    def head(self) -> Run:
        """What was known when the run began."""
        return self._head

    @property
    def engine(self) -> Engine | None:
        return self.ready.engine if self.ready else None

    @property
    def status(self) -> ev.Status:
        if self.end:
            return self.end.status
        return "running" if self.recording else "interrupted"

    @property
    def steady_start(self) -> int | None:
        return next((phase.t for phase in self.phases if phase.name == "steady"), None)

    def phase_at(self, time: int) -> ev.Phase:
        return self.phases[max(0, bisect_right(self.phases, time, key=attrgetter("t")) - 1)]

    def accounted_until(self, time: int) -> int:
        """The last moment up to `time` for which it is known what the loop was doing.

        A batch in progress is left out, as it would drag every rate down; a stall is not.
        """
        known = [int(series["t"][-1]) for series in (self.batches, self.waits) if len(series)]
        if self.detector.stalls:
            stall = self.detector.stalls[-1]
            known.append(self.now if stall.end is None else stall.end)
        return min(time, max(known, default=0))

    def slide_at(self, time: int) -> ev.SlideOpened | None:
        """The slide that was being encoded, or else the first that had been opened."""
        if done := self.batches.count_until(time):
            return self.slides.get(int(self.batches["slide"][done - 1]))
        opened = [slide for slide in self.slides.values() if slide.t <= time]
        return next((slide for slide in opened if slide.facts.tiles), opened[0] if opened else None)
