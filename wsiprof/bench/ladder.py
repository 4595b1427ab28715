"""From the recording of each pass to a bench result's rungs, and the step that loses most."""

from collections.abc import Sequence
from statistics import median
from typing import Literal

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.suggestions import suggestions
from wsiprof.analysis.metrics.stats import describe
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.bench.result import GpuReadings, Pass, Rung
from wsiprof.units import MS, SECOND, number, percent

# The kernel counts other processes' time in ticks, so less than this may be rounding.
_NOTICEABLE_NS = 50 * MS


def describe_pass(
    timeline: Timeline, resident: tuple[float | None, float | None], expects_io: bool
) -> Pass:
    summary, lane = summarise(timeline), timeline.first_lane
    batches, start = lane.batches, lane.steady_start or 0
    end = float(batches["t"][-1])
    samples, rows = lane.gpu_samples, lane.gpu_samples.between(start, end)

    def mean(name: str) -> float | None:
        values = samples[name][rows]
        return ratio(total(values), int((~np.isnan(values)).sum()))

    minor, major = (timeline.system.increase(f"{kind}_faults") for kind in ("minor", "major"))
    return Pass(
        seconds=(end - start) / SECOND,
        tiles_per_second=(summary.tiles or 0) * SECOND / (end - start),
        first_batch_seconds=float(batches["compute_start"][0] - start) / SECOND,
        loop_fractions=summary.loop_fractions or {},
        cause=summary.verdict.cause,
        minor_faults=None if minor is None else int(minor),
        major_faults=None if major is None else int(major),
        pressure=summary.pressure,
        gpu=GpuReadings(**{name: mean(name) for name in GpuReadings.__struct_fields__})
        if lane.gpu
        else None,
        resident_before=resident[0],
        resident_after=resident[1],
        disturbances=_disturbances(timeline, expects_io),
    )


def _disturbances(timeline: Timeline, expects_io: bool) -> list[str]:
    system, found = timeline.system, []
    span = system.increase("t") or 1
    for resource in ("memory",) if expects_io else ("memory", "io"):
        own = system.increase(f"cgroup_{resource}_some")
        stalled_us = system.increase(f"host_{resource}_some") if own is None else own
        if (share := (stalled_us or 0) * 1000 / span) >= limit.MEMORY_PSI:
            found.append(f"{resource} pressure for {percent(min(1, share))} of the time")
    # CPU pressure would count the run's own workers, so what others took is judged instead.
    taken = sum(system.increase(name) or 0 for name in ("others_cpu_ns", "steal_ns"))
    share = taken / span / timeline.head.machine.usable_cores
    if taken > _NOTICEABLE_NS and share >= limit.CONTENTION_COST:
        found.append(f"other processes took {percent(min(1, share))} of the cores")
    throttled = ratio(*(system.increase(n) for n in ("throttled_periods", "quota_periods")))
    if (throttled or 0) >= limit.QUOTA_THROTTLED:
        found.append("the CPU quota was used up")
    processes = timeline.first_lane.gpu_processes
    if ((processes["others"] > 0) & (processes["others_busy"] != 0)).any():
        found.append("another process used the GPU")
    return found


def describe_rung(passes: list[Pass], timelines: Sequence[Timeline], peak: int | None) -> Rung:
    seconds = [each.seconds for each in passes]
    tables = [timeline.first_lane.batches for timeline in timelines]
    turns = [(batches["t"] - batches["start"]) / MS for batches in tables]
    return Rung(
        samples=passes,
        median_seconds=median(seconds),
        best_seconds=min(seconds),
        worst_seconds=max(seconds),
        tiles_per_second=passes[0].tiles_per_second * seconds[0] / median(seconds),
        batch_latency=describe(np.concatenate(turns)),
        peak_gpu_bytes=peak,
    )


def limiting_step(
    rungs: dict[str, Rung], last_read: Timeline
) -> tuple[Literal["model", "transfer", "reading"], str]:
    """`last_read` is a `read-only` pass, whose verdict says why reading is no faster."""
    reading, verdict = rungs["read-only"], summarise(last_read).verdict
    why = f"Reading alone gives {number(reading.tiles_per_second)} tiles/s."
    if verdict.cause != Cause.UNKNOWN.key:
        signs = [line for line in verdict.evidence if "waits for tiles" not in line]
        why = " ".join([why, *signs[:1], suggestions(verdict, reading.tiles_per_second)[0].text])
    if "wsi" not in rungs:
        return "reading", why
    model, cached, wsi = (rungs[name].median_seconds for name in ("model-only", "cached", "wsi"))
    reached = f"From the slide, the model reaches {percent(model / wsi)} of its own rate."
    if len(reading.samples) == 1:
        reached += " That is from one pass, so it may be chance."
    if 1 - model / wsi < limit.LOOP_COST:
        return "model", f"{reached} The model is the limit."
    if rungs["wsi"].best_seconds <= rungs["model-only"].worst_seconds:
        return "model", f"{reached} That loss is within the spread of the passes."
    cached = min(max(cached, model), wsi)
    if cached - model > wsi - cached:
        share = percent((cached - model) / wsi)
        return "transfer", f"{reached} Copying and preprocessing add {share} of a pass."
    filling = median(each.first_batch_seconds for each in rungs["wsi"].samples)
    if filling > (wsi - cached) / 2 and reading.median_seconds < cached:
        why = "Most of that is the wait for the first batch, which more tiles would dilute."
    return "reading", f"{reached} Reading adds {percent((wsi - cached) / wsi)} of a pass. {why}"
