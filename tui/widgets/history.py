"""Throughput, the loop's stages, PSI and stalls, on one time axis."""

import numpy as np

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.timeline.series import Floats, known
from wsiprof.events import RESOURCES
from wsiprof.tui.canvas import MUTED, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets import charts
from wsiprof.tui.widgets.charts import GUTTER
from wsiprof.units import NA, SECOND, number


def draw_history(canvas: Canvas, frame: Frame) -> None:
    """Taller panels gain a throughput chart, and then a PSI row for each resource."""
    shares = frame.snapshot.window.shares if frame.snapshot.window else {}
    stages = [stage for stage in charts.STAGE_NAMES if shares.get(stage) is not None]
    if canvas.width < 100:
        stages = [stage for stage in stages if (shares[stage] or 0) >= 0.005] or stages
    labels = {
        **charts.STAGE_NAMES,
        "preprocess": "prep",
        "ready_wait": "copy",
        "loader_wait": "wait",
    }
    names = labels if canvas.width < 100 else charts.STAGE_NAMES
    shows_rate = canvas.height >= 11 and not frame.lane.head.origin.sampled
    inside = canvas.panel(
        "Throughput / Loop time" if shows_rate else "Loop time",
        charts.legend((stage, stage, names[stage]) for stage in stages),
    )
    edges = frame.edges(inside.width - GUTTER)
    held, lengths = charts.loop_coverage(frame, edges)

    pressure_rows = 3 if inside.height >= 14 else 1
    rate_rows = (inside.height - pressure_rows) * 2 // 5 if shows_rate else 0
    rate, _, stack, pressure = inside.rows(rate_rows, int(rate_rows > 0), None, pressure_rows)
    if rate_rows:
        _throughput(rate, frame, spans.tiles(frame.lane, held) * SECOND / lengths)
    spent = spans.stage_ns(frame.lane, held)
    stack.right(GUTTER - 1, 0, "100%", MUTED)
    stack.right(GUTTER - 1, stack.height - 1, "0%", MUTED)
    by_stage = {stage: values / lengths for stage, values in spent.items()}
    charts.stacked_chart(stack.area(GUTTER, 0), by_stage, np.nan_to_num(lengths))
    _pressure(pressure, frame, edges)
    charts.time_axis(canvas.area(2 + GUTTER, canvas.height - 1, len(lengths)), frame, edges)
    charts.click_to_seek(inside.area(GUTTER, 0), edges)


def _throughput(canvas: Canvas, frame: Frame, rates: Floats) -> None:
    ceiling = frame.snapshot.ceiling
    top = ceiling or known(np.fmax.reduce(rates))
    chart = canvas.area(GUTTER, 0)
    if ceiling:
        label = "┄ ceiling "
        chart.text(0, 0, label.rjust(chart.width, "┄"), MUTED)
        chart = chart.area(0, 1)
    charts.area_chart(chart, rates, top, Ink("accent"))
    canvas.right(GUTTER - 1, 0, number(top), MUTED)
    canvas.right(GUTTER - 1, canvas.height - 1, "tiles/s", MUTED)


def _pressure(canvas: Canvas, frame: Frame, edges: Floats) -> None:
    """The cgroup's pressure where there is any to read, since the host's counts strangers."""
    for scope in ("cgroup", "host"):
        shares = {
            r: spans.pressure_share(frame.timeline, f"{scope}_{r}_some", edges) for r in RESOURCES
        }
        if not all(np.isnan(values).all() for values in shares.values()):
            break
    else:
        reason = frame.timeline.limits.get("host PSI", "no samples in this span")
        canvas.text(0, 0, f"{'PSI':>{GUTTER - 1}} {NA}: {reason}", MUTED)
        return
    worst = sorted(RESOURCES, key=lambda resource: -np.nansum(shares[resource]))
    for y, resource in enumerate(RESOURCES if canvas.height > 1 else worst[:1]):
        canvas.right(GUTTER - 1, y, f"PSI {resource[:3]}", MUTED)
        charts.area_chart(canvas.area(GUTTER, y, None, 1), shares[resource], 1, Ink("storage"))
