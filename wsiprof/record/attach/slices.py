"""Slices of time, with what the kernel counted in each, as a lane's batches and jobs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wsiprof import events as ev
from wsiprof.analysis.thresholds import OPENSLIDE_PAINTING
from wsiprof.probes.job_usage import Counters
from wsiprof.record.attach.findings import Findings, Mark
from wsiprof.record.attach.frames import Work
from wsiprof.record.attach.gpu import GpuUse
from wsiprof.record.attach.shares import Mix
from wsiprof.record.attach.tile_loop import Stage

IN_LOOP: tuple[Stage, ...] = ("loader_wait", "preprocess", "forward", "write")
Stages = Mapping[Stage, float | None]
_TIMES: dict[str, Work] = {
    "read_ns": "reading",
    "transform_ns": "transform",
    "collate_ns": "collate",
}
_GIVE_WAY: tuple[Stage, ...] = ("write", "preprocess", "loader_wait")
_NO_SLIDE = -1
# An idle worker still wakes now and then.
_LEAST_WORK = 0.005


@dataclass(frozen=True)
class Slice:
    """`workers` are by number."""

    index: int
    start: int
    end: int
    loop: Counters
    thread: int
    workers: dict[int, Counters]
    gpu: GpuUse | None
    slide: int | None

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def cores(self) -> float:
        return sum(each.times()[0] for each in (self.loop, *self.workers.values())) / self.length


def stages_between(marks: Iterable[Mark], start: int, end: int) -> dict[Stage, float]:
    """Shares of the time that was sampled."""
    spent: Counter[Stage] = Counter()
    for mark in marks:
        spent[mark.stage] += max(0, min(end, mark.end) - max(start, mark.start))
    return {stage: ns / spent.total() for stage, ns in spent.items() if ns}


def with_gpu(sampled: Mapping[Stage, float], gpu: GpuUse | None) -> Stages:
    """A call of a model on a GPU only queues its work, and the loop waits for it somewhere else."""
    shares = {stage: sampled.get(stage, 0) for stage in IN_LOOP}
    for stage in _GIVE_WAY:
        if gpu and (gpu.is_own or stage != "loader_wait"):
            moved = min(shares[stage], max(0, gpu.share - shares["forward"]))
            shares[stage] -= moved
            shares["forward"] += moved
    return shares


def without_stacks(each: Slice) -> Stages:
    """A loop that sleeps is taken to wait for its workers, since one that waits for CUDA spins."""
    asleep = max(0.0, 1 - sum(each.loop.times(each.thread)) / each.length)
    model = each.gpu.share if each.gpu and each.gpu.is_own else None
    return {
        "loader_wait": min(asleep, 1 - (model or 0)) if each.workers else None,
        "forward": model,
    }


def as_batch(each: Slice, stages: Stages) -> ev.Batch:
    def spent(stage: Stage) -> int | None:
        return None if (share := stages.get(stage)) is None else int(share * each.length)

    return ev.Batch(
        tiles=None,
        x=None,
        y=None,
        ready=None,
        t=each.end,
        start=each.start,
        slide=_NO_SLIDE if each.slide is None else each.slide,
        index=each.index,
        compute_start=each.start,
        loader_wait_ns=spent("loader_wait"),
        preprocess_ns=spent("preprocess"),
        forward_ns=spent("forward"),
        write_ns=spent("write"),
        written_bytes=each.loop.saved,
    )


def as_jobs(
    each: Slice, found: Findings, waiting: float, amplification: tuple[float, float] | None
) -> list[ev.WorkerBatch]:
    """One worker's stacks stand for all, and each has its own counts."""
    jobs = []
    for number, used in each.workers.items():
        wanting, mix = min(1.0, sum(used.times()) / each.length), found.workers
        if mix:
            running = wanting / (sum(mix.running.values()) or 1)
            mix = mix.scaled(running, (1 - wanting) / max(_LEAST_WORK, 1 - found.wanting))
        jobs.append(_job(each, number, used, None, mix or wanting, amplification))
    if not each.workers and (mix := found.inline) and mix.busy:
        mix = mix.scaled(waiting / mix.busy, waiting / mix.busy)
        jobs.append(_job(each, 0, each.loop, each.thread, mix, amplification))
    return [job for job in jobs if job.t - job.start >= _LEAST_WORK * each.length]


def _job(
    each: Slice,
    worker: int,
    used: Counters,
    thread: int | None,
    work: Mix | float,
    amplification: tuple[float, float] | None,
) -> ev.WorkerBatch:
    """With no stacks, `work` is only the share of time in which it wanted a core."""
    cpu, queue = used.times(thread)
    on_core = cpu / (cpu + queue) if cpu + queue else 1
    busy, wanting = (
        (work.busy, sum(work.running.values())) if isinstance(work, Mix) else (work, work)
    )
    shares = {"cpu_ns": wanting * on_core, "run_queue_ns": wanting * (1 - on_core)}
    if isinstance(work, Mix):
        shares |= {name: work.running[kind] + work.blocked[kind] for name, kind in _TIMES.items()}
        shares["read_cpu_ns"] = work.running["reading"] * on_core
        shares["collate_cpu_ns"] = work.running["collate"] * on_core
    times: dict[str, Any] = {"read_ns": None}
    times |= {name: int(share * each.length) for name, share in shares.items()}
    # In proportion to the tiles that were read in that time.
    cost = amplification[0] + OPENSLIDE_PAINTING if amplification else math.inf
    weight = round(times.get("read_cpu_ns", 0) / cost)
    decoded, if_cached = (
        (round(weight * n) for n in amplification) if amplification else (None, None)
    )
    return ev.WorkerBatch(
        **times,
        t=each.end,
        start=each.end - int(min(1.0, busy) * each.length),
        worker=worker,
        slide=_NO_SLIDE if each.slide is None else each.slide,
        job=each.index,
        tiles=None,
        bytes_read=used.read,
        disk_bytes=used.from_disk,
        threads=used.busy_threads if thread is None else None,
        pixels_covered=weight,
        pixels_decoded=decoded,
        pixels_if_cached=if_cached,
    )
