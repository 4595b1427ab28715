"""A watched command's whole time as one bar, and as a row for each part."""

from wsiprof.analysis.metrics.job import JobPart
from wsiprof.analysis.report.job_rows import bar_widths, look, part_cells
from wsiprof.tui.canvas import BOLD, MUTED, PLAIN, Canvas, Ink
from wsiprof.units import percent


def draw_job_bar(canvas: Canvas, parts: list[JobPart]) -> None:
    """Each part that has the room bears its name and its share."""
    canvas.on_click("app.evidence")
    x, whole = canvas.text(0, 0, "job ", MUTED), sum(part.seconds for part in parts)
    for part, width in zip(parts, bar_widths(parts, canvas.width - x), strict=True):
        colour, glyph = look(part)
        canvas.text(x, 0, glyph * width, Ink(colour))
        name = part.label if part.name in ("loop", "model_load") else part.name
        labels = (f" {name} {percent(part.seconds / whole)} ", f" {name} ")
        if label := next((each for each in labels if len(each) + 2 <= width), None):
            canvas.text(x + (width - len(label)) // 2, 0, label, Ink(colour, bold=True))
        x += width


def draw_job_parts(canvas: Canvas, parts: list[JobPart]) -> None:
    draw_job_bar(canvas, parts)
    y = 2
    for part, (name, seconds, share, note) in zip(parts, part_cells(parts), strict=True):
        colour, glyph = look(part)
        canvas.area(0, y, 19).runs(0, 0, [(f"{glyph} ", Ink(colour)), (name, PLAIN)])
        canvas.right(28, y, seconds, BOLD)
        canvas.right(33, y, share)
        y += max(
            1,
            canvas.area(35, y).paragraph(
                0, note, MUTED, most=max(1, (canvas.height - 2) // len(parts))
            ),
        )
