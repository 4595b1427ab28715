"""Sums over spans of time. Given the spans' edges, each function returns one value per span.

A batch that straddles an edge is shared between both sides, so that every figure is weighted by
time. NaN means not measured.
"""

import numpy as np

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, Series
from wsiprof.analysis.timeline.timeline import Timeline

#: In the order in which a batch goes through them.
LOOP_STAGES = ("loader_wait", "ready_wait", "preprocess", "gpu_decode", "forward", "write")


def spread(starts: Floats, ends: Floats, amounts: Floats, edges: Floats) -> Floats:
    """How much falls between the edges, of amounts spread evenly over ordered intervals."""
    if not len(starts):
        return np.zeros(len(edges) - 1)
    times, totals = np.empty((2, 2 * len(starts)))
    times[0::2], times[1::2] = starts, ends
    totals[1::2] = amounts.cumsum()
    totals[0], totals[2::2] = 0, totals[1:-1:2]
    return _steps(np.interp(edges, times, totals))


def tiles(lane: Lane, edges: Floats) -> Floats:
    if lane.head.origin.sampled:
        return np.full(len(edges) - 1, np.nan)
    batches = lane.batches
    rows = batches.around(edges[0], edges[-1])
    return spread(batches["start"][rows], batches["t"][rows], batches["tiles"][rows], edges)


def merged_ns(lane: Lane, column: str, edges: Floats) -> Floats:
    """One of the times that are worked out for batches as they are merged."""
    batches = lane.batches
    rows = batches.around(edges[0], edges[-1])
    amounts = np.where(batches["merged"][rows] > 1, np.nan_to_num(batches[column][rows]), 0)
    return spread(batches["start"][rows], batches["t"][rows], amounts, edges)


def stage_ns(lane: Lane, edges: Floats) -> dict[str, Floats]:
    """The time that the loop spent in each stage."""
    batches = lane.batches
    rows = batches.around(edges[0], edges[-1])
    ends = batches["t"][rows]
    merged = batches["merged"][rows] > 1 if lane.bucket_ns else None
    if lane.head.origin.sampled:
        merged = np.ones(len(ends), bool)
    spent = {}
    for stage in reversed(LOOP_STAGES):
        lengths = batches[f"{stage}_ns"][rows]
        missing = np.isnan(lengths)
        if missing.all():
            spent[stage] = np.full(len(edges) - 1, np.nan)
            continue
        lengths = np.where(missing, 0, lengths)
        starts = ends - lengths
        if merged is None:
            spent[stage] = spread(starts, ends, lengths, edges)
        else:  # The stages of merged or sampled batches took turns all through their row.
            firsts = np.where(merged, batches["start"][rows], starts)
            lasts = np.where(merged, batches["t"][rows], ends)
            spent[stage] = spread(firsts, lasts, lengths, edges)
        ends = starts

    waits = lane.waits
    if len(waits) and not (len(batches) and waits["t"][-1] <= batches["t"][-1]):
        # A wait that no batch has ended yet.
        unfinished = np.diff(np.clip(edges, waits["start"][-1], waits["t"][-1]))
        spent["loader_wait"] = np.nan_to_num(spent["loader_wait"]) + unfinished
    return {stage: spent[stage] for stage in LOOP_STAGES}


def gpu_busy(lane: Lane, edges: Floats) -> Floats:
    """The share of time in which a kernel of this run was on the GPU.

    CUDA events say exactly when the model held the GPU, but count the gaps between launches.
    NVML sees those gaps, but is coarse and also counts copies and other processes. So NVML's
    samples say what part of the events' time was real, and can only lower it.
    """
    samples = lane.gpu_busy
    rows = samples.around(edges[0], edges[-1])
    starts, ends, fractions = (samples[name][rows] for name in ("start", "t", "fraction"))
    # A sample that reaches into warm-up, or past the last batch, says little about the loop.
    first, last = lane.steady_start or 0, lane.accounted_until(lane.now)
    inside = (starts >= first) & (ends <= last)
    starts, ends, fractions = starts[inside], ends[inside], fractions[inside]
    if not len(starts):
        return np.full(len(edges) - 1, np.nan)

    def held(spent: dict[str, Floats]) -> Floats:
        busy: Floats = np.nansum([spent[s] for s in lane.head.origin.device_stages], axis=0)
        return busy

    during = stage_ns(lane, np.maximum.accumulate(np.column_stack([starts, ends]).ravel()))
    by_events = held(during)[::2]
    by_driver = (ends - starts) * fractions - np.nan_to_num(during["ready_wait"][::2])
    by_driver -= np.nan_to_num(others_busy(lane, np.array([starts[0], ends[-1]]))) * (ends - starts)
    real = spread(starts, ends, by_driver, edges)
    claimed = spread(starts, ends, by_events, edges)
    share = held(stage_ns(lane, edges)) / np.diff(edges)
    return np.where(share > 0, share * np.clip(_divide(real, claimed), 0, 1), 0)


def others_busy(lane: Lane, edges: Floats) -> Floats:
    """The share of time in which other processes' kernels were on the GPU."""
    return gauge_mean(lane.gpu_processes, "others_busy", edges)


def counter_rate(series: Series, name: str, edges: Floats) -> Floats:
    """How fast a running total grew, per nanosecond."""
    times, totals = _measured(series, name, edges)
    if len(times) < 2:
        return np.full(len(edges) - 1, np.nan)
    within = np.minimum(np.maximum(edges, times[0]), times[-1])
    # A total can dip for one sample, when a child has ended and its parent has not yet reaped it.
    growth = _steps(np.interp(within, times, np.maximum.accumulate(totals)))
    return _divide(growth, _steps(within))


def gauge_mean(series: Series, name: str, edges: Floats) -> Floats:
    """The mean of a reading, each taken to hold since the one before it."""
    times, values = _measured(series, name, edges)
    starts, ends = times[:-1], times[1:]
    weighted = spread(starts, ends, (ends - starts) * values[1:], edges)
    return _divide(weighted, spread(starts, ends, ends - starts, edges))


def pressure_share(timeline: Timeline, name: str, edges: Floats) -> Floats:
    """The share of time under pressure, for a name such as "cgroup_io_some"."""
    return np.minimum(1, counter_rate(timeline.system, name, edges) * 1000)


def _measured(series: Series, name: str, edges: Floats) -> tuple[Floats, Floats]:
    rows = series.around(edges[0], edges[-1])
    times, values = series["t"][rows], series[name][rows]
    measured = ~np.isnan(values)
    return times[measured], values[measured]


def _steps(values: Floats) -> Floats:
    # The TUI makes hundreds of these calls a frame, and np.diff's checks cost more than the work.
    return values[1:] - values[:-1]


def _divide(top: Floats, bottom: Floats) -> Floats:
    return top / np.where(bottom > 0, bottom, np.nan)
