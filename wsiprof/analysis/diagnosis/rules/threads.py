"""More threads than cores, in a watched loop's workers or in its model."""

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.units import percent, plural


def worker_threads(case: Case) -> tuple[int, float] | None:
    """Each worker's busy threads and the share of their time in a queue, if they are too many."""
    jobs = case.lane.jobs
    threads = case.readings(jobs, "threads")
    if not case.engine.workers or np.isnan(threads).all():
        return None
    cpu, queue, reading = (
        total(case.readings(jobs, name)) or 0 for name in ("cpu_ns", "run_queue_ns", "read_cpu_ns")
    )
    each, queued = round(float(np.nanmedian(threads))), ratio(queue, cpu + queue) or 0
    too_many = each > 1 and each * case.engine.workers > limit.THREADS_PER_CORE * case.cores
    # A slide library's own pool is part of decoding.
    holds = too_many and queued >= limit.THREADS_QUEUEING and reading < cpu / 2
    return (each, queued) if holds else None


def oversubscription(case: Case) -> Finding | None:
    if case.origin.own_loop:
        return None
    queued_in_loop = (case.loop_split and case.loop_split.run_queue) or 0
    in_loop, cores = case.host_share * queued_in_loop, plural(case.cores, "core")
    if found := worker_threads(case):
        cost = case.waited.on_jobs * found[1] + in_loop
        sign = (
            f"Each of {plural(case.engine.workers, 'worker')} runs {found[0]} threads on {cores},"
            f" and they queue for {percent(found[1])} of their time."
        )
    elif not case.on_gpu and (case.engine.torch_threads or 0) > limit.THREADS_PER_CORE * case.cores:
        cost = in_loop if queued_in_loop >= limit.THREADS_QUEUEING else 0
        sign = (
            f"The model runs {case.engine.torch_threads} threads on {cores}, and they queue for"
            f" {percent(queued_in_loop)} of their time."
        )
    else:
        return None
    return Finding(cost, [sign]) if cost >= limit.LOOP_COST else None
