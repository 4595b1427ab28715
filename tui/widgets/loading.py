"""What is shown while a large session is being read."""

from wsiprof.tui.canvas import BOLD, Canvas
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.headline import cause_title, verdict_panel
from wsiprof.units import SECOND, clock, number, percent


def draw_loading(canvas: Canvas, frame: Frame) -> None:
    reached = f"Reading the session: {clock(frame.timeline.now / SECOND)}"
    summary = frame.saved_summary
    if summary is None:
        canvas.centre(f"{reached} so far")
        return
    box, rest = canvas.rows(7, None)
    inside = verdict_panel(box, *cause_title(summary.verdict.cause), "whole run")
    figures = (
        f"{number(summary.tiles_per_second)} tiles/s   "
        f"ceiling {number(summary.ceiling_tiles_per_second)}   "
        f"GPU busy {percent(summary.gpu_busy_fraction)}   "
        f"loader wait {percent(summary.loader_wait_fraction)}"
    )
    inside.text(0, 0, figures, BOLD)
    inside.paragraph(2, " ".join(summary.verdict.evidence))
    rest.centre(f"{reached} of {clock(summary.end_to_end_seconds)}")
