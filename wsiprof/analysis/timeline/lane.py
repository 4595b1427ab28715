"""One loop of a run: its batches, its workers' jobs, its slides, its GPU and its stalls."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis.thresholds import CONTENTION_COST, RULES_VERSION
from wsiprof.analysis.timeline.readings import Readings
from wsiprof.analysis.timeline.series import ratio
from wsiprof.analysis.timeline.stalls import Stall, StallDetector, StandstillDetector
from wsiprof.events.facts import Engine, Gpu, Run
from wsiprof.units import SECOND

if TYPE_CHECKING:
    from wsiprof.analysis.timeline.timeline import Timeline

MAIN_THREAD = "MainThread"
_LULL_NS = 30 * SECOND
_TIME = attrgetter("t")
# Of the readings, the detector needs only these.
_SHOW_STALLS: frozenset[type[ev.Event]] = frozenset({ev.Batch, ev.Waiting})


class Lane(Readings):
    """Its `timeline` gives it its events. Only its own methods change it."""

    def __init__(self, timeline: "Timeline", number: int, loop: int = 0) -> None:
        self.timeline = timeline
        self.number, self.loop = number, loop
        self._show_stalls = _SHOW_STALLS
        if timeline.head.origin.times_dataset:
            self._show_stalls |= {ev.WorkerBatch}
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self.phases: list[ev.Phase] = [ev.Phase(t=0, name="startup")]
        self.ready: ev.EngineReady | None = None
        self.ceiling: ev.Ceiling | None = None
        self.gpu: Gpu | None = None
        self.gpu_unused: ev.GpuUnused | None = None
        self.thread: ev.LoopThread | None = None
        self.file_system: ev.FileSystem | None = None
        self.file_reads: list[ev.FileRead] = []
        self._own_pace: tuple[int, float | None] = 0, None
        self.slides: dict[int, ev.SlideOpened] = {}
        #: The slides, by where they were decoded and by how many workers.
        self._ways: dict[tuple[str, int], list[int]] = defaultdict(list)
        self.overviews: list[ev.OverviewProgress] = []
        self.tiles_read: dict[int, list[ev.TilesRead]] = defaultdict(list)
        self.kernel_trace: ev.KernelTraced | None = None
        self.dumps: list[ev.StackDump] = []
        self.stack_samples: list[ev.StackSamples] = []
        self.detector = StandstillDetector() if self.head.origin.sampled else StallDetector()
        #: The verdicts that a roll-up saved with its stalls, as they are in the session.
        self.saved_verdicts: dict[Stall, dict[str, Any]] = {}
        #: When the stalls were noticed whose readings have been merged.
        self.blurred: set[int] = set()

    def add(self, event: ev.Event) -> bool:
        """Returns False for an event that is the run's to keep, and not a lane's."""
        if self._add_reading(event):
            if type(event) in self._show_stalls:
                self.detector.add(event)
            return True
        self.detector.add(event)
        return self._add_fact(event)

    def _add_fact(self, event: ev.Event) -> bool:
        match event:
            case ev.StackDump():
                if event.threads:
                    insort(self.dumps, self._loop_first(event), key=_TIME)
            case ev.StackSamples():
                self.stack_samples.append(event)
            case ev.KernelTraced():
                self.kernel_trace = event
            case ev.TilesRead():
                self.tiles_read[event.slide].append(event)
            case ev.GpuUnused():
                self.gpu_unused = event
            case ev.LoopThread():
                self.thread = event
            case ev.FileSystem():
                self.file_system = event
            case ev.FileRead():
                self.file_reads.append(event)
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
                if event.facts.decode and event.facts.workers is not None:
                    self._ways[event.facts.decode, event.facts.workers].append(event.slide)
            case ev.OverviewProgress():
                self.overviews.append(event)
            case ev.Standstill():  # The detector has it.
                pass
            case ev.Rollup():
                self._restore_readings(event)
                self._restore_stalls(event)
            case _:
                return False
        return True

    def _loop_first(self, dump: ev.StackDump) -> ev.StackDump:
        """Whatever reads a dump takes its first thread for the one that does the work."""
        threads = sorted(dump.threads, key=lambda thread: self.thread_order(thread.name)[:2])
        return replace(dump, threads=threads)

    def thread_order(self, name: str) -> tuple[bool, bool, str]:
        """A sort key that puts the loop's thread first. A forked worker's has the same name."""
        return self.thread is None or name != self.thread.name, name != MAIN_THREAD, name

    def _restore_stalls(self, rollup: ev.Rollup) -> None:
        names, stalls = [field.name for field in fields(Stall)], []
        for kept in rollup.stalls:
            stalls.append(stall := Stall(*(getattr(kept, name) for name in names)))
            if not kept.detailed:
                self.blurred.add(stall.noticed)
            if kept.verdict and (rollup.rules == RULES_VERSION or not kept.detailed):
                self.saved_verdicts[stall] = kept.verdict
        self.detector.restore(rollup.detector, stalls)

    @property
    def head(self) -> Run:
        return self.timeline.head

    @property
    def now(self) -> int:
        return self.timeline.now

    @property
    def engine(self) -> Engine | None:
        return self.ready.engine if self.ready else None

    def engine_during(self, start: int, end: int) -> Engine | None:
        """In a cohort that is decoded in both ways, with the way for which the loop waited more."""
        engine, batches = self.engine, self.batches
        if engine is None or len(self._ways) < 2:
            return engine
        rows = batches.around(start, end)
        waits, slides = np.nan_to_num(batches["loader_wait_ns"][rows]) + 1, batches["slide"][rows]
        way = max(self._ways, key=lambda each: waits[np.isin(slides, self._ways[each])].sum())
        return replace(engine, decode=way[0], workers=way[1])

    @property
    def shares_gpu(self) -> bool:
        uuids = [lane.gpu.uuid for lane in self.timeline.loops[self.loop].values() if lane.gpu]
        return self.gpu is not None and uuids.count(self.gpu.uuid) > 1

    @property
    def model_alone(self) -> float | None:
        """The ceiling's rate, unless another lane's model was on the GPU while it was timed."""
        if self.shares_gpu or self.head.origin.sampled:
            return None
        if self.head.origin.warms_up:
            return self.ceiling.tiles_per_second if self.ceiling else None
        if self._own_pace[0] != len(self.batches):
            self._own_pace = len(self.batches), self._pace_of_passes()
        return self._own_pace[1]

    @property
    def model_is_crowded(self) -> bool:
        """Whether a model on the CPU queued for its cores, which can slow it many times over."""
        names = "threads_cpu_ns", "threads_run_queue_ns"
        cpu, queue = (self.loop_samples.increase(name) or 0 for name in names)
        on_cpu = self.engine is not None and self.engine.device == "cpu"
        return on_cpu and queue > CONTENTION_COST * (cpu + queue)

    def _pace_of_passes(self) -> float | None:
        """A watched model's rate while it runs. Its first pass is left out if that was slower."""
        if self.model_is_crowded:
            return None
        tiles, spent = self.batches["tiles"], self.batches["forward_ns"]
        tiles, spent = tiles[spent > 0], spent[spent > 0]
        rates = (ratio(tiles[n:].sum() * SECOND, spent[n:].sum()) for n in (0, 1))
        return max(map(float, filter(None, rates)), default=None)

    @property
    def is_going(self) -> bool:
        """Whether it may yet run more batches."""
        is_over = self.phases[-1].name in ("trace", "finish")
        return self.timeline.status == "running" and not is_over

    def tiles_until(self, time: int) -> int | None:
        if self.head.origin.sampled:
            return None
        return int(self.batches["tiles"][: self.batches.count_until(time)].sum())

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
        if not self.head.origin.own_loop and self.phases[-1].name == "finish":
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
            latest = self.slides.get(int(self.batches["slide"][done - 1]))
            if self.head.origin.plans_slides:
                return latest
            # A watched loop is on its next slide once that is read, long before a batch may end.
            since = self.batches["t"][done - 1]
            return next((each for each in self.slides.values() if since <= each.t <= time), latest)
        opened = [slide for slide in self.slides.values() if slide.t <= time]
        with_tiles = (slide for slide in opened if slide.facts.tiles != 0)
        return next(with_tiles, opened[0] if opened else None)

    def blur(self, noticed: Iterable[int]) -> None:
        """The readings of the stalls that were noticed at these times have been merged."""
        self.blurred.update(noticed)

    def merge_stack_samples(self, until: float, merged: list[ev.StackSamples]) -> None:
        """`merged` takes the place of the samples from before `until`."""
        self.stack_samples = merged + [each for each in self.stack_samples if each.t >= until]

    def keep_maps(self, wanted: Collection[int]) -> None:
        """Forget the pictures of all other slides, and when each part of these was read."""
        for number, opened in self.slides.items():
            if opened.map and number not in wanted:
                self.slides[number] = replace(opened, map=None)
        for number, reads in list(self.tiles_read.items()):
            if number not in wanted:
                del self.tiles_read[number]
            elif len(reads) > 1:
                cells = [cell for read in reads for cell in read.cells]
                costs = [cost for read in reads for cost in read.costs_us or ()] or None
                self.tiles_read[number] = [replace(reads[-1], cells=cells, costs_us=costs)]

    def keep_dumps(self, count: int) -> None:
        """Only the first and the latest."""
        if len(self.dumps) > count:
            self.dumps = self.dumps[: count // 2] + self.dumps[-count // 2 :]
