"""A watched loop as a few costs, so that a change to one of them gives a new rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.case import Case
from wsiprof.analysis.timeline.series import total
from wsiprof.units import SECOND

_ROUNDS = 12


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Costs are in nanoseconds a tile, on a core that has nothing else to do."""

    workers: int = 0
    #: In the workers. `blocked` and `stored` need no core, and the second is for storage.
    opening: float = 0
    read: float = 0
    transform: float = 0
    collate: float = 0
    workers_gc: float = 0
    blocked: float = 0
    stored: float = 0
    #: In the loop.
    before: float = 0
    model: float = 0
    after: float = 0
    loop_gc: float = 0
    #: Moved out of the loop: into one thread, and into a pool of processes.
    beside: float = 0
    pooled: float = 0
    #: The time between loaders and the like, which no setting changes.
    fixed: float = 0
    #: What storage that is short of bandwidth allows.
    least: float = 0
    #: The tiles of a worker's job, and those of one loader.
    batch: float = 1
    tiles: float = math.inf
    #: The cores that the model takes while it runs. A loop that waits for its GPU spins on one.
    model_cores: float = 1
    on_gpu: bool = False
    #: What this many busy threads get done, in lone cores.
    speeds: Callable[[float], float]
    #: The measured rate over the one that these costs gave.
    scale: float = 1
    #: The changes that have been made.
    changes: frozenset[str] = frozenset()

    @property
    def work(self) -> float:
        return self.opening + self.read + self.transform + self.collate + self.workers_gc

    @property
    def _host(self) -> float:
        return self.before + self.after + self.loop_gc

    def _times(self, slowdown: float) -> tuple[float, float]:
        """A tile's time in a worker, and in the loop."""
        model = self.model if self.on_gpu else self.model * slowdown
        return self.work * slowdown + self.blocked + self.stored, self._host * slowdown + model

    def _steady(self, slowdown: float) -> float:
        job, loop = self._times(slowdown)
        pace = max(job / self.workers, loop) if self.workers else job + loop
        return max(pace, self.beside * slowdown, self.least, 1)

    def slowdown_at(self, slowdown: float) -> float:
        """How much the threads slow each other, were they running this much slower."""
        model = self.model_cores * self.model * (1 if self.on_gpu else slowdown)
        on_cores = (self.work + self._host + self.beside + self.pooled) * slowdown + model
        busy = on_cores / self._steady(slowdown)
        return max(1, busy / self.speeds(busy)) if busy else 1

    @cached_property
    def _slowdown(self) -> float:
        slowdown = 1.0
        for _ in range(_ROUNDS):
            slowdown = self.slowdown_at(slowdown)
        return slowdown

    @cached_property
    def rate(self) -> float:
        """A loader's model starts after the first job, and its last jobs may leave workers idle."""
        job, loop = self._times(self._slowdown)
        tile = self._steady(self._slowdown)
        if self.workers and math.isfinite(self.tiles):
            jobs = max(1, round(self.tiles / self.batch))
            rounds = math.ceil(jobs / self.workers)
            last = jobs - (rounds - 1) * self.workers
            # With fewer jobs in the last round, each has more of the cores to itself.
            hurried = max(self._times(1)[0], job * last / min(jobs, self.workers))
            reading = (rounds - 1) * job + hurried + last * loop
            tile = max(tile, job / jobs + loop, reading / jobs)
        return self.scale * SECOND / (tile + self.fixed)

    @property
    def workers_share(self) -> float:
        """The workers' time for a tile, as a share of theirs and the loop's together."""
        job, loop = self._times(self._slowdown)
        job, loop = job / max(1, self.workers), max(loop, self.beside * self._slowdown)
        return job / (job + loop) if job else 0

    def change(self, name: str, **costs: float) -> "Pipeline":
        return replace(self, changes=self.changes | {name}, **costs)  # type: ignore[arg-type]


#: For advice that must be given though its gain is not known.
UNMEASURED = Pipeline(speeds=float)


def measure_pipeline(case: Case) -> Pipeline | None:
    """None where the costs that were measured do not explain the rate."""
    lane, window, engine = case.lane, case.window, case.engine
    if not case.rate:
        return None
    tile_ns = SECOND / case.rate
    tiles = (window.end - window.start) / tile_ns

    def summed(name: str) -> float:
        return total(case.readings(lane.jobs, name)) or 0

    # With no loader, a job's reads may each feed many tiles, so the loop's count is used.
    has_loader = engine.pin_memory is not None
    made = (summed("tiles") if has_loader else 0) or tiles
    wall, cpu = (summed("t") - summed("start")) / made, summed("cpu_ns") / made
    blocked = max(0, wall - cpu - summed("run_queue_ns") / made)
    on_core = (wall - blocked) / summed("cpu_ns") if cpu else 0
    reading, collate, gc = (summed(n) * on_core for n in ("read_cpu_ns", "collate_cpu_ns", "gc_ns"))
    opened = sum(
        s * (total(case.readings(lane.opens, n)) or 0) for n, s in (("t", 1), ("start", -1))
    )
    opening = min(reading, opened / made)
    stored = min(blocked, max(0, summed("read_ns") + opened - summed("read_cpu_ns")) / made)
    loaders = len(case.readings(lane.loader_starts, "t"))
    before, after = case.loop_work
    measured = Pipeline(
        workers=engine.workers,
        opening=opening,
        read=reading - opening,
        transform=max(0, wall - blocked - reading - collate - gc),
        collate=collate,
        workers_gc=gc,
        blocked=blocked - stored,
        stored=stored,
        before=before * tile_ns,
        model=(case.share("forward") - case.first_pass) * tile_ns,
        after=after * tile_ns,
        loop_gc=(case.share("preprocess", "write") - before - after) * tile_ns,
        fixed=(case.share("other") + case.first_pass + case.waited.on_startup) * tile_ns,
        least=tile_ns * (1 - case.share("other")) if case.shortage == "bandwidth" else 0,
        batch=engine.batch_size or 1,
        tiles=tiles / loaders if loaders and has_loader else math.inf,
        model_cores=1 if case.on_gpu else min(engine.torch_threads or case.cores, case.cores),
        on_gpu=case.on_gpu,
        speeds=partial(forecast.core_speeds, case),
    )
    # The costs were measured on crowded cores.
    slowdown = measured.slowdown_at(1)
    names = ["opening", "read", "transform", "collate", "workers_gc", "before", "after", "loop_gc"]
    names += [] if case.on_gpu else ["model"]
    alone = replace(measured, **{name: getattr(measured, name) / slowdown for name in names})
    low, high = limit.PIPELINE_FIT
    scale = case.rate / alone.rate
    return replace(alone, scale=scale) if low <= scale <= high else None
