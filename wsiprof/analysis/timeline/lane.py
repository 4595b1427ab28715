"""One loop of a run: its batches, its workers' jobs, its slides, its GPU and its stalls."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis.thresholds import RULES_VERSION
from wsiprof.analysis.timeline.readings import Readings
from wsiprof.analysis.timeline.stalls import Stall, StallDetector
from wsiprof.events.facts import Engine, Gpu, Run
from wsiprof.units import SECOND

if TYPE_CHECKING:
    from wsiprof.analysis.timeline.timeline import Timeline

_LULL_NS = 30 * SECOND
_TIME = attrgetter("t")
# Of the readings, the detector needs only these.
_SHOW_STALLS = frozenset({ev.Batch, ev.Waiting})


class Lane(Readings):
    """Its `timeline` gives it its events. Only its own methods change it."""

    def __init__(self, timeline: "Timeline", number: int) -> None:
        self.timeline = timeline
        self.number = number
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self.phases: list[ev.Phase] = [ev.Phase(t=0, name="startup")]
        self.ready: ev.EngineReady | None = None
        self.ceiling: ev.Ceiling | None = None
        self.gpu: Gpu | None = None
        self.gpu_unused: ev.GpuUnused | None = None
        self.slides: dict[int, ev.SlideOpened] = {}
        self.overviews: list[ev.OverviewProgress] = []
        self.tiles_read: dict[int, list[ev.TilesRead]] = defaultdict(list)
        self.kernel_trace: ev.KernelTraced | None = None
        self.dumps: list[ev.StackDump] = []
        self.stack_samples: list[ev.StackSamples] = []
        self.detector = StallDetector()
        #: The verdicts that a roll-up saved with its stalls, as they are in the session.
        self.saved_verdicts: dict[Stall, dict[str, Any]] = {}
        #: When the stalls were noticed whose readings have been merged.
        self.blurred: set[int] = set()

    def add(self, event: ev.Event) -> bool:
        """Returns False for an event that is the run's to keep, and not a lane's."""
        if self._add_reading(event):
            if type(event) in _SHOW_STALLS:
                self.detector.add(event)
            return True
        self.detector.add(event)
        return self._add_fact(event)

    def _add_fact(self, event: ev.Event) -> bool:
        match event:
            case ev.StackDump():
                if event.threads:
                    insort(self.dumps, event, key=_TIME)
            case ev.StackSamples():
                self.stack_samples.append(event)
            case ev.KernelTraced():
                self.kernel_trace = event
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
            case ev.OverviewProgress():
                self.overviews.append(event)
            case ev.Rollup():
                self._restore_readings(event)
                self._restore_stalls(event)
            case _:
                return False
        return True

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

    @property
    def shares_gpu(self) -> bool:
        uuids = [lane.gpu.uuid for lane in self.timeline.lanes.values() if lane.gpu]
        return self.gpu is not None and uuids.count(self.gpu.uuid) > 1

    @property
    def model_alone(self) -> float | None:
        """The ceiling's rate, unless another lane's model was on the GPU while it was timed."""
        return self.ceiling.tiles_per_second if self.ceiling and not self.shares_gpu else None

    @property
    def is_going(self) -> bool:
        """Whether it may yet run more batches."""
        is_over = self.phases[-1].name in ("trace", "finish")
        return self.timeline.status == "running" and not is_over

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
            return self.slides.get(int(self.batches["slide"][done - 1]))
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
                self.tiles_read[number] = [replace(reads[-1], cells=cells)]

    def keep_dumps(self, count: int) -> None:
        """Only the first and the latest."""
        if len(self.dumps) > count:
            self.dumps = self.dumps[: count // 2] + self.dumps[-count // 2 :]
