"""The whole run in one object: what `report --json` prints."""

from dataclasses import replace

import numpy as np

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.alerts import Alert, alerts_until
from wsiprof.analysis.diagnosis.verdict import judge
from wsiprof.analysis.diagnosis.warnings import run_warnings
from wsiprof.analysis.diagnosis.whole_job import judge_job
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.metrics.gpu_work import energy_joules, model_tflops
from wsiprof.analysis.metrics.job import job_parts
from wsiprof.analysis.metrics.progress import phase_seconds
from wsiprof.analysis.metrics.stacks import call_tree, group_dumps, hottest, samples_between
from wsiprof.analysis.metrics.stages import OWN_STAGES, whole_run_stats
from wsiprof.analysis.metrics.window import measure
from wsiprof.analysis.metrics.workers import worker_times
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.changes import applied_changes, declined_changes
from wsiprof.analysis.report.cohort import describe_cohort, slide_rows
from wsiprof.analysis.report.lanes import describe_lane
from wsiprof.analysis.report.limits import limits
from wsiprof.analysis.report.merge import Part, merge, on_shared_gpus
from wsiprof.analysis.report.models import feature_checks, model_rows
from wsiprof.analysis.report.sampled import sampled_shares
from wsiprof.analysis.report.summary_types import AlertSummary, Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.analysis.timeline.timeline import SCOPES, Timeline
from wsiprof.units import SECOND

_NOT_OF_ALERTS = ("steps", "predicted_speedup")


def summarise(timeline: Timeline) -> Summary:
    running = timeline.running_lanes
    whole = _merge_lanes(running) if len(running) > 1 else _summarise_lane(running[0])
    stages, rows = whole_run_stats(running), slide_rows(timeline)
    parts = job_parts(timeline, timeline.now, timeline.command.main_loop)
    elsewhere = [lane for lane in timeline.all_lanes if lane.loop != running[0].loop]
    # A script's own stages and its stalls are of interest in whichever loop they fall.
    named = whole_run_stats([*running, *elsewhere]) if elsewhere else {}
    stages |= {name: stats for name, stats in named.items() if name not in OWN_STAGES}
    alerts = [
        replace(_summarise_alert(alert), message=f"in another loop: {alert.message}")
        for lane in elsewhere
        for alert in alerts_until(lane, timeline.now)
    ]
    return replace(
        whole,
        job=parts,
        energy_joules=energy_joules(running),
        models=model_rows(timeline),
        sampled=sampled_shares(running),
        applied=applied_changes(timeline),
        declined=declined_changes(timeline),
        verdict=judge_job(timeline, parts, whole.verdict, whole.loop_fractions or {}),
        alerts=sorted([*whole.alerts, *alerts], key=lambda alert: alert.start_s),
        # The ranks of a watched script may all read one slide.
        slides=len({row.number for row in rows if row.status != "skipped"}),
        stages=stages,
        stages_seen=[name for name, stats in stages.items() if stats],
        per_slide=rows,
        cohort=describe_cohort(timeline, rows),
    )


def _merge_lanes(lanes: list[Lane]) -> Summary:
    parts = {}
    for lane in lanes:
        summary = _summarise_lane(lane)
        described = describe_lane(lane.number, summary, lane.engine, len(lane.slides))
        parts[lane.number] = Part(summary, [described])
    merged = merge(parts, "lane", rates_add=not lanes[0].head.origin.plans_slides)
    if not (merged.loop_span_s and any(lane.shares_gpu for lane in lanes)):
        return merged
    # Each one's warm-up and CUDA events take in the other's kernels, so only NVML can tell.
    gpus = {lane.gpu.uuid: lane for lane in lanes if lane.gpu}
    busy = [_device_busy(lane, *merged.loop_span_s) for lane in gpus.values()]
    return on_shared_gpus(merged, ratio(total(np.array(busy)), len(busy)))


def _device_busy(lane: Lane, start_s: float, end_s: float) -> float:
    edges = np.array([start_s, end_s]) * SECOND
    others = np.nan_to_num(spans.others_busy(lane, edges))
    return float(np.maximum(0, spans.gauge_mean(lane.gpu_busy, "fraction", edges) - others)[0])


