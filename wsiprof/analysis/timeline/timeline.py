"""The fold: a run's events, sorted into series and facts that can be asked about any moment."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from dataclasses import fields
from operator import attrgetter
from typing import Any

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline.series import Series, unpack
from wsiprof.analysis.timeline.stalls import Stall, StallDetector
from wsiprof.analysis.timeline.tallies import SlideTallies
from wsiprof.events.facts import Engine, Gpu, Run
from wsiprof.events.rollups import Sketch
from wsiprof.units import SECOND

SCOPES = ("host", "cgroup")
NAMED_STAGE = "stage:"
#: The subject of a limit that only a release which cannot read roll-ups will show.
PACKED = "packed readings"
#: What `workload.note_wait_causes` keeps of batches that are about to be merged.
_WAIT_CAUSES = ("idle_wait_ns", "startup_wait_ns", "between_ns")
_SYSTEM_FIELDS = (
    *("t", "cpu_ns", "rss_bytes", "minor_faults", "major_faults"),
    *("others_cpu_ns", "others_kernel_ns", "steal_ns", "quota_periods", "throttled_periods"),
)
_MAX_LANES = 64
_LULL_NS = 30 * SECOND
_NO_PRESSURE = ev.Pressure()
_TIME = attrgetter("t")
# A script may put a slide's id in the name.
_MAX_NAMED_STAGES, _OTHER_STAGES = 100, "further stages"


def _numeric_fields(kind: type[ev.Event]) -> tuple[str, ...]:
    others = (name for name in kind.__struct_fields__ if name not in ("t", "lane", "merged"))
    return ("t", *others)


class Timeline:
    """`recording` is for the owner to keep up: events cannot tell a live run from a killed one.

    A timeline is one lane's. Lane 0's takes every event and keeps the others, in `lanes`.
    """

    def __init__(self, run: Run, lane: int = 0) -> None:
        # A finished session's head also holds what its events say, and they will say it again.
        machine = msgspec.structs.replace(run.machine, gpu=None)
        self._head = msgspec.structs.replace(run, machine=machine, slides=[], limits={})
        self._head = msgspec.structs.replace(
            self._head, slide_paths=[*run.slide_paths] if run.origin.plans_slides else []
        )
        self.lane = lane
        self.lanes = {lane: self}
        self._root = self
        self._recording, self._now, self._revision = False, 0, 0
        self._clear()

    def restart(self) -> None:
        """Forget every event, since the session has been written anew."""
        for lane in sorted(self.lanes.values(), key=lambda lane: lane is not self):
            lane._clear()
            self._adopt(lane)

    def _clear(self) -> None:
        self.phases: list[ev.Phase] = [ev.Phase(t=0, name="startup")]
        self.ready: ev.EngineReady | None = None
        self.ceiling: ev.Ceiling | None = None
        self.end: ev.End | None = None
        self.gpu: Gpu | None = None
        self.slides: dict[int, ev.SlideOpened] = {}
        self.limits: dict[str, str] = {}
        self.messages: list[ev.Event] = []
        self.overviews: list[ev.OverviewProgress] = []
        self.failed_tiles: dict[int, list[tuple[int, int]]] = {}
        self.detector = StallDetector()
        #: Kept for `alerts.explain`, as a viewer would otherwise judge every stall at every frame.
        self.stall_verdicts: dict[Stall, Any] = {}
        self.gpu_unused: ev.GpuUnused | None = None
        self.kernel_trace: ev.KernelTraced | None = None
        self.dumps: list[ev.StackDump] = []
        self.stack_samples: list[ev.StackSamples] = []
        self.gil = Series(("t", "wait_ns"))
        self.gil_holders: list[str | None] = []
        #: The longest span of a merged row, or 0 while there is none.
        self.bucket_ns = 0
        self.merged_stages: dict[str, Sketch] = {}
        #: When the stalls were noticed whose readings have been merged.
        self.blurred: set[int] = set()

        self._tables: dict[type[ev.Event], tuple[Series, attrgetter[Any]]] = {}
        self.batches = self._table(ev.Batch, _WAIT_CAUSES)
        self.jobs = self._table(ev.WorkerBatch)
        self.opens = self._table(ev.ReaderOpen)
        self.waits = self._table(ev.Waiting)
        self.loader_starts = self._table(ev.LoaderStarted)
        self.loader_ends = self._table(ev.LoaderEnded)
        self.named_stages: dict[str, Series] = defaultdict(lambda: Series(("t", "start")))
        self.tiles_read: dict[int, list[ev.TilesRead]] = defaultdict(list)
        self.loop_samples = self._table(ev.LoopSample)
        self.gpu_samples = self._table(ev.GpuSample)
        self.gpu_busy = self._table(ev.GpuBusy)
        self.gpu_processes = self._table(ev.GpuProcesses)
        pressures = [
            f"{scope}_{name}" for scope in SCOPES for name in ev.Pressure.__struct_fields__
        ]
        self.system = Series([*_SYSTEM_FIELDS, *pressures, "blocked_workers"])
        self.tallies = SlideTallies(self.batches, self.jobs)

    def _table(self, kind: type[ev.Event], derived: tuple[str, ...] = ()) -> Series:
        names = _numeric_fields(kind)
        self._tables[kind] = Series(names, derived), attrgetter(*names)
        return self._tables[kind][0]

    @property
    def tables(self) -> dict[str, Series]:
        """By the kind of event that fills each."""
        tables = {ev.kind_name(kind.__name__): table for kind, (table, _) in self._tables.items()}
        tables |= {NAMED_STAGE + name: timed for name, timed in self.named_stages.items()}
        return tables | {"gil_probe": self.gil, "system_sample": self.system}

    @property
    def recording(self) -> bool:
        return self._root._recording

    @recording.setter
    def recording(self, value: bool) -> None:
        self._root._recording = value

    @property
    def now(self) -> int:
        return self._root._now

    @property
    def revision(self) -> int:
        return self._root._revision

    def add(self, event: ev.Event) -> None:
        self._revision += 1
        if event.t > self._now:
            self._now = event.t
        if event.lane:
            (self.lanes.get(event.lane) or self._open_lane(event.lane))._add_own(event)
            return
        self._add_own(event)
        if len(self.lanes) > 1 and isinstance(event, ev.SystemSample | ev.End):
            for other in (lane for lane in self.lanes.values() if lane is not self):
                other.end = self.end
                other.detector.add(event)

    def _open_lane(self, number: int) -> "Timeline":
        lane = self.lanes[number] = Timeline(self._head, number)
        self._adopt(lane)
        return lane

    def _adopt(self, lane: "Timeline") -> None:
        lane._root, lane.lanes, lane._head = self, self.lanes, self._head
        lane.system, lane.limits, lane.messages = self.system, self.limits, self.messages

    def _add_own(self, event: ev.Event) -> None:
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
                self.system.append([*row, len(event.blocked_pids)])
            case ev.GilProbe():
                self.gil.append((event.t, event.wait_ns))
                self.gil_holders.append(event.holder)
            case ev.StackDump():
                if event.threads:
                    insort(self.dumps, event, key=_TIME)
            case ev.StackSamples():
                self.stack_samples.append(event)
            case ev.KernelTraced():
                self.kernel_trace = event
            case ev.StageTimed():
                fits = event.name in self.named_stages or len(self.named_stages) < _MAX_NAMED_STAGES
                self.named_stages[event.name if fits else _OTHER_STAGES].append(
                    (event.t, event.start)
                )
            case ev.TilesRead():
                self.tiles_read[event.slide].append(event)
            case ev.GpuUnused():
                self.gpu_unused = event
            case ev.Phase():
                self.phases.append(event)
            case ev.EngineReady():
                known = self.gpu and event.gpu and self.gpu.uuid == event.gpu.uuid
                self.ready, self.gpu = event, self.gpu if known else event.gpu
            case ev.GpuIdentified():
                self.gpu = event.gpu
            case ev.Ceiling():
                self.ceiling = event
            case ev.SlideOpened():
                self.slides[event.slide] = event
            case ev.SlideTaken():
                self._list_slide(event)
            case ev.OverviewProgress():
                self.overviews.append(event)
            case ev.TilesFailed():
                # A slide that is cut off fails batch after batch, and is told of once.
                if event.slide not in self.failed_tiles:
                    coords = self.failed_tiles[event.slide] = []
                    self.messages.append(msgspec.structs.replace(event, coords=coords))
                self.failed_tiles[event.slide] += event.coords
            case ev.Limit():
                self.limits[event.subject] = event.reason
            case ev.End():
                self.end = event
            case ev.PackedRows():
                name = event.table.removeprefix(NAMED_STAGE)
                table = self.tables.get(name) if name == event.table else self.named_stages[name]
                if table is not None:
                    table.load(unpack(event.rows, event.columns))
            case ev.Rollup():
                self._restore(event)
            case _:
                self.messages.append(event)

    def _list_slide(self, taken: ev.SlideTaken) -> None:
        """Lanes' events may cross, and a finished session's head has the slide already."""
        paths = self._head.slide_paths
        if len(paths) <= taken.slide <= len(paths) + _MAX_LANES:
            paths += [taken.path] * (taken.slide + 1 - len(paths))
        if 0 <= taken.slide < len(paths):
            paths[taken.slide] = taken.path
            self.messages.append(taken)

    def _restore(self, rollup: ev.Rollup) -> None:
        self.bucket_ns, self.merged_stages = rollup.bucket_ns, dict(rollup.stages)
        self.tallies = SlideTallies(self.batches, self.jobs, dict(rollup.slides))
        self.gil_holders = list(rollup.gil_holders)
        self.limits.pop(PACKED, None)
        names, stalls = [field.name for field in fields(Stall)], []
        for kept in rollup.stalls:
            stalls.append(stall := Stall(*(getattr(kept, name) for name in names)))
            if not kept.detailed:
                self.blurred.add(stall.noticed)
            if kept.verdict and (rollup.rules == RULES_VERSION or not kept.detailed):
                self.stall_verdicts[stall] = kept.verdict
        self.detector.restore(rollup.detector, stalls)

    @property
    def run(self) -> Run:
        """The run's description, with all that the events have added to it."""
        slides = [opened.facts for opened in self.all_slides]
        first = self if self.engine else self.running_lanes[0]
        libraries = (first.engine and first.engine.libraries) or self._head.machine.libraries
        return msgspec.structs.replace(
            self._head,
            machine=msgspec.structs.replace(self._head.machine, gpu=first.gpu, libraries=libraries),
            engine=first.engine,
            slide_paths=self._head.slide_paths or [slide.path for slide in slides],
            slides=slides,
            limits=dict(self.limits),
        )

    @property
    def all_slides(self) -> list[ev.SlideOpened]:
        """Every lane's, each once."""
        slides = {n: opened for lane in self.lanes.values() for n, opened in lane.slides.items()}
        return [slides[number] for number in sorted(slides)]

    @property
    def running_lanes(self) -> list["Timeline"]:
        """The lanes whose loop has begun, or else this one."""
        lanes = [self.lanes[number] for number in sorted(self.lanes)]
        return [lane for lane in lanes if lane.steady_start is not None] or [self]

    @property
    def shares_gpu(self) -> bool:
        uuids = [lane.gpu.uuid for lane in self.lanes.values() if lane.gpu]
        return self.gpu is not None and uuids.count(self.gpu.uuid) > 1

    @property
    def model_alone(self) -> float | None:
        """The ceiling's rate, unless another lane's model was on the GPU while it was timed."""
        return self.ceiling.tiles_per_second if self.ceiling and not self.shares_gpu else None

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
    def is_going(self) -> bool:
        """Whether this lane may yet run more batches."""
        return self.status == "running" and self.phases[-1].name not in ("trace", "finish")

    @property
    def batches_end(self) -> int:
        return int(self.batches["t"][-1]) if len(self.batches) else 0

    def is_merged(self, start: float, end: float) -> bool:
        """Whether some of the span is known only from merged rows."""
        if not self.bucket_ns:
            return False
        rows = self.batches.between(start, end)
        return bool((self.batches["merged"][rows.start : rows.stop + 1] > 1).any())

    def is_whole(self, start: int, end: int) -> bool:
        return start <= (self.steady_start or 0) and end >= self.batches_end

    @property
    def steady_start(self) -> int | None:
        return next((phase.t for phase in self.phases if phase.name == "steady"), None)

    def phase_at(self, time: int) -> ev.Phase:
        return self.phases[max(0, bisect_right(self.phases, time, key=_TIME) - 1)]

    def accounted_until(self, time: int) -> int:
        """The last moment up to `time` for which it is known what the loop was doing.

        A batch in progress is left out, as it would drag every rate down; a stall is not.
        """
        known = [int(series["t"][-1]) for series in (self.batches, self.waits) if len(series)]
        if self.detector.stalls:
            stall = self.detector.stalls[-1]
            known.append(self.now if stall.end is None else stall.end)
        ends = [time, max(known, default=0)]
        # What a watched script waits for after its loop is over is no part of the loop.
        if not self._head.origin.own_loop and self.phases[-1].name == "finish":
            ends.append(self.phases[-1].t)
        return min(ends)

    def overview_at(self, time: int) -> ev.OverviewProgress | None:
        """How far the overview had got that was then being built, if that was slow."""
        position = bisect_right(self.overviews, time, key=_TIME)
        latest = self.overviews[position - 1] if position else None
        opened = latest and self.slides.get(latest.slide)
        is_over = latest is None or (opened and opened.t <= time) or time - latest.t > _LULL_NS
        return None if is_over else latest

    def dumps_between(self, start: int, end: int) -> list[ev.StackDump]:
        return self.dumps[
            bisect_left(self.dumps, start, key=_TIME) : bisect_right(self.dumps, end, key=_TIME)
        ]

    def slide_at(self, time: int) -> ev.SlideOpened | None:
        """The slide that was being encoded, or else the first that had been opened."""
        if self.is_merged(time - 1, time - 1):
            for number, tally in self.tallies.by_slide.items():
                if tally.since < time <= tally.end:
                    return self.slides.get(number)
        if done := self.batches.count_until(time):
            return self.slides.get(int(self.batches["slide"][done - 1]))
        opened = [slide for slide in self.slides.values() if slide.t <= time]
        with_tiles = (slide for slide in opened if slide.facts.tiles != 0)
        return next(with_tiles, opened[0] if opened else None)
