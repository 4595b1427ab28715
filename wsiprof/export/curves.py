"""Readings over time, for the trace's counters and the report's charts. NaN is not measured."""

import numpy as np

from wsiprof import events as ev
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.units import GIB, SECOND


def loop_span(lane: Lane) -> tuple[int, int]:
    """The time for which it is known what the loop did, which may be none."""
    start = lane.steady_start
    return (0, 0) if start is None else (start, max(start, lane.accounted_until(lane.now)))


def _loop_ns(lane: Lane, edges: Floats) -> Floats:
    lengths = np.diff(np.clip(edges, *loop_span(lane)))
    return np.where(lengths > 0, lengths, np.nan)


def tile_rate(lane: Lane, edges: Floats) -> Floats:
    return spans.tiles(lane, edges) * SECOND / _loop_ns(lane, edges)


def loop_percents(lane: Lane, edges: Floats) -> dict[str, Floats]:
    lengths = _loop_ns(lane, edges)
    return {stage: 100 * ns / lengths for stage, ns in spans.stage_ns(lane, edges).items()}


def gpu_busy_percent(lane: Lane, edges: Floats) -> Floats:
    return 100 * spans.gpu_busy(lane, edges) * np.diff(edges) / _loop_ns(lane, edges)


def gpu_reading(lane: Lane, name: str, edges: Floats) -> Floats:
    return spans.gauge_mean(lane.gpu_samples, name, edges)


def pressure_percents(timeline: Timeline, scope: str, edges: Floats) -> dict[str, Floats]:
    return {
        resource: 100 * spans.pressure_share(timeline, f"{scope}_{resource}_some", edges)
        for resource in ev.RESOURCES
    }


def cores(timeline: Timeline, edges: Floats) -> Floats:
    return spans.counter_rate(timeline.system, "cpu_ns", edges)


def resident_gib(timeline: Timeline, edges: Floats) -> Floats:
    return spans.gauge_mean(timeline.system, "rss_bytes", edges) / GIB
