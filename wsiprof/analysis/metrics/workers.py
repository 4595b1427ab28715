"""How the workers' time divides: on a core, queueing for one, blocked or idle."""

from dataclasses import dataclass

import numpy as np

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, ratio, total


@dataclass(frozen=True)
class TimeSplit:
    """Shares of some threads' time. `kernel` is part of `cpu`.

    Where the run queue was not measured, `blocked` holds it too.
    """

    cpu: float
    run_queue: float | None
    blocked: float
    kernel: float | None = None


@dataclass(frozen=True)
class WorkerTime:
    """One worker's shares of the span, which add up to 1."""

    worker: int
    tiles: int | None
    cpu_fraction: float
    run_queue_fraction: float | None
    blocked_fraction: float
    idle_fraction: float
    lane: int = 0
    rank: int | None = None


def worker_times(lane: Lane, start: int, end: int) -> list[WorkerTime]:
    jobs = lane.jobs
    rows = jobs.between(start, end)
    began, ended, numbers = jobs["start"][rows], jobs["t"][rows], jobs["worker"][rows]
    inside = (ended - np.maximum(began, start)) / np.maximum(1, ended - began)
    times = []
    for worker in np.unique(numbers):
        weights = np.where(numbers == worker, inside, 0)
        busy = min(1.0, float(weights @ (ended - began)) / (end - start))
        if split := weighted_split(lane, rows, weights):
            queue = None if split.run_queue is None else busy * split.run_queue
            tiles = total(jobs["tiles"][rows][numbers == worker])
            shares = busy * split.cpu, queue, busy * split.blocked, 1 - busy
            times.append(WorkerTime(int(worker), None if tiles is None else int(tiles), *shares))
    return times


def job_split(lane: Lane, start: int, end: int) -> TimeSplit | None:
    rows = lane.jobs.between(start, end)
    return weighted_split(lane, rows, np.ones(rows.stop - rows.start))


def weighted_split(lane: Lane, rows: slice, weights: Floats) -> TimeSplit | None:
    jobs = lane.jobs
    wall = float(weights @ (jobs["t"][rows] - jobs["start"][rows]))
    cpu, queue, kernel = (
        ratio(total(weights * jobs[name][rows]), wall)
        for name in ("cpu_ns", "run_queue_ns", "kernel_ns")
    )
    if cpu is None:
        return None
    cpu = min(1.0, cpu)
    queue = queue and min(queue, 1 - cpu)
    return TimeSplit(cpu, queue, max(0.0, 1 - cpu - (queue or 0)), kernel and min(kernel, cpu))
