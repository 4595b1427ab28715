"""Causes in the loop's own process, and between slides."""

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.rules.machine import loop_evidence
from wsiprof.analysis.timeline.series import total
from wsiprof.units import MS, SECOND, number, percent, size


def gil(case: Case) -> Finding | None:
    use, waited = case.gil, case.waited
    if use.held < limit.GIL_PROBES:
        return None
    # A loop without the GIL is late with its launches, and with its workers' next jobs too.
    cost = case.host_share * case.in_loop.gil + waited.on_jobs * case.in_workers.gil
    cost += waited.unexplained * use.held
    if cost < limit.LOOP_COST:
        return None
    holder = f"The thread {use.holder!r}" if use.holder else "Another Python thread"
    sign = f"{holder} held the GIL when the stacks were dumped."
    if use.wait_ns:
        sign = (
            f"{holder} holds the GIL in {percent(use.held)} of probes, and the loop waits"
            f" {number(use.wait_ns / MS)} ms each time it needs it back."
        )
    return Finding(cost, [sign, *loop_evidence(case)], "gil")


def _winnable(case: Case, cost: float) -> float:
    """A starved loop whose workers never rest would only wait longer if it did less.

    The fault is still named, since it is what the loop will meet next.
    """
    busy = case.window.workers.busy if case.starved and case.engine.workers else None
    return min(cost, max(limit.WORTH_NAMING, 1 - (busy or 0)))


def host_preprocess(case: Case) -> Finding | None:
    cost = (case.loop_work[0] + case.share("ready_wait")) * case.in_loop.own
    if cost < limit.PREPROCESS_COST:
        return None
    if not case.origin.own_loop or case.slide is None:
        share = percent(case.share("preprocess"))
        sign = f"The main loop spends {share} of its time between getting a batch and the model."
        return Finding(_winnable(case, cost), [sign, *loop_evidence(case)])
    sizes = case.slide.read_size, case.engine.tile_size
    work = "Normalising" if sizes[0] == sizes[1] else "Resizing from {} to {} px".format(*sizes)
    sign = f"{work} takes {percent(case.share('preprocess'))} of the loop's time"
    if case.on_gpu:
        sign += f", and waiting for copies to the GPU {percent(case.share('ready_wait'))}"
    return Finding(_winnable(case, cost), [f"{sign}."])


def _written_bytes(case: Case) -> float | None:
    return total(case.readings(case.lane.batches, "written_bytes"))


def saves_results(case: Case) -> bool:
    """Whether the work after the model is saving. The engine's always is."""
    if (written := _written_bytes(case)) is None:
        return True
    seconds = (case.window.end - case.window.start) / SECOND
    after = case.loop_work[1]
    blocked = case.loop_split.blocked * (1 - case.wait) if case.loop_split else 0
    is_waiting = blocked >= after / 2
    is_fast = written >= limit.SAVED_BYTES_PER_S * after * seconds
    return written >= limit.SAVED_BYTES_PER_TILE * case.rate * seconds and (is_waiting or is_fast)


def _after_the_model(case: Case, sign: str) -> Finding | None:
    if (cost := case.loop_work[1] * case.in_loop.own) < limit.LOOP_COST:
        return None
    return Finding(_winnable(case, cost), [sign])


def write(case: Case) -> Finding | None:
    if not saves_results(case):
        return None
    sign = f"{case.origin.words.writing} holds the loop up {percent(case.loop_work[1])} of the time"
    written = _written_bytes(case)
    return _after_the_model(case, f"{sign}, and writes {size(written)}." if written else f"{sign}.")


def post_process(case: Case) -> Finding | None:
    if saves_results(case):
        return None
    sign = f"Work after the model takes {percent(case.loop_work[1])} of the loop's time"
    return _after_the_model(case, f"{sign}, and writes only {size(_written_bytes(case))}.")


def garbage(case: Case) -> Finding | None:
    in_jobs = case.in_workers.work * case.waited.cpu_in_gc
    cost = case.loop_gc + case.waited.on_jobs * in_jobs
    # Any script has a full collection now and then, and one can be a tenth of a short loop.
    pauses = np.nan_to_num(case.readings(case.lane.batches, "gc_ns"))
    is_one_of_many = len(pauses) >= limit.GC_BATCHES and not case.lane.bucket_ns
    once = pauses.max() / (case.window.end - case.window.start) if is_one_of_many else 0
    if cost - once < limit.LOOP_COST:
        return None
    shares = {"the loop's time": case.loop_gc, "each job of the loader": in_jobs}
    spent = [f"{percent(share)} of {whose}" for whose, share in shares.items() if share >= 0.01]
    return Finding(cost, [f"Python's garbage collector takes {' and '.join(spent)}."])


def startup(case: Case) -> Finding | None:
    parts = {
        case.origin.words.starting: case.waited.on_startup,
        "between one loader and the next": case.between_loaders,
        "in the model's slow first pass": case.first_pass,
    }
    if (cost := sum(parts.values())) < limit.LOOP_COST:
        return None
    spent = [f"{percent(share)} {where}" for where, share in parts.items() if share >= 0.01]
    evidence = [f"Of its time, the loop spends {' and '.join(spent)}."]
    if case.slide and case.slide.tiling_ns:
        evidence.append(f"Tiling the latest took {number(case.slide.tiling_ns / MS)} ms.")
    return Finding(cost, evidence)
