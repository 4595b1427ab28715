"""The shares of time that `attach` found, in its own few terms."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.metrics.window import Window, measure
from wsiprof.analysis.metrics.workers import job_split
from wsiprof.analysis.report.summary_types import Sampled
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import known, ratio, total
from wsiprof.units import percent

Shares = dict[str, float | None]
_WORK = ("reading", "transform", "blocked", "queueing")


def sampled_shares(lanes: Sequence[Lane]) -> Sampled | None:
    """The lanes' mean. None for a run that was timed, or in which no loop was seen."""
    windows = [(lane, window) for lane in lanes if (window := measure(lane, 0, lane.now))]
    if not (windows and lanes[0].head.origin.sampled):
        return None
    return Sampled(
        loop=_mean_shares([_loop(window) for _, window in windows]),
        workers=_mean_shares([work_shares(lane, window) for lane, window in windows]),
        gpu_utilisation=_mean(_utilisation(lane, window) for lane, window in windows),
    )


def _loop(window: Window) -> Shares:
    waiting, model = window.shares["loader_wait"], window.shares["forward"]
    rest = None if waiting is None or model is None else max(0.0, 1 - waiting - model)
    return {"waiting": waiting, "model": model, "rest": rest}


def work_shares(lane: Lane, window: Window) -> Shares:
    if (split := job_split(lane, window.start, window.end)) is None:
        return dict.fromkeys(_WORK)
    rows = lane.jobs.between(window.start, window.end)
    part = ratio(*(total(lane.jobs[name][rows]) for name in ("read_cpu_ns", "cpu_ns")))
    if part is None:  # Without stacks, a worker that is blocked cannot be told from an idle one.
        return dict.fromkeys(_WORK) | {"queueing": split.run_queue}
    shares = split.cpu * part, split.cpu * (1 - part), split.blocked, split.run_queue
    return dict(zip(_WORK, shares, strict=True))


def _utilisation(lane: Lane, window: Window) -> float | None:
    edges = np.array([window.start, window.end], np.float64)
    return known(spans.gauge_mean(lane.gpu_samples, "utilization", edges)[0])


def _mean(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def _mean_shares(each: list[Shares]) -> Shares:
    return {name: _mean(shares[name] for shares in each) for name in each[0]}


def sampled_rows(sampled: Sampled) -> list[tuple[str, str]]:
    loop, workers = (
        ", ".join(f"{name} {percent(share)}" for name, share in shares.items())
        for shares in (sampled.loop, sampled.workers)
    )
    rows = [("Loop time", loop), ("Worker time", workers)]
    if sampled.gpu_utilisation is not None:
        rows.append(("GPU utilisation", percent(sampled.gpu_utilisation)))
    return [(label, f"{text} (sampled)") for label, text in rows]
