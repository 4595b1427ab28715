"""What to do about each cause in wsiprof's own engine, and what it should gain."""

import math
from collections.abc import Callable
from typing import NamedTuple

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.amplification import block_bytes
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.rules.workers import interruptions
from wsiprof.analysis.metrics.window import rate_before
from wsiprof.units import MIB


class Remedy(NamedTuple):
    advice: str
    predicted: float | None = None
    flags: tuple[object, ...] = ()
    alternatives: tuple["Remedy", ...] = ()


def regained(case: Case, finding: Finding) -> float | None:
    """The rate once the cause is gone."""
    part = _PARTS.get(finding.cause)
    if part is None:
        return forecast.rate_without(case, 0, finding.cost)
    of_loop = 0 if part == "blocked" else case.host_share * getattr(case.in_loop, part)
    rate = forecast.rate_without(case, getattr(case.in_workers, part), of_loop)
    return rate or rate_before(case.timeline, case.window.start)


_PARTS = {
    "cpu-quota": "quota",
    "cpu-contention": "contention",
    "memory-pressure": "memory",
    "storage": "blocked",
    "gil": "gil",
}

#: Advice that needs no figures, and is the same for any pipeline.
PLAIN_ADVICE = {
    "cpu-quota": "Raise the container's or the job's CPU limit.",
    "cpu-contention": "Move the other work off these cores, or ask for cores of your own.",
    "memory-pressure": "Give the job more memory, or run fewer workers and jobs beside it.",
    "gil": "Move that thread's work to another process.",
    "gpu-shared": "Stop the other process, or use a GPU of your own.",
    "gpu-throttled": "Have the card's cooling, power limit and clock settings checked.",
    "unknown": "Record with --stacks to see where the time goes.",
}


def uninterrupted_rate(case: Case, finding: Finding) -> float | None:
    first = interruptions(case, finding.cause == "worker-died")[0]
    return rate_before(case.timeline, first.start) or regained(case, finding)


def _frozen(case: Case, finding: Finding) -> Remedy:
    pids = " ".join(map(str, interruptions(case, dead=False)[-1].stopped_pids))
    advice = f"Let it go on with kill -CONT {pids}, or detach its debugger."
    return Remedy(advice, uninterrupted_rate(case, finding))


def _died(case: Case, finding: Finding) -> Remedy:
    advice = "The workers are restarted and no tile is lost; if memory ran out, lower --workers."
    return Remedy(advice, uninterrupted_rate(case, finding))


def overlap_waits(case: Case) -> tuple[int, float] | None:
    """A number of workers whose waits for storage would overlap, and the rate with them."""
    cost, split, stuck = forecast.lone_tile_ns(case), case.waited.split, case.in_workers.blocked
    if not cost or not split or not split.cpu or case.waited.busy < limit.WORKERS_BUSY:
        return None
    blocked = cost * stuck / split.cpu
    workers = forecast.useful_workers(case, cost, blocked)
    return (workers, forecast.rate_with(case, workers, cost, blocked)) if workers else None


def _storage(case: Case, finding: Finding) -> Remedy:
    if case.engine.decode == "cpu" and (more := overlap_waits(case)):
        advice = "Copy the slides to local storage, as --stage DIR does, or overlap the waits."
        return Remedy(advice, more[1], ("--workers", more[0]))
    return Remedy("Copy the slides to local storage, as --stage DIR does.", regained(case, finding))


def _use_blocks(case: Case, cost: float) -> Remedy:
    more, settings = forecast.useful_workers(case, cost), case.settings
    advice = "Decode each block only once"
    if settings.supertile > 1 or settings.openslide_cache:
        # These two are refused beside the blocks reader, so the advice says to drop them.
        advice += ", without --supertile and --openslide-cache"
    rate = forecast.rate_with(
        case, more or case.engine.workers, cost, jobs=case.slide.blocks_jobs if case.slide else None
    )
    return Remedy(
        f"{advice}.", rate, ("--reader", "blocks", *(("--workers", more) if more else ()))
    )


