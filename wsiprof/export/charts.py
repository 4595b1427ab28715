"""The HTML report's charts, as SVG paths on one time axis. Their size does not grow with a run."""

import math
from dataclasses import dataclass, field

import numpy as np

from wsiprof.analysis.report.rows import words
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, ratio
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.export import curves
from wsiprof.units import GIB, MS, SECOND, clock, number

#: Paths are drawn in a box of this size, which the page stretches.
WIDTH, HEIGHT = 1000, 100
_MIN_STEPS, _MAX_STEPS = 10, 330
_MIN_STEP_NS = 100 * MS
_MAX_TICKS = 9
_TICK_SECONDS = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800)
_STACKED = ("forward", "gpu_decode", "preprocess", "ready_wait", "write", "loader_wait")
_LANE_COLOURS = ("accent", "forward", "loader_wait", "write", "preprocess", "storage", "other")
_PSI_COLOURS = {"cpu": "decode", "memory": "write", "io": "loader_wait"}


@dataclass(frozen=True)
class Shape:
    """`colour` names a role of the palette. `line` and `area` are SVG paths."""

    label: str
    colour: str
    line: str = ""
    area: str = ""
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """With no shapes, it was not measured."""

    title: str
    top: str = ""
    shapes: list[Shape] = field(default_factory=list)
    tall: bool = False


class Axis:
    """The loop's time, or the whole run's where no loop began."""

    def __init__(self, timeline: Timeline) -> None:
        loops = [
            span for span in map(curves.loop_span, timeline.running_lanes) if span[1] > span[0]
        ]
        self.start = min((start for start, _ in loops), default=0)
        self.end = max((end for _, end in loops), default=max(1, timeline.now))
        steps = min(_MAX_STEPS, max(_MIN_STEPS, (self.end - self.start) // _MIN_STEP_NS))
        self.edges = np.linspace(self.start, self.end, steps + 1)

    def percent_at(self, seconds: float) -> float:
        return round(100 * (seconds * SECOND - self.start) / (self.end - self.start), 2)

    def ticks(self) -> list[tuple[float, str]]:
        first, last = self.start / SECOND, self.end / SECOND
        least = (last - first) / _MAX_TICKS
        step = next((s for s in _TICK_SECONDS if s >= least), 3600 * math.ceil(least / 3600))
        times = [n * step for n in range(math.ceil(first / step), math.floor(last / step) + 1)]
        return [(self.percent_at(t), clock(t) if step >= 1 else f"{t:g} s") for t in times]

    def stalls(self, summary: Summary) -> str:
        """An area over the steps that an alert touches."""
        stalled = np.full(len(self.edges) - 1, np.nan)
        for alert in summary.alerts:
            start, end = alert.start_s * SECOND, (alert.start_s + alert.duration_s) * SECOND
            stalled[(self.edges[1:] > start) & (self.edges[:-1] < end)] = 1
        return _path(stalled, 1, closed=True)


def draw_charts(timeline: Timeline, summary: Summary, axis: Axis) -> list[Chart]:
    lanes, edges = timeline.running_lanes, axis.edges

    def by_lane(each: list[Floats], colour: str) -> list[tuple[str, str, Floats]]:
        if len(lanes) == 1:
            return [("", colour, each[0])]
        if len(lanes) > len(_LANE_COLOURS):
            return [("mean of the lanes", colour, _mean(each))]
        labels = (f"lane {lane.number}" for lane in lanes)
        return list(zip(labels, _LANE_COLOURS, each, strict=False))

    rates = by_lane([curves.tile_rate(lane, edges) for lane in lanes], "accent")
    ceiling = ratio(summary.ceiling_tiles_per_second, len(lanes))  # Each line is one lane's.
    charts = [_lines("Tiles/s", rates, ceiling=ceiling, tall=True), _loop(lanes, edges)]
    if any(lane.gpu for lane in lanes):
        busy = [curves.gpu_busy_percent(lane, edges) for lane in lanes]
        memory = [curves.gpu_reading(lane, "memory_bytes", edges) / GIB for lane in lanes]
        charts.append(_lines("GPU busy", by_lane(busy, "forward"), "%", top=100))
        charts.append(_lines("GPU memory", by_lane(memory, "preprocess"), " GiB"))
    cores = [("", "decode", curves.cores(timeline, edges))]
    charts.append(_lines("CPU cores", cores, top=timeline.head.machine.usable_cores))
    charts.append(_lines("Memory", [("", "write", curves.resident_gib(timeline, edges))], " GiB"))
    scope = "host" if np.isnan(timeline.system["cgroup_cpu_some"]).all() else "cgroup"
    pressure = curves.pressure_percents(timeline, scope, edges)
    lines = [(name, _PSI_COLOURS[name], values) for name, values in pressure.items()]
    return [*charts, _lines(f"PSI {scope}", lines, "%")]


def _lines(
    title: str,
    lines: list[tuple[str, str, Floats]],
    unit: str = "",
    top: float | None = None,
    ceiling: float | None = None,
    tall: bool = False,
) -> Chart:
    lines = [line for line in lines if np.isfinite(line[2]).any()]
    if not lines:
        return Chart(title)
    top = top or _round_up(max(ceiling or 0, *(np.nanmax(values) for *_, values in lines)))
    shapes = [
        Shape(
            label, colour, _path(values, top), _path(values, top, True) if len(lines) == 1 else ""
        )
        for label, colour, values in lines
    ]
    if ceiling:
        level = _path(np.array([ceiling]), top)
        shapes.append(Shape(f"model alone, {number(ceiling)}", "muted", level, dashed=True))
    return Chart(title, f"{top:,.10g}{unit}", shapes, tall)


def _loop(lanes: list[Lane], edges: Floats) -> Chart:
    each = [curves.loop_percents(lane, edges) for lane in lanes]
    shapes, height = [], np.zeros(len(edges) - 1)
    for stage in _STACKED:
        shares = _mean([lane[stage] for lane in each])
        if np.isfinite(shares).any():
            height = height + np.nan_to_num(shares)
            shapes.append(Shape(words(stage), stage, area=_path(height, 100, closed=True)))
    # Each area reaches down to the axis, so the tallest is painted first.
    return Chart("Loop time", "100%", shapes[::-1], tall=bool(shapes))


def _mean(each: list[Floats]) -> Floats:
    measured = np.isfinite(each).sum(axis=0)
    return np.asarray(np.nansum(each, axis=0) / np.where(measured, measured, np.nan))


def _round_up(peak: float) -> float:
    if not 1 < peak < math.inf:
        return 1
    power = 10.0 ** math.floor(math.log10(peak))
    return next(m * power for m in (1.2, 1.5, 2, 3, 4, 5, 6, 8, 10) if m * power >= peak)


def _path(values: Floats, top: float, closed: bool = False) -> str:
    """Steps, since each value is a mean over its span, with gaps where there is none."""
    xs = np.linspace(0, WIDTH, len(values) + 1)
    ys = HEIGHT * (1 - np.clip(values / top, 0, 1))
    bounds = np.flatnonzero(np.diff(np.isfinite(ys), prepend=False, append=False))
    path = ""
    for first, last in bounds.reshape(-1, 2):
        path += f"M{xs[first]:.0f} {HEIGHT if closed else ys[first]:.1f}"
        path += "".join(f"V{ys[n]:.1f}H{xs[n + 1]:.0f}" for n in range(first, last))
        if closed:
            path += f"V{HEIGHT}Z"
    return path
