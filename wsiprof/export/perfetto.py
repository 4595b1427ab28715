"""A trace for ui.perfetto.dev, in the JSON Trace Event Format, a record at a time."""

import heapq
import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from wsiprof.analysis.diagnosis.suggestions import suggestions
from wsiprof.analysis.metrics.spans import LOOP_STAGES
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.rows import words, work_rows
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, Series
from wsiprof.analysis.timeline.timeline import SCOPES, Timeline
from wsiprof.events.codec import to_json
from wsiprof.export import curves
from wsiprof.export.trace_events import Process, Record, Slice
from wsiprof.units import GIB, MS, SECOND

#: PSI and the processes are sampled this often.
_COUNTER_STEP_NS = 200 * MS
_MAX_COUNTER_STEPS = 100_000
# Perfetto takes a thread whose id is its process's for the main one, so the two never meet.
_FIRST_TID = 100_000
_JOB_TIMES = ("read", "storage", "decode", "transform", "collate", "cpu", "run_queue")


def trace_lines(timeline: Timeline) -> Iterator[str]:
    separator = '{"traceEvents":[\n'
    for record in _records(timeline):
        yield separator + to_json(record).decode()
        separator = ",\n"
    yield '\n],"displayTimeUnit":"ms"}\n'


def _records(timeline: Timeline) -> Iterator[Record]:
    summary, tids = summarise(timeline), count(_FIRST_TID)
    steps = min(_MAX_COUNTER_STEPS, timeline.now // _COUNTER_STEP_NS + 1)
    edges = np.linspace(0, max(1, timeline.now), steps + 1)
    run = Process(1, ", ".join(["wsiprof", *summary.labels]), tids)
    yield from run.heading()
    yield from run.track("verdict", [_verdict(timeline, summary)])
    yield from run.track("notices", _notices(timeline))
    for scope in SCOPES:
        for resource, values in curves.pressure_percents(timeline, scope, edges).items():
            yield from run.counter(f"PSI {scope} {resource}", "%", edges, values)
    yield from run.counter("CPU", "cores", edges, curves.cores(timeline, edges))
    yield from run.counter("memory", "GiB", edges, curves.resident_gib(timeline, edges))

    lanes = timeline.running_lanes
    for pid, lane in enumerate(lanes, start=2):
        process = Process(pid, f"lane {lane.number}" if len(lanes) > 1 else "pipeline", tids)
        yield from process.heading()
        yield from process.track("phases", _phases(lane))
        yield from process.track("alerts", _alerts(summary, lane.number if len(lanes) > 1 else 0))
        yield from _work(process, lane)
        yield from _counters(process, lane, edges)


def _work(process: Process, lane: Lane) -> Iterator[Record]:
    yield from process.track("loop", _turns(lane))
    if lane.engine and lane.engine.device != "cpu":
        yield from process.track("GPU", _model_runs(lane))
        yield from process.track("GPU copies", _copies(lane))
    yield from process.track("loader starts", _spans("loader start", lane.loader_starts))
    for name, timed in lane.named_stages.items():
        yield from process.track(f"stage: {name}", _spans(name, timed))
    for worker in np.union1d(lane.jobs["worker"], lane.opens["worker"]):
        opens = _spans("open", lane.opens, worker)
        slices = heapq.merge(_jobs(lane, worker), opens, key=lambda s: (s.start, -s.end))
        yield from process.track(f"worker {worker:.0f}", slices)


def _counters(process: Process, lane: Lane, edges: Floats) -> Iterator[Record]:
    for name, unit, values in (
        ("throughput", "tiles/s", curves.tile_rate(lane, edges)),
        ("GPU busy", "%", curves.gpu_busy_percent(lane, edges)),
    ):
        if not np.isnan(values).all():  # Outside the loop these are 0, and must not seem to hold.
            yield from process.counter(name, unit, edges, np.nan_to_num(values))
    for name, unit, field, scale in (
        ("GPU utilisation", "%", "utilization", 100),
        ("GPU memory", "GiB", "memory_bytes", 1 / GIB),
        ("GPU power", "W", "power_w", 1),
        ("GPU clock", "MHz", "sm_clock_mhz", 1),
        ("GPU temperature", "C", "temperature_c", 1),
    ):
        yield from process.counter(
            name, unit, edges, scale * curves.gpu_reading(lane, field, edges)
        )


def _verdict(timeline: Timeline, summary: Summary) -> Slice:
    verdict = summary.verdict
    args = {
        "status": summary.status + (f": {summary.message}" if summary.message else ""),
        "evidence": " ".join(verdict.evidence),
        "advice": " ".join(each.text for each in suggestions(verdict, summary.tiles_per_second)),
        **{label.lower(): text for label, text in work_rows(timeline.run, summary)},
    }
    return Slice(f"verdict: {verdict.cause}", 0, timeline.now, args)


def _notices(timeline: Timeline) -> Iterator[Slice]:
    for event in sorted(timeline.messages, key=lambda event: event.t):
        if line := notices.describe(event):
            yield Slice(line, event.t, event.t)


def _phases(lane: Lane) -> Iterator[Slice]:
    phases = sorted(lane.phases, key=lambda phase: phase.t)
    for phase, end in zip(phases, [*(later.t for later in phases[1:]), lane.now], strict=True):
        yield Slice(words(phase.name), phase.t, end)


def _alerts(summary: Summary, lane: int) -> Iterator[Slice]:
    for alert in sorted(summary.alerts, key=lambda alert: alert.start_s):
        if alert.lane == lane:
            args = {"message": alert.message, "evidence": " ".join(alert.evidence)}
            args |= {"advice": alert.advice} if alert.advice else {}
            args |= {f"stack of {s.who}": " < ".join(s.frames) for s in alert.stacks if s.frames}
            start, end = alert.start_s * SECOND, (alert.start_s + alert.duration_s) * SECOND
            yield Slice(f"stall: {alert.cause}", start, end, args)


def _in_order(series: Series, start: str = "start", worker: float | None = None) -> Iterator[int]:
    """Rows by their start, the longer first. Those with no start are left out."""
    wanted = ~np.isnan(series[start])
    rows = np.flatnonzero(wanted if worker is None else wanted & (series["worker"] == worker))
    return map(int, rows[np.lexsort((-series["t"][rows], series[start][rows]))])


def _spans(name: str, series: Series, worker: float | None = None) -> Iterator[Slice]:
    for row in _in_order(series, worker=worker):
        yield Slice(name, series["start"][row], series["t"][row])


def _about(lane: Lane, series: Series, row: int, *counts: str) -> Record:
    opened = lane.slides.get(int(series["slide"][row]))
    return ({"slide": opened.facts.id} if opened else {}) | {
        name: int(value) for name in counts if not math.isnan(value := series[name][row])
    }


def _turns(lane: Lane) -> Iterator[Slice]:
    """A batch records its stages' lengths, so they are laid back to back, as in the charts."""
    batches, waits = lane.batches, lane.waits
    for row in _in_order(batches):
        parts: list[Slice] = []
        end = batches["t"][row]
        for stage in reversed(LOOP_STAGES):
            if (length := batches[f"{stage}_ns"][row]) > 0:
                parts.insert(0, Slice(words(stage), end - length, end))
                end -= length
        args = _about(lane, batches, row, "index", "tiles", "x", "y", "ready", "merged")
        yield Slice(
            "rolled up" if "merged" in args else "batch",
            batches["start"][row],
            batches["t"][row],
            args,
            parts,
        )
    last = batches["t"].max(initial=0)
    if len(waits) and waits["t"][-1] > last:
        yield Slice("loader wait", max(last, waits["start"][-1]), waits["t"][-1], {"open": True})


def _model_runs(lane: Lane) -> Iterator[Slice]:
    batches = lane.batches
    for row in _in_order(batches, "compute_start"):
        start = batches["compute_start"][row]
        for stage in lane.head.origin.device_stages:
            if (length := batches[f"{stage}_ns"][row]) > 0:
                yield Slice(
                    words(stage), start, start + length, {"index": int(batches["index"][row])}
                )
                start += length


def _copies(lane: Lane) -> Iterator[Slice]:
    batches = lane.batches
    for row in _in_order(batches, "copy_start"):
        start, length = batches["copy_start"][row], batches["copy_ns"][row]
        if length > 0:
            yield Slice("copy", start, start + length, {"index": int(batches["index"][row])})


def _jobs(lane: Lane, worker: float) -> Iterator[Slice]:
    jobs = lane.jobs
    for row in _in_order(jobs, worker=worker):
        args = _about(lane, jobs, row, "job", "tiles", "bytes_read", "pixels_decoded", "merged")
        for name in _JOB_TIMES:
            if not math.isnan(spent := jobs[f"{name}_ns"][row]):
                args[f"{name}_ms"] = round(float(spent) / MS, 3)
        yield Slice(
            "rolled up" if "merged" in args else "job", jobs["start"][row], jobs["t"][row], args
        )
