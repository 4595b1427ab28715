"""Bars, area charts and the time axis. In a chart's values, NaN is drawn as nothing."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from wsiprof.analysis.series import Floats
from wsiprof.themes import GLYPHS
from wsiprof.tui.canvas import BORDER, MUTED, PLAIN, Canvas, Ink, Run
from wsiprof.tui.frame import Frame
from wsiprof.units import SECOND, clock

GUTTER = 8
EIGHTHS = np.array(list(" ▁▂▃▄▅▆▇█"))
STAGE_NAMES = {
    "forward": "forward",
    "preprocess": "preprocess",
    "ready_wait": "copy wait",
    "write": "write",
    "loader_wait": "loader wait",
    "other": "other",
}


def meter(canvas: Canvas, fraction: float | None, ink: Ink, glyph: str = "━") -> None:
    """A one-line bar. Any share above zero shows."""
    if fraction is None:
        return
    filled = min(canvas.width, max(fraction >= 0.005, round(fraction * canvas.width)))
    canvas.text(0, 0, glyph * filled, ink)
    if glyph == "━":
        canvas.text(filled, 0, "─" * (canvas.width - filled), BORDER)


def area_chart(canvas: Canvas, values: Floats, top: float | None, ink: Ink) -> None:
    """One column for each value. A measured zero keeps a faint baseline, unlike a gap."""
    measured = ~np.isnan(values)
    levels = np.rint(np.clip(np.nan_to_num(values) / (top or 1), 0, 1) * canvas.height * 8)
    for y in range(canvas.height):
        row = np.clip(levels - 8 * (canvas.height - 1 - y), 0, 8).astype(int)
        # A tall chart fades downwards, since a solid block would outshine everything else.
        strength = 90 - 45 * y // canvas.height
        inks = [Ink(f"{ink.colour}:{strength}") if canvas.height > 3 else ink] * len(values)
        if y == canvas.height - 1:
            flat = measured & (row == 0)
            row[flat] = 1
            inks = [BORDER if is_flat else inks[0] for is_flat in flat.tolist()]
        canvas.cells(0, y, EIGHTHS[row].tolist(), inks)


def stacked_chart(canvas: Canvas, shares: Mapping[str, Floats], known: Floats) -> None:
    """The loop's stages from the bottom up, in the columns where `known` is above zero."""
    stages = [stage for stage in STAGE_NAMES if stage != "other"]
    tops = np.cumsum([np.nan_to_num(shares[stage]) for stage in stages], axis=0) * canvas.height
    glyphs = np.array([*(GLYPHS[stage] for stage in STAGE_NAMES), " "])
    inks = [*(Ink(stage) for stage in STAGE_NAMES), PLAIN]
    blank = len(inks) - 1
    inks += [Ink("forward", f"{stage}:30") for stage in STAGE_NAMES]
    for y in range(canvas.height):
        floor = canvas.height - 1 - y
        # The model's edge is the one that matters, so it gets eighths of a cell, over a tint of
        # the stage above it.
        edge = np.rint((tops[0] - floor) * 8).astype(int)
        partial = (edge >= 1) & (edge <= 7) & (known > 0)
        middle = np.where(partial, (tops[0] + floor + 1) / 2, floor + 0.5)
        stage = np.where(known > 0, (tops <= middle).sum(axis=0), blank)
        characters = np.where(partial, EIGHTHS[np.clip(edge, 0, 8)], glyphs[stage])
        numbers = stage + partial * (blank + 1)
        canvas.cells(0, y, characters.tolist(), [inks[number] for number in numbers.tolist()])


def legend(names: Iterable[tuple[str, str, str]]) -> list[Run]:
    """From each entry's glyph key, colour role and label."""
    runs: list[Run] = []
    for key, colour, label in names:
        glyph = GLYPHS[key].replace("█", "■")  # A full block would join the chart beneath it.
        runs += [(f"{'  ' * bool(runs)}{glyph}", Ink(colour)), (f" {label}", MUTED)]
    return runs


def time_axis(row: Canvas, frame: Frame, edges: Floats) -> None:
    """Times along a panel's bottom edge, with a mark under each stall."""
    span = (edges[-1] - edges[0]) / SECOND
    steps = (0.02, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 900, 3600, 14400, 86400)
    step = next((s for s in steps if s / span * row.width >= 11), steps[-1])
    marked = stall_columns(frame, edges)
    for x in np.flatnonzero(marked).tolist():
        row.text(x, 0, "━", Ink("bad"))
    starts = marked & ~np.append(False, marked[:-1])
    for tick in range(
        max(0, math.ceil(edges[0] / SECOND / step)), int(edges[-1] / SECOND / step) + 1
    ):
        seconds = round(tick * step, 3)
        digits = f"{seconds % 1:.{2 if step < 0.1 else 1}f}"[1:] if step < 1 else ""
        label = f" {clock(seconds)}{digits} "
        x = int((seconds * SECOND - edges[0]) / (edges[1] - edges[0])) - len(label) // 2
        if 0 <= x <= row.width - len(label) and not starts[x : x + len(label)].any():
            row.text(x, 0, label, Ink("bad") if marked[x + len(label) // 2] else MUTED)
    for x in np.flatnonzero(starts).tolist():
        row.text(x, 0, "!", Ink("bad", bold=True, reverse=True))


def stall_columns(frame: Frame, edges: Floats) -> np.typing.NDArray[np.bool_]:
    marked = np.zeros(len(edges) - 1, bool)
    for stall in frame.snapshot.stalls:
        if (stall.end or edges[-1]) > edges[0]:
            marked |= (edges[1:] > stall.start) & (edges[:-1] < (stall.end or edges[-1]))
    return marked


def click_to_seek(canvas: Canvas, edges: Floats) -> None:
    for x, time in enumerate(edges[1:].tolist()):
        canvas.area(x, 0, 1).on_click(f"app.seek({int(time)})")


def loop_coverage(frame: Frame, edges: Floats) -> tuple[Floats, Floats]:
    """The edges held within the time that the loop has accounted for, and the spans between them.

    A span is NaN where there is none, so that dividing by it leaves the column empty.
    """
    timeline = frame.timeline
    first = timeline.steady_start or timeline.now
    held = np.clip(edges, first, max(first, timeline.accounted_until(frame.snapshot.at)))
    lengths = np.diff(held)
    return held, np.where(lengths > 0, lengths, np.nan)
