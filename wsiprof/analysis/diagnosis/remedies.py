"""What a remedy is, and those that are the same for any pipeline."""

import math
from collections.abc import Callable
from typing import NamedTuple

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.pipeline import Pipeline
from wsiprof.analysis.diagnosis.rules.threads import worker_threads
from wsiprof.analysis.diagnosis.rules.workers import interruptions
from wsiprof.analysis.metrics.window import rate_before

OUTSIDE_ADVICE = "Speed that work up, or run it beside the loop, as for the next slide."
UNSURE_OF_STORAGE = "Double the workers, which helps only if the storage is slow to answer."


class Remedy(NamedTuple):
    """`after` is a watched loop as the remedy would leave it."""

    advice: str
    predicted: float | None = None
    flags: tuple[object, ...] = ()
    alternatives: tuple["Remedy", ...] = ()
    after: Pipeline | None = None
    changes_results: bool = False


FindRemedy = Callable[[Case, Finding], Remedy]


def regained(case: Case, finding: Finding) -> float | None:
    """The rate once the cause is gone."""
    if (part := finding.part) is None:
        return forecast.rate_without(case, 0, finding.cost)
    of_loop = 0 if part == "blocked" else case.host_share * getattr(case.in_loop, part)
    rate = forecast.rate_without(case, getattr(case.in_workers, part), of_loop)
    return rate or rate_before(case.lane, case.window.start)


def plainly(advice: str) -> FindRemedy:
    """Advice that needs no figures, and that removes the cause."""
    return lambda case, finding: Remedy(advice, regained(case, finding))


cpu_quota = plainly("Raise the container's or the job's CPU limit.")
cpu_contention = plainly("Move the other work off these cores, or ask for cores of your own.")
memory_pressure = plainly("Give the job more memory, or run fewer workers and jobs beside it.")
gil = plainly("Move that thread's work to another process.")
gpu_shared = plainly("Stop the other process, or use a GPU of your own.")
gpu_throttled = plainly("Have the card's cooling, power limit and clock settings checked.")


def unknown(case: Case, finding: Finding) -> Remedy:
    return Remedy(case.origin.words.see_more)


def outside_loop(case: Case, finding: Finding) -> Remedy:
    return Remedy(OUTSIDE_ADVICE)


def one_thread_each(case: Case, finding: Finding) -> Remedy:
    """No rate is foretold, since the time that threads spend spinning looks like work."""
    if worker_threads(case):
        advice = "Give each worker one thread, with torch.set_num_threads(1) in it, and for OpenMP."
        return Remedy(advice, None, ("OMP_NUM_THREADS=1",))
    setting = f"torch.set_num_threads({case.free_cores})"
    return Remedy("Give the model no more threads than it has cores.", None, (setting,))


def uninterrupted_rate(case: Case, finding: Finding, *, dead: bool) -> float | None:
    first = interruptions(case, dead)[0]
    return rate_before(case.lane, first.start) or regained(case, finding)


def frozen(case: Case, finding: Finding) -> Remedy:
    pids = " ".join(map(str, interruptions(case, dead=False)[-1].stopped_pids))
    advice = f"Let it go on with kill -CONT {pids}, or detach its debugger."
    return Remedy(advice, uninterrupted_rate(case, finding, dead=False))


def faster_model(case: Case, half_precision: tuple[str, ...]) -> Remedy:
    """`half_precision` is how this pipeline asks for it, unless that has been ruled out."""
    if half_precision and case.on_gpu and case.engine.precision == "fp32":
        advice = "Reading keeps up; half precision would speed the model."
        return Remedy(advice, None, half_precision, changes_results=True)
    if case.on_gpu and case.origin.sampled:
        advice = "Reading keeps up; if the model runs in fp32, half precision would speed it."
        return Remedy(advice, None, half_precision, changes_results=True)
    device, ceiling = "faster GPU" if case.on_gpu else "GPU", case.lane.model_alone
    advice = f"Reading keeps up; only a smaller model or a {device} would go faster."
    return Remedy(advice, ceiling and max(case.rate, ceiling))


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