def _amplification(case: Case, finding: Finding) -> Remedy:
    slide = case.slide
    assert slide is not None
    if cost := forecast.blocks_tile_ns(case):
        return _use_blocks(case, cost)
    if slide.reader == "blocks" or slide.block is None:
        return Remedy("Each block is decoded only once, so more tiles would cost little more.")
    cache = max(64 * MIB, 4 * block_bytes(slide.block))  # A region can touch four blocks.
    flags = ("--supertile", 8, "--openslide-cache", f"{cache // MIB}MiB")
    return Remedy("Read many tiles at once, through a larger cache.", None, flags)


def _decode(case: Case, finding: Finding) -> Remedy:
    cost, workers = forecast.lone_tile_ns(case), case.engine.workers
    if case.engine.decode == "gpu":
        return Remedy(
            "The GPU's decoder is the limit; with many cores, --decode cpu may be faster."
        )
    if by_blocks := forecast.blocks_tile_ns(case):
        return _use_blocks(case, by_blocks)
    if not cost:
        return Remedy("The remedy shows once the workers have finished some tiles.")
    held_back = case.waited.busy < limit.WORKERS_BUSY
    if held_back and case.settings.prefetch:
        flags = ("--prefetch", 2 * max(workers, case.engine.prefetch))
        return Remedy(
            "Let the workers read further ahead.", forecast.rate_with(case, workers, cost), flags
        )
    if held_back:
        return Remedy("The run is too short to keep every worker busy; try --loop --duration 10.")
    if more := forecast.useful_workers(case, cost):
        rate = forecast.rate_with(case, more, cost)
        return Remedy("Put the idle cores to work.", rate, ("--workers", more))
    if case.on_gpu and case.slide and case.slide.reader == "blocks":
        return Remedy(
            "Each core has its worker. More cores would help, or for JPEG slides --decode gpu,"
            " which may change pixels by a few levels."
        )
    return Remedy("Each core has its worker; only more cores would help.")


def larger_batch(case: Case) -> tuple[int, float] | None:
    """A batch size whose kernels outlast their launches, and the least that it should reach."""
    size, busy = case.engine.batch_size or 1, max(0.01, case.window.gpu_busy or 0)
    wanted = 2 ** math.ceil(math.log2(2 * size * case.on_device / busy))
    larger = min(limit.MAX_BATCH_SIZE, wanted)
    if larger <= size:
        return None
    unhindered = busy if case.origin.own_loop else 1 - min(0.99, case.launch_gap or 0)
    rate = min(case.rate / unhindered, case.rate * larger / size)
    if cost := forecast.lone_tile_ns(case):
        rate = min(rate, forecast.supply(case, case.engine.workers, cost))
    return larger, rate


def _launch_bound(case: Case, finding: Finding) -> Remedy:
    if larger := larger_batch(case):
        return Remedy("Give each launch more work.", larger[1], ("--batch-size", larger[0]))
    return Remedy("Only a faster core would launch kernels sooner.", regained(case, finding))


def _preprocess(case: Case, finding: Finding) -> Remedy:
    rate = regained(case, finding)
    if case.settings.serial_copy:
        return Remedy("Drop --serial-copy, so that copies overlap the model.", rate)
    if case.slide and case.slide.read_size != case.engine.tile_size:
        return Remedy("Choose an --mpp that the slide stores, so that no tile is resized.", rate)
    return Remedy("The model is so light that moving its input costs as much as running it.")


_REMEDIES: dict[str, Callable[[Case, Finding], Remedy]] = {
    "worker-frozen": _frozen,
    "worker-died": _died,
    "storage": _storage,
    "read-amplification": _amplification,
    "decode": _decode,
    "launch-bound": _launch_bound,
    "host-preprocess": _preprocess,
}
_ADVICE = {
    **PLAIN_ADVICE,
    "write": "Put --embeddings on faster storage.",
    "startup": "Open more slides at once, by naming the device twice in --device.",
}


def remedy(case: Case, finding: Finding) -> Remedy:
    if find := _REMEDIES.get(finding.cause):
        return find(case, finding)
    predicted = None if finding.cause == "unknown" else regained(case, finding)
    return Remedy(_ADVICE[finding.cause], predicted)
