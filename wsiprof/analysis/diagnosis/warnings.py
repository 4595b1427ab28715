"""Warnings: things that are wrong with a run, whether or not they hold it back yet."""

from dataclasses import dataclass

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.units import SECOND, number, size


@dataclass(frozen=True)
class RunWarning:
    """`kind` is "model-on-cpu", "memory-growth" or "shm-too-small"."""

    kind: str
    message: str


def run_warnings(lane: Lane, at: int) -> list[RunWarning]:
    rules = {
        "model-on-cpu": _model_on_cpu,
        "memory-growth": _memory_growth,
        "shm-too-small": _shm_too_small,
    }
    return [RunWarning(kind, text) for kind, rule in rules.items() if (text := rule(lane, at))]


def _model_on_cpu(lane: Lane, at: int) -> str | None:
    unused = lane.gpu_unused
    if unused is None or unused.t > at or lane.gpu:
        return None
    chosen = lane.head.typed_settings.device == "cpu"
    way_out = "try --device cuda" if chosen else "`wsiprof doctor` says why torch cannot use it"
    way_out = lane.head.origin.words.use_gpu or way_out
    return f"the model runs on the CPU while {unused.name} is present; {way_out}"


def _memory_growth(lane: Lane, at: int) -> str | None:
    start, end = lane.steady_start, lane.accounted_until(at)
    least = limit.SAMPLED_GROWTH_MIN_NS if lane.head.origin.sampled else limit.GROWTH_MIN_NS
    if start is None or end - start < least:
        return None
    # The first part is left out, since buffers and caches are meant to fill.
    edges = np.linspace(start, end, limit.GROWTH_PARTS + 2)[1:]
    steps = np.diff(means := spans.gauge_mean(lane.timeline.system, "rss_bytes", edges))
    if not (steps.sum() >= limit.GROWTH_BYTES and steps.min() >= steps.mean() / 3):
        return None
    per_minute = steps.mean() / (edges[1] - edges[0]) * 60 * SECOND
    minutes = (lane.head.machine.memory_bytes - means[-1]) / per_minute
    return (
        f"memory keeps growing, by {size(per_minute)} a minute to {size(means[-1])}; at that pace"
        f" the machine's runs out in {number(max(0, minutes))} minutes"
    )


def _shm_too_small(lane: Lane, at: int) -> str | None:
    ready, free = lane.ready, lane.head.machine.shm_free_bytes
    needed = ready.engine.shm_queue_bytes if ready and ready.t <= at else None
    if needed is None or free is None or needed <= free:
        return None
    return (
        f"a full queue of batches needs {size(needed)} of /dev/shm, which has {size(free)} free, so"
        " workers may die of a bus error; enlarge it (Docker's --shm-size) or queue fewer"
    )
