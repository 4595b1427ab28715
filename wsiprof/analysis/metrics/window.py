"""What the loop, the workers and the machine did over one span of the steady phase."""

from dataclasses import dataclass

import numpy as np

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import known, ratio, total
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import RESOURCES
from wsiprof.units import SECOND


@dataclass(frozen=True)
class WorkerLoad:
    """`busy` is the workers' share of time in jobs, and `on_cpu` the share of that on a core."""

    busy: float | None
    on_cpu: float | None
    cpu_ns_per_tile: float | None
    read_amplification: float | None


@dataclass(frozen=True)
class Window:
    """`shares` has each loop stage's share of the wall time, and the rest as "other"."""

    start: int
    end: int
    tiles_per_second: float | None
    shares: dict[str, float | None]
    gpu_busy: float | None
    cores_used: float | None
    workers: WorkerLoad


def measure(lane: Lane, start: int, end: int) -> Window | None:
    """The part of `start` to `end` that lies in the steady phase, or None if none does."""
    if lane.steady_start is None:
        return None
    start, end = max(start, lane.steady_start), lane.accounted_until(end)
    if end <= start:
        return None
    edges = np.array([start, end], np.float64)
    shares = {
        stage: known(spent[0] / (end - start))
        for stage, spent in spans.stage_ns(lane, edges).items()
    }
    shares["other"] = max(0.0, 1 - sum(share or 0 for share in shares.values()))
    return Window(
        start=start,
        end=end,
        tiles_per_second=known(float(spans.tiles(lane, edges)[0]) * SECOND / (end - start)),
        shares=shares,
        gpu_busy=known(spans.gpu_busy(lane, edges)[0]),
        cores_used=known(spans.counter_rate(lane.timeline.system, "cpu_ns", edges)[0]),
        workers=_worker_load(lane, start, end),
    )


def rate_before(lane: Lane, moment: int) -> float | None:
    earlier = measure(lane, moment - RECENT_NS, moment)
    return (earlier.tiles_per_second or None) if earlier else None


def pressure_some(timeline: Timeline, window: Window, scope: str) -> dict[str, float | None]:
    """The share of the window in which some task waited, for each resource."""
    edges = np.array([window.start, window.end], np.float64)
    return {
        resource: known(spans.pressure_share(timeline, f"{scope}_{resource}_some", edges)[0])
        for resource in RESOURCES
    }


def _worker_load(lane: Lane, start: int, end: int) -> WorkerLoad:
    jobs = lane.jobs
    rows = jobs.between(start, end)
    began, ended, cpu = jobs["start"][rows], jobs["t"][rows], total(jobs["cpu_ns"][rows])
    if not len(ended) or (engine := lane.engine_during(start, end)) is None:
        return WorkerLoad(None, None, None, None)
    # Jobs still running are unknown, so time after the last one to end counts only up to a point.
    horizon = max(float(ended.max()), end - float((ended - began).max()))
    capacity = max(1, engine.workers) * (horizon - start)
    decoded = jobs["pixels_decoded"][rows]
    return WorkerLoad(
        busy=ratio(total(ended - np.maximum(began, start)), capacity),
        on_cpu=ratio(cpu, total(ended - began)),
        cpu_ns_per_tile=ratio(cpu, total(jobs["tiles"][rows])),
        read_amplification=ratio(
            total(decoded), total(jobs["pixels_covered"][rows][~np.isnan(decoded)])
        ),
    )