def _summarise_lane(lane: Lane) -> Summary:
    """All but the stages and the slides, which are worked out for the lanes together."""
    timeline = lane.timeline
    now, told = lane.now, timeline.messages
    window = measure(lane, 0, now)
    shares = window.shares if window else {}
    dropped = [event for event in told if isinstance(event, ev.Dropped)]
    if (tiles := lane.tiles_until(now)) is not None:
        tiles += sum(event.tiles for event in dropped if event.lane == lane.number)
    failed_slides = len({event.slide for event in told if isinstance(event, ev.SlideFailed)})
    slides = [opened.facts for opened in lane.slides.values()]
    feeding = ("loader_wait", "ready_wait", "preprocess", "gpu_decode")
    pipeline = [shares.get(stage) for stage in feeding]
    lines = [(notices.describe(e), isinstance(e, ev.SlideFailed | ev.TilesFailed)) for e in told]
    rss = timeline.system["rss_bytes"]
    return Summary(
        status=timeline.status,
        message=timeline.end.message if timeline.end else None,
        labels=notices.lane_labels(lane),
        tiles=tiles,
        timed_batches=0 if tiles is None else lane.batches.count(),
        slides=len(slides) + failed_slides,
        failed_slides=failed_slides,
        failed_tiles=sum(len(e.coords) for e in told if isinstance(e, ev.TilesFailed)),
        dropped_events=sum(event.count for event in dropped),
        ceiling_tiles_per_second=lane.model_alone,
        tiles_per_second=ratio(tiles and tiles * SECOND, window.end - window.start)
        if window
        else None,
        end_to_end_seconds=now / SECOND,
        phases=phase_seconds(lane, now),
        gpu_busy_fraction=window.gpu_busy if window else None,
        loader_wait_fraction=shares.get("loader_wait"),
        data_pipeline_fraction=total(np.array(pipeline, np.float64)),
        forward_fraction=shares.get("forward"),
        loop_fractions=shares or None,
        read_amplification=window.workers.read_amplification if window else None,
        read_amplification_estimated=any(slide.reader != "blocks" for slide in slides),
        cores_used=window.cores_used if window else None,
        peak_rss_bytes=None if np.isnan(rss).all() else int(np.nanmax(rss)),
        stages={},
        loop_span_s=(window.start / SECOND, window.end / SECOND) if window else None,
        exit_code=timeline.end.exit_code if timeline.end else None,
        pressure={scope: _pressure(timeline, scope) for scope in SCOPES},
        alerts=[_summarise_alert(alert) for alert in alerts_until(lane, now)],
        verdict=judge(lane, window, with_steps=True),
        embeddings=[event.path for event in told if isinstance(event, ev.EmbeddingsSaved)],
        failures=[line for line, failed in lines if line and failed],
        notices=[line for line, failed in lines if line and not failed],
        limits=limits(lane, window),
        warnings=run_warnings(lane, now),
        workers=worker_times(lane, window.start, window.end) if window else [],
        stacks=_hottest_functions(lane),
        kernel_trace=lane.kernel_trace.trace if lane.kernel_trace else None,
        model_tflops=model_tflops(lane),
        card_tflops=lane.ceiling.card_tflops if lane.ceiling and lane.model_alone else None,
        checks=feature_checks(told),
        gpu_decode_error=_decode_error([e for e in told if isinstance(e, ev.DecodeChecked)]),
    )


def _decode_error(checks: list[ev.DecodeChecked]) -> dict[str, float] | None:
    if not checks:
        return None
    return {"max": max(c.max_error for c in checks), "mean": max(c.mean_error for c in checks)}


def _summarise_alert(alert: Alert) -> AlertSummary:
    return AlertSummary(
        start_s=alert.start / SECOND,
        duration_s=(alert.end - alert.start) / SECOND,
        message=alert.message,
        open=alert.open,
        stacks=group_dumps(alert.dumps),
        **{
            name: value for name, value in vars(alert.verdict).items() if name not in _NOT_OF_ALERTS
        },
    )


def _hottest_functions(lane: Lane) -> dict[str, dict[str, float]] | None:
    sampled = {role: samples_between(lane, role, 0, lane.now) for role in ("loop", "workers")}
    return {
        role: hottest(call_tree(lane, samples)) for role, samples in sampled.items() if samples
    } or None


def _pressure(timeline: Timeline, scope: str) -> dict[str, dict[str, int | None]]:
    def growth(name: str) -> int | None:
        increase = timeline.system.increase(name)
        return None if increase is None else int(increase)

    return {
        resource: {f"{kind}_us": growth(f"{scope}_{resource}_{kind}") for kind in ("some", "full")}
        for resource in ev.RESOURCES
    }
