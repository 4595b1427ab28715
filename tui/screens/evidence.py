"""The figures behind the verdict, or behind one alert."""

from wsiprof.analysis.diagnosis.alerts import explain
from wsiprof.analysis.diagnosis.rules.machine import describe_split
from wsiprof.analysis.diagnosis.suggestions import suggestions
from wsiprof.analysis.diagnosis.verdict import Verdict
from wsiprof.analysis.metrics.stacks import group_dumps
from wsiprof.analysis.metrics.window import Window, measure, pressure_some
from wsiprof.analysis.metrics.workers import job_split
from wsiprof.analysis.report.changes import applied_changes, change_rows, declined_changes
from wsiprof.analysis.report.job_rows import check_lines, model_lines, part_cells
from wsiprof.analysis.report.limits import limits
from wsiprof.analysis.report.models import feature_checks, model_rows
from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.timeline import SCOPES
from wsiprof.events import Output
from wsiprof.tui.screens.dialog import Dialog, Section
from wsiprof.tui.widgets.charts import STAGE_NAMES
from wsiprof.units import NA, SECOND, clock, number, percent, printable


def verdict_dialog(snapshot: Snapshot) -> Dialog:
    verdict, window, lane = snapshot.verdict, snapshot.window, snapshot.lane
    rate = window.tiles_per_second if window else None
    end = lane.timeline.end
    failure = [("failed", end.message)] if end and end.message else []
    output = [(clock(e.t / SECOND), e.text) for e in snapshot.told if isinstance(e, Output)]
    return Dialog(
        f"Verdict: {verdict.cause}",
        [
            ("Evidence", failure + _reasoning(verdict, rate)),
            (
                "Changed from outside",
                change_rows(applied_changes(lane.timeline), declined_changes(lane.timeline)),
            ),
            ("The whole job", _job(snapshot)),
            (
                "Models",
                model_lines(model_rows(lane.timeline)) + check_lines(feature_checks(snapshot.told)),
            ),
            _readings(lane, window),
            ("Other stages", _other_stages(snapshot)),
            ("Notices", [(clock(time / SECOND), text) for time, text in snapshot.notices[-200:]]),
            ("Limits", list(limits(lane, window).items())),
            ("Printed by libraries", output),
        ],
    )


def _job(snapshot: Snapshot) -> list[tuple[str, str]]:
    return [
        (name, ", ".join(filter(None, cells))) for name, *cells in part_cells(snapshot.job or [])
    ]


def _other_stages(snapshot: Snapshot) -> list[tuple[str, str]]:
    """A watched loop's stages that no view has a row for."""
    return [
        (printable(name[:20]), f"{stats.count:,} times, mean {number(stats.mean_ms)} ms")
        for name in ("loader_start", "slide_gap", *snapshot.lane.named_stages)
        if (stats := snapshot.stages.get(f"{name} (named)") or snapshot.stages.get(name))
    ]


def alert_dialog(lane: Lane, number_in_run: int) -> Dialog:
    alert = explain(lane, lane.detector.stalls[number_in_run], lane.now)
    lasted = f"{(alert.end - alert.start) / SECOND:.1f} s{' so far' if alert.open else ''}"
    rows = [
        ("symptom", f"{alert.message.capitalize()}; it lasted {lasted}."),
        ("cause", alert.cause),
        *_reasoning(alert.verdict, None),
    ]
    readings = _readings(lane, measure(lane, alert.start, alert.end))
    stacks = [
        (f"Stack of {stack.who}: {stack.state}", [("", frame) for frame in stack.frames])
        for stack in group_dumps(alert.dumps)
    ] or [
        ("Stacks", [(NA, lane.timeline.limits.get("stacks", "none were dumped during this stall"))])
    ]
    return Dialog(
        f"Stall at {clock(alert.start / SECOND)}", [("Evidence", rows), readings, *stacks]
    )


def _reasoning(verdict: Verdict, rate: float | None) -> list[tuple[str, str]]:
    also = [("also", ", ".join(verdict.other_causes))] if verdict.other_causes else []
    advice = [
        (label, line)
        for each in suggestions(verdict, rate)
        for label, line in zip(("advice", "command"), each, strict=True)
        if line
    ]
    return [*also, ("seen", " ".join(verdict.evidence)), *advice]


def _readings(lane: Lane, window: Window | None) -> Section:
    if window is None:
        return "Readings", []
    load = window.workers
    working = "no job ended in this span"
    if split := job_split(lane, window.start, window.end):
        working = describe_split(f"in a job {percent(load.busy)} of the time; of that,", split)
    shares = [(name, window.shares[stage]) for stage, name in STAGE_NAMES.items()]
    rows = [
        ("throughput", number(window.tiles_per_second, " tiles/s")),
        ("GPU busy", percent(window.gpu_busy)),
        ("loop", ", ".join(f"{name} {percent(share)}" for name, share in shares if share)),
        ("workers", working.removesuffix(".")),
        ("amplification", number(load.read_amplification, "x")),
        ("cores", f"{number(window.cores_used)} of {lane.head.machine.usable_cores}"),
    ]
    for scope in SCOPES:
        some = pressure_some(lane.timeline, window, scope).items()
        rows.append((f"PSI {scope}", ", ".join(f"{r} {percent(share, 1)}" for r, share in some)))
    return f"Readings from {clock(window.start / SECOND)} to {clock(window.end / SECOND)}", rows
