"""All that the rules may look at: one span of one run, reduced to shares of time."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.blame import Blame, Part, Surroundings, apportion
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.metrics.storage import Shortage, storage_shortage
from wsiprof.analysis.metrics.waits import Wait, explain_wait, slide_changes
from wsiprof.analysis.metrics.window import Window
from wsiprof.analysis.metrics.workers import TimeSplit
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, Series, known, ratio, total
from wsiprof.events import StackDump
from wsiprof.events.facts import Engine, Machine, Slide
from wsiprof.events.origins import Origin
from wsiprof.events.saved_settings import SavedSettings
from wsiprof.units import SECOND, percent

_HOST_STAGES = ("preprocess", "gpu_decode", "forward", "write", "other")
_READING = ("loader_wait", "gpu_decode")
_EVEN_SAMPLES = 2000
# Where no tile is counted, costs are worked out for this rate, and only ratios are shown.
_ASSUMED_RATE = 100


@dataclass(frozen=True)
class Finding:
    """`cost` is the share of the loop's wall time that is put down to the cause.

    `part` is the share of the threads' time that would go with it, where it has one to itself.
    """

    cost: float
    evidence: list[str]
    part: Part | None = None


@dataclass(frozen=True)
class GilUse:
    """`held` is the share of probes that found the GIL taken, and `wait_ns` their median wait."""

    held: float
    wait_ns: float | None
    holder: str | None


@dataclass(frozen=True)
class Case:
    """Each figure is worked out when first asked for, so a healthy run costs little to judge."""

    lane: Lane
    window: Window
    engine: Engine
    slide: Slide | None

    @property
    def machine(self) -> Machine:
        return self.lane.head.machine

    @property
    def cores(self) -> int:
        """This loop's share of them."""
        ranks = max(1, share.sharing) if (share := self.lane.head.share) else 1
        return max(1, self.machine.usable_cores // len(self.lane.timeline.running_lanes) // ranks)

    @cached_property
    def free_cores(self) -> int:
        """Its share of those that other processes and the hypervisor leave."""
        around = self.surroundings
        # Under a quota, others may run on the host's further cores and take none of ours.
        allowed = (self.machine.cpu_quota and self.machine.host_cores) or self.machine.usable_cores
        free = allowed - (around.other_cores or 0) - (around.stolen_cores or 0)
        return max(1, min(self.cores, round(free / len(self.lane.timeline.running_lanes))))

    @property
    def origin(self) -> Origin:
        return self.lane.head.origin

    @property
    def settings(self) -> SavedSettings:
        return self.lane.head.typed_settings

    @property
    def ceiling(self) -> float | None:
        return self.lane.ceiling.tiles_per_second if self.lane.ceiling else None

    @property
    def rate(self) -> float:
        return _ASSUMED_RATE if self.origin.sampled else self.window.tiles_per_second or 0

    def foretell(self, rate: float | None) -> tuple[float | None, float | None]:
        """A predicted rate as it may be shown: in tiles a second, or else as a speed-up."""
        return (None, ratio(rate, self.rate)) if self.origin.sampled else (rate, None)

    @cached_property
    def is_blind(self) -> bool:
        """Whether the job is attached to, and its stacks cannot be read."""
        return self.origin.sampled and self.window.shares["write"] is None

    @property
    def on_gpu(self) -> bool:
        return self.engine.device != "cpu"

    @property
    def wait(self) -> float:
        return self.share("loader_wait")

    @property
    def starved(self) -> bool:
        return self.wait >= limit.STARVED_WAIT

    @property
    def waiting(self) -> str:
        who = "GPU" if self.on_gpu else "model" if self.engine.has_model else "loop"
        return f"The {who} waits for tiles {percent(self.wait)} of the time."

    @cached_property
    def awaited_slide(self) -> Slide | None:
        """The slide that lost the loop the most time to reading. A cohort may mix codecs."""
        batches = self.lane.batches
        lost = sum(np.nan_to_num(self.readings(batches, f"{stage}_ns")) for stage in _READING)
        by_slide = np.bincount(np.maximum(0, self.readings(batches, "slide")).astype(int), lost)
        opened = self.lane.slides.get(int(by_slide.argmax())) if len(by_slide) else None
        return opened.facts if opened else self.slide

    @property
    def launch_gap(self) -> float | None:
        """The share of time in which the model held the GPU and ran no kernel."""
        if (busy := self.window.gpu_busy) is None:
            return None
        return max(0.0, self.on_device - self.first_pass - busy - (self.others_busy or 0))

    @property
    def on_device(self) -> float:
        """The share of time in which work was queued on the model's device."""
        return self.share(*self.origin.device_stages)

    @cached_property
    def first_pass(self) -> float:
        """The share of time by which a watched model's first pass, with no warm-up, was slow."""
        batches = self.lane.batches
        passes, tiles = (batches[name][: limit.STALL_HISTORY] for name in ("forward_ns", "tiles"))
        if self.origin.warms_up or self.origin.sampled or len(passes) < 2 or np.isnan(passes).any():
            return 0
        usual = np.median(passes[1:] * np.maximum(1, tiles[0] / np.maximum(1, tiles[1:])))
        if passes[0] < limit.SLOW_FIRST_PASS * usual:
            return 0
        start = batches["compute_start"][0]
        slow = np.clip([start, start + passes[0] - usual], *self._edges)
        return float(slow[1] - slow[0]) / (self.window.end - self.window.start)

    @cached_property
    def between_loaders(self) -> float:
        """The share of time in which a watched script did other things between its loaders."""
        if self.origin.sampled:
            return 0 if self.is_blind else self.share("other")
        if not (self.origin.times_loaders and self.engine.has_model):
            return 0
        turns = slide_changes(self.lane, self.window.start, self.window.end)
        edges = np.maximum.accumulate(np.clip(turns.T.ravel(), *self._edges))
        spent = spans.merged_ns(self.lane, "between_ns", self._edges)[0]
        if len(edges):
            staged = np.nansum(list(spans.stage_ns(self.lane, edges).values()), axis=0)
            spent += (np.diff(edges) - staged)[::2].sum()
        return float(spent) / (self.window.end - self.window.start)

    @cached_property
    def loop_gc(self) -> float:
        """The share of time in the garbage collector, in the loop's process."""
        batches = self.lane.batches
        rows = batches.around(self.window.start, self.window.end)
        spent = np.nan_to_num(batches["gc_ns"][rows])
        inside = spans.spread(batches["start"][rows], batches["t"][rows], spent, self._edges)
        return float(inside[0]) / (self.window.end - self.window.start)

    @cached_property
    def loop_work(self) -> tuple[float, float]:
        """The shares of time before the model and after it, less the garbage collector's."""
        before, after = self.share("preprocess"), self.share("write")
        return max(0, before - max(0, self.loop_gc - after)), max(0, after - self.loop_gc)

    @cached_property
    def sees_reads(self) -> bool:
        return bool(self.slide or self.lane.file_reads) and not self.is_blind

    @cached_property
    def shortage(self) -> Shortage | None:
        """What the storage is short of, if the workers wait for it and the run can tell."""
        if min(self.in_workers.blocked, self.waited.in_storage) < limit.WORKER_SHARE:
            return None
        return storage_shortage(self.lane, self.window.start, self.window.end)

    @property
    def blocked_elsewhere(self) -> float:
        """The share of the workers' time in which they were blocked outside their reads."""
        return max(0.0, self.in_workers.blocked - self.waited.in_storage)

    @cached_property
    def others_busy(self) -> float | None:
        return known(spans.others_busy(self.lane, self._edges)[0])

    @property
    def _edges(self) -> Floats:
        return np.array([self.window.start, self.window.end], np.float64)

    def share(self, *stages: str) -> float:
        return sum(self.window.shares[stage] or 0 for stage in stages)

    def readings(self, series: Series, name: str) -> Floats:
        return series[name][series.between(self.window.start, self.window.end)]

    def sample_rows(self, series: Series) -> NDArray[np.intp]:
        """Evenly spread over time, since a roll-up leaves fewer samples than there were."""
        rows = series.between(self.window.start, self.window.end)
        numbers = np.arange(rows.start, rows.stop)
        if not (series["merged"][rows] > 1).any():
            return numbers
        reached = np.nan_to_num(series["merged"][rows], nan=1).cumsum()
        return numbers[reached.searchsorted(np.linspace(1, reached[-1], _EVEN_SAMPLES))]

    def samples(self, series: Series, name: str) -> Floats:
        return series[name][self.sample_rows(series)]

    def growth(self, series: Series, name: str) -> float | None:
        """How fast a running total grew, per nanosecond."""
        return known(spans.counter_rate(series, name, self._edges)[0])

    @cached_property
    def waited(self) -> Wait:
        if not self.starved:
            return Wait(0, 0, 0, 0, self.wait)
        return explain_wait(self.lane, self.window.start, self.window.end)

    @cached_property
    def dumps(self) -> list[StackDump]:
        return self.lane.dumps_between(self.window.start, self.window.end)

    @cached_property
    def gil(self) -> GilUse:
        waits = self.samples(self.lane.gil, "wait_ns")
        if len(slow := waits[waits >= limit.GIL_WAIT_NS]):
            holders, rows = self.lane.gil_holders, self.sample_rows(self.lane.gil)
            named = Counter(holders[row] for row in rows.tolist() if row < len(holders))
            holder = max(filter(None, named), key=named.__getitem__, default=None)
            return GilUse(len(slow) / len(waits), float(np.median(slow)), holder)
        if len(waits) <= 2:  # A loop that is held up cannot probe, but a dump shows the holder.
            for dump in (dump for dump in self.dumps if dump.worker is None):
                loop, *others = dump.threads
                for thread in others:
                    if thread.owns_gil and thread.running and not loop.running:
                        return GilUse(1, None, thread.name)
        return GilUse(0, None, None)

    @cached_property
    def surroundings(self) -> Surroundings:
        system = self.lane.timeline.system
        others = self.growth(system, "others_cpu_ns")
        periods = self.machine.cpu_quota and self.growth(system, "quota_periods")
        scope, stalled = self._memory_pressure()
        return Surroundings(
            our_cores=self.window.cores_used,
            other_cores=others,
            other_kernel_cores=others and self.growth(system, "others_kernel_ns"),
            stolen_cores=self.growth(system, "steal_ns"),
            oversubscribed=self.engine.workers + (self.engine.torch_threads or 0) > self.cores,
            throttled=ratio(self.growth(system, "throttled_periods"), periods) if periods else None,
            memory_scope=scope,
            memory_psi=stalled,
        )

    @cached_property
    def from_disk(self) -> float | None:
        """The share of the workers' bytes that missed the page cache."""
        jobs = self.lane.jobs
        missed, read = (total(self.readings(jobs, name)) for name in ("disk_bytes", "bytes_read"))
        share = ratio(missed, read)
        return share and min(1.0, share)

    @cached_property
    def major_faults_per_second(self) -> float | None:
        rate = self.growth(self.lane.timeline.system, "major_faults")
        return rate and rate * SECOND

    def _memory_pressure(self) -> tuple[str, float]:
        """The share of time under memory pressure, or 0 unless it is this run's."""
        scope, stalled = "cgroup", self.growth(self.lane.timeline.system, "cgroup_memory_some")
        if stalled is None or self.machine.own_cgroup is False:
            scope, stalled = "host", self.growth(self.lane.timeline.system, "host_memory_some")
        share = min(1.0, (stalled or 0) * 1000)
        if share < limit.MEMORY_PSI:
            return scope, 0
        # The host's pressure counts strangers, so it needs a sign from the run's own processes.
        refetching = (self.from_disk or 0) >= limit.MEMORY_FROM_DISK
        paging = (self.major_faults_per_second or 0) >= limit.MAJOR_FAULTS_PER_SECOND
        return scope, share if scope == "cgroup" or refetching or paging else 0

    @cached_property
    def loop_split(self) -> TimeSplit | None:
        """The loop thread's time while it was not waiting for tiles."""
        samples = self.lane.loop_samples
        cpu, queue = self.growth(samples, "cpu_ns"), self.growth(samples, "run_queue_ns")
        if cpu is None or queue is None:
            return None
        asleep = self.wait if self.engine.workers else 0
        awake = max(cpu + queue, 1 - asleep, 1e-9)
        blocked = 1 - (cpu + queue) / awake
        if not self.on_gpu:
            # The model's threads wait for the slowest of them, so all their delays count.
            cpu = self.growth(samples, "threads_cpu_ns") or 0
            queue = self.growth(samples, "threads_run_queue_ns") or 0
        queued = (1 - blocked) * (ratio(queue, cpu + queue) or 0)
        return TimeSplit(1 - blocked - queued, queued, blocked)

    @cached_property
    def host_share(self) -> float:
        """The share of time that hangs on the loop's own thread: on a GPU, when no kernel runs."""
        if self.on_gpu and self.launch_gap is not None:
            return self.launch_gap + self.share(*_HOST_STAGES) - self.on_device
        return self.share(*_HOST_STAGES)

    @cached_property
    def in_workers(self) -> Blame:
        """Shares of the workers' time while the loop waited for them."""
        gil = self.gil.held if not self.engine.workers else 0
        return apportion(self.waited.split, self.surroundings, gil)

    @cached_property
    def in_loop(self) -> Blame:
        """Shares of `host_share`."""
        if self.host_share < limit.LOOP_COST:
            return Blame()
        # A loop that is ahead of its GPU sleeps by choice, which only paging or the GIL disproves.
        pages = (self.major_faults_per_second or 0) >= limit.MAJOR_FAULTS_PER_SECOND
        return apportion(self.loop_split, self.surroundings, self.gil.held, may_page=pages)
