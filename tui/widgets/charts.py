"""Bars, area charts and the time axis. In a chart's values, NaN is drawn as nothing."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.timeline.series import Floats
from wsiprof.themes import GLYPHS
from wsiprof.tui.canvas import BORDER, MUTED, PLAIN, Canvas, Ink, Run
from wsiprof.tui.frame import Frame
from wsiprof.units import SECOND, clock

GUTTER = 8
# Arrays of objects hand out the same strings each time, instead of making new ones.
EIGHTHS = np.array(list(" ▁▂▃▄▅▆▇█"), object)
STAGE_NAMES = {
    "forward": "forward",
    "gpu_decode": "GPU decode",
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
    rows = eighths(np.rint(np.fmax(values / (top or 1), 0) * canvas.height * 8), canvas.height)
    flat = ~np.isnan(values) & (rows[-1] == 0)
    rows[-1, flat] = 1
    for y, characters in enumerate(EIGHTHS[rows].tolist()):
        # A tall chart fades downwards, since a solid block would outshine everything else.
        shade = Ink(f"{ink.colour}:{90 - 45 * y // canvas.height}") if canvas.height > 3 else ink
        inks = [shade] * len(values)
        if y == canvas.height - 1:
            inks = [BORDER if is_flat else shade for is_flat in flat.tolist()]
        canvas.cells(0, y, characters, inks)


def eighths(levels: Floats, height: int) -> NDArray[np.int64]:
    """How full each cell is, by row from the top, for bars that are `levels` eighths tall."""
    floors = np.arange(8 * max(1, height) - 8, -1, -8)[:, None]
    return np.minimum(np.maximum(levels[..., None, :] - floors, 0), 8).astype(np.int64)


def stacked_chart(canvas: Canvas, shares: Mapping[str, Floats], known: Floats) -> None:
    """The loop's stages from the bottom up, in the columns where `known` is above zero."""
    stages = [stage for stage in STAGE_NAMES if stage != "other"]
    tops = np.fmax([shares[stage] for stage in stages], 0).cumsum(axis=0) * canvas.height
    glyphs = np.array([*(GLYPHS[stage] for stage in STAGE_NAMES), " "], object)
    inks = [*(Ink(stage) for stage in STAGE_NAMES), PLAIN]
    blank = len(inks) - 1
    inks += [Ink("forward", f"{stage}:30") for stage in STAGE_NAMES]
    floors = np.arange(max(1, canvas.height))[::-1, None]
    # The model's edge is the one that matters, so it gets eighths of a cell, over a tint of the
    # stage above it.
    edge = eighths(np.rint(tops[0] * 8), canvas.height)
    partial = (edge % 8 > 0) & (known > 0)
    middle = np.where(partial, (tops[0] + floors + 1) / 2, floors + 0.5)
    stage = np.where(known > 0, (tops[:, None] <= middle).sum(axis=0), blank)
    paint(
        canvas, np.where(partial, EIGHTHS[edge], glyphs[stage]), stage + partial * (blank + 1), inks
    )


def paint(canvas: Canvas, characters: NDArray[Any], numbers: NDArray[Any], inks: list[Ink]) -> None:
    """Draw rows of characters, each in the ink that its number picks."""
    for y, (row, picks) in enumerate(zip(characters.tolist(), numbers.tolist(), strict=True)):
        canvas.cells(0, y, row, [inks[pick] for pick in picks])


def legend(names: Iterable[tuple[str, str, str]]) -> list[Run]:
    """From each entry's glyph key, colour role and label."""
    runs: list[Run] = []
    for key, colour, label in names:
        glyph = GLYPHS[key].replace("█", "■")  # A full block would join the chart beneath it.
        runs += [(f"  {glyph}" if runs else glyph, Ink(colour)), (f" {label}", MUTED)]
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


def stall_columns(frame: Frame, edges: Floats) -> NDArray[np.bool_]:
    marked = np.zeros(len(edges) - 1, bool)
    for stall in frame.snapshot.stalls:
        if (stall.end or edges[-1]) > edges[0]:
            marked |= (edges[1:] > stall.start) & (edges[:-1] < (stall.end or edges[-1]))
    return marked


def click_to_seek(canvas: Canvas, edges: Floats) -> None:
    canvas.area(0, 0, len(edges) - 1).on_click(lambda x: f"app.seek({int(edges[x + 1])})")


def loop_coverage(frame: Frame, edges: Floats) -> tuple[Floats, Floats]:
    """The edges held within the time that the loop has accounted for, and the spans between them.

    A span is NaN where there is none, so that dividing by it leaves the column empty.
    """
    lane = frame.lane
    first = lane.steady_start or lane.now
    held = np.clip(edges, first, max(first, lane.accounted_until(frame.snapshot.at)))
    lengths = np.diff(held)
    return held, np.where(lengths > 0, lengths, np.nan)
