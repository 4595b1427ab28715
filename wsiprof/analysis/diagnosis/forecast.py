"""The rate that a run would reach with other workers, another reader, or a fault removed."""

import math

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case
from wsiprof.units import SECOND


def core_speeds(case: Case, busy: float) -> float:
    """What this many busy threads get done, in lone cores."""
    busy = min(busy, case.free_cores)
    first = next(iter(case.lane.slides.values()), None)
    if first and (crowding := first.facts.crowding) and case.cores > 1:
        return busy / (1 + (crowding - 1) * max(0, busy - 1) / (case.cores - 1))
    physical = case.machine.physical_cores or case.cores
    return min(busy, physical) + limit.HYPERTHREAD_GAIN * max(0, busy - physical)


def _alone(case: Case, cpu_ns: float) -> float:
    """What work that took this long in the run would take with the other cores idle."""
    used = (case.window.cores_used or 1) / len(case.lane.timeline.running_lanes)
    busy = max(1, min(case.free_cores, used))
    return cpu_ns * core_speeds(case, busy) / busy


def lone_tile_ns(case: Case) -> float | None:
    cost = case.window.workers.cpu_ns_per_tile
    return cost and _alone(case, cost)


def blocks_tile_ns(case: Case) -> float | None:
    """A tile's cost in the blocks reader. Its sample is brief, and the cores' speed drifts."""
    if case.slide is None or not (cost := case.slide.blocks_tile_ns):
        return None
    references = case.readings(case.lane.jobs, "reference_ns")
    references = references[~np.isnan(references)]
    if not len(references) or not case.slide.reference_ns:
        return cost
    return _alone(case, cost * float(references.mean()) / case.slide.reference_ns)


def appetite(case: Case) -> float | None:
    """The rate of the loop if it never waited. With no model there is no limit."""
    if not case.ceiling:
        timed = case.engine.has_model and case.rate and case.wait < 1
        working = 1 - case.wait - case.between_loaders - case.first_pass
        return case.rate / working if timed and working > 0 else None
    model = case.share("forward")
    overhead = case.share("preprocess", "write") / model if model else 0
    return case.ceiling / (1 + overhead)


def useful_workers(case: Case, cpu_ns: float, blocked_ns: float = 0) -> int | None:
    """The number of workers worth having, if that is more than there are."""
    cores = max(1, case.free_cores - case.on_gpu)
    if most := appetite(case):
        needed = most * cpu_ns / SECOND * limit.WORKER_HEADROOM
        cores = next((n for n in range(1, cores) if core_speeds(case, n) >= needed), cores)
        if blocked_ns and needed < cores:
            return _if_more(case, math.ceil(needed * (1 + blocked_ns / cpu_ns)))
    if case.free_cores == 1 and not blocked_ns:
        return None
    return _if_more(case, math.ceil(cores * (1 + blocked_ns / cpu_ns)))


def _if_more(case: Case, workers: int) -> int | None:
    workers = min(workers, max(case.cores, limit.MAX_WAITING_WORKERS))
    return workers if workers > case.engine.workers else None


def supply(case: Case, workers: int, cpu_ns: float, blocked_ns: float = 0) -> float:
    busy = max(1, workers) * cpu_ns / (cpu_ns + blocked_ns)
    return core_speeds(case, busy) * SECOND / cpu_ns


def rate_with(
    case: Case, workers: int, cpu_ns: float, blocked_ns: float = 0, jobs: int | None = None
) -> float:
    """Times are per tile. `jobs` is how many the slide is cut into, where that is known."""
    rate = supply(case, workers, cpu_ns, blocked_ns)
    if most := appetite(case):
        # On a CPU the workers take their cores from the model.
        shared = 0 if case.on_gpu else cpu_ns / SECOND / core_speeds(case, case.cores)
        rate = min(rate, 1 / (1 / most + shared))
    settings, tiles = case.settings, case.slide.tiles if case.slide else None
    if not (jobs and tiles and case.slide) or settings.loop or len(case.lane.head.slide_paths) > 1:
        return rate
    # A short run feels its first job, and a last round of jobs that leaves workers idle.
    at_once = min(max(1, workers), case.free_cores, jobs)
    job_seconds = tiles / jobs * cpu_ns / SECOND * at_once / core_speeds(case, at_once)
    reading = math.ceil(jobs / at_once) * job_seconds
    first = (case.slide.blocks_first_job_ns or 0) / SECOND
    if most:  # The model starts after the first job, and ends after the last.
        return tiles / (first + max(job_seconds + tiles / rate, reading + tiles / jobs / most))
    return tiles / (first + reading)


def rate_decoding_on_gpu(case: Case, most: float | None) -> float | None:
    """For a loop that could take `most` tiles a second. None if the GPU cannot decode the slide."""
    slide, card = case.awaited_slide, case.lane.ceiling and case.lane.ceiling.card_tflops
    if not (slide and slide.gpu_can_decode and most and card) or case.settings.wants_openslide:
        return None
    pixels = slide.read_edge**2 * (case.window.workers.read_amplification or 1)
    each_ns = limit.GPU_DECODE_NS_A_PIXEL.get(slide.codec or "", 0) * limit.GPU_DECODE_TFLOPS / card
    return 1 / (1 / most + pixels * each_ns / SECOND)


def avoidable_decoding(case: Case) -> float:
    """The share of decoding time that more workers, or the blocks reader, would save."""
    cost = lone_tile_ns(case)
    if not cost:
        return 0
    better = min(cost, blocks_tile_ns(case) or cost)
    workers = max(1, min(case.cores, case.engine.workers))
    return 1 - better / cost * workers / max(workers, useful_workers(case, better) or 0)


def rate_without(case: Case, in_workers: float, of_loop: float) -> float | None:
    """The rate once a cause's share of the jobs' time, and of the loop's, is gone."""
    left = 1 - min(case.waited.on_jobs, in_workers) - of_loop
    if not in_workers and case.engine.workers and not case.origin.own_loop:
        left = max(left, case.window.workers.busy or 0)  # The workers must keep up.
    return case.rate / left if case.rate and left > 0.01 else None
