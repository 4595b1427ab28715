"""Each stage's mean and p95: for the loop, and for the workers that overlap it."""

import numpy as np

from wsiprof.analysis.metrics.stats import StageStats
from wsiprof.analysis.metrics.window import pressure_some
from wsiprof.analysis.report.models import model_rows
from wsiprof.analysis.report.sampled import work_shares
from wsiprof.analysis.timeline.series import ratio
from wsiprof.themes import GLYPHS
from wsiprof.tui.canvas import BOLD, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.charts import STAGE_NAMES, meter
from wsiprof.units import NA, number, percent, printable

_MEAN_END, _P95_END, _SHARE_END = 18, 24, 29
_SAMPLED_STAGES = {
    "loader_wait": "waiting",
    "preprocess": "before model",
    "forward": "model",
    "write": "after model",
    "other": "other",
}
_SAMPLED_WORK = {
    "reading": "decode",
    "transform": "preprocess",
    "blocked": "storage",
    "queueing": "loader_wait",
}


def _table(canvas: Canvas, title: str) -> Canvas:
    inside = canvas.panel(title)
    canvas.right(_SHARE_END + 3, 0, " mean   p95 part ", MUTED)
    return inside


def _short(ms: float | None) -> str:
    """In five cells, so that a space is left between the columns."""
    return number(ms) if ms is None or ms < 9999.5 else f"{number(ms / 1000)}s".replace(",", "")


def _row(
    canvas: Canvas, y: int, label: str, stats: StageStats | None, share: float | None, key: str
) -> None:
    canvas.text(0, y, label, PLAIN if stats else MUTED)
    if stats is None:
        canvas.right(_MEAN_END, y, NA, MUTED)
        return
    canvas.right(_MEAN_END, y, _short(stats.mean_ms), BOLD)
    canvas.right(_P95_END, y, _short(stats.p95_ms))
    if share is not None:
        canvas.right(_SHARE_END, y, percent(share))
        meter(canvas.area(_SHARE_END + 1, y, None, 1), share, Ink(key), GLYPHS[key])


def _draw_shares(canvas: Canvas, rows: list[tuple[str, float | None, str]]) -> None:
    """Each row is a label, a share, and the key of its look."""
    for y, (label, share, key) in enumerate(rows):
        canvas.text(0, y, label, MUTED if share is None else PLAIN)
        canvas.right(_MEAN_END, y, percent(share), MUTED if share is None else BOLD)
        meter(canvas.area(_MEAN_END + 1, y, None, 1), share or 0, Ink(key), GLYPHS[key])


def draw_loop_stages(canvas: Canvas, frame: Frame) -> None:
    if frame.lane.head.origin.sampled:
        shares = frame.snapshot.window.shares if frame.snapshot.window else {}
        rows = [(name, shares.get(stage), stage) for stage, name in _SAMPLED_STAGES.items()]
        _draw_shares(canvas.panel("Loop, sampled"), rows)
        return
    inside, snapshot = _table(canvas, "Loop, ms"), frame.snapshot
    shares = snapshot.window.shares if snapshot.window else {}
    # Tiles that the GPU decodes are there already, so no copy is waited for.
    second = "gpu_decode" if shares.get("gpu_decode") else "ready_wait"
    for y, stage in enumerate(("loader_wait", second, "preprocess", "forward", "write")):
        _row(inside, y, STAGE_NAMES[stage], snapshot.stages[stage], shares.get(stage), stage)
    copy = snapshot.stages["copy"]
    overlapped = f"copy {number(copy.mean_ms)} ms · " if copy else ""
    canvas.footnote(f"{overlapped}other {percent(shares.get('other'), 1)}")


def draw_models(canvas: Canvas, frame: Frame) -> Canvas:
    """A line for each model, with its part of the forward time. Returns the rest of the canvas."""
    models = model_rows(frame.timeline)
    whole, shown = sum(each.forward_seconds for each in models), models[: canvas.height // 5]
    lines, rest = canvas.rows(len(shown), None)
    width = min(24, max((len(each.name) for each in shown), default=0))
    if 0 < len(shown) < len(models):
        shown = shown[:-1]
        lines.text(2, len(shown), f"+{len(models) - len(shown)} more models", MUTED)
    for y, each in enumerate(shown):
        share = ratio(each.forward_seconds, whole)
        lines.text(2, y, printable(each.name)[:width], BOLD)
        figures = f"{each.tiles:>10,} tiles {number(each.tiles_per_second):>7} tiles/s alone"
        x = lines.runs(width + 3, y, [(figures, PLAIN), (f" {percent(share):>4} ", MUTED)])
        meter(
            lines.area(x, y, lines.width - x - 2, 1), share or 0, Ink("forward"), GLYPHS["forward"]
        )
    return rest


def _draw_timed_work(inside: Canvas, frame: Frame) -> None:
    stages, lane = frame.snapshot.stages, frame.lane
    job = stages["worker_batch"]
    # Only the blocks reader tells the two apart, and a run may mix readers.
    apart = job and stages["decode"] and stages["decode"].count == job.count
    rows = [("open", "reader_open", "other"), ("storage", "storage", "storage")]
    rows.append(("decode", "decode", "decode") if apart else ("read", "reader_read", "decode"))
    if lane.head.origin.times_dataset:
        rows[1:] = [rows[2], ("transform", "transform", "preprocess")]
    for y, (label, stage, key) in enumerate(rows):
        stats = stages[stage]
        share = ratio(stats.total_ms, job.total_ms) if stats and job else None
        _row(inside, y, label, stats, share, key)
    _row(inside, 3, "whole job", job, None, "other")


def draw_worker_stages(canvas: Canvas, frame: Frame) -> None:
    lane, window = frame.lane, frame.snapshot.window
    if lane.head.origin.sampled:
        inside, work = canvas.panel("Workers, sampled"), work_shares(lane, window) if window else {}
        _draw_shares(inside, [(name, work.get(name), key) for name, key in _SAMPLED_WORK.items()])
    else:
        _draw_timed_work(inside := _table(canvas, "Workers, ms"), frame)
    batches = lane.batches
    ready = batches["ready"][batches.between(window.start, window.end) if window else slice(0)]
    ready = ready[~np.isnan(ready)]
    cores = f"{number(window.cores_used if window else None)}/{lane.head.machine.usable_cores}"
    x = 0
    for label, value in (
        ("busy", percent(window.workers.busy if window else None)),
        ("queue", f"{ready.mean():.0f}" if len(ready) else NA),
        ("cores", cores),
    ):
        x = inside.runs(x, 4, [(f"{label} ", MUTED), (value, BOLD)]) + 2
    for scope in ("cgroup", "host"):
        shares = pressure_some(frame.timeline, window, scope) if window else {}
        if any(share is not None for share in shares.values()):
            canvas.footnote("PSI " + " ".join(f"{r} {percent(s)}" for r, s in shares.items()))
            break
