"""How each stage's latency is spread, and which batches were slowest."""

from typing import ClassVar

import numpy as np
from textual.binding import BindingType

from wsiprof.analysis.metrics.stages import stage_durations, stage_sketches
from wsiprof.analysis.metrics.stats import bin_values, describe, describe_sketch
from wsiprof.analysis.timeline.series import Floats, known
from wsiprof.tui.canvas import ACCENT, BOLD, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import WIDE, View, visible_rows
from wsiprof.tui.widgets import charts
from wsiprof.tui.widgets.slide_picture import draw_slide
from wsiprof.units import MS, NA, SECOND, clock, number, plural

_MAX_LISTED = 200
_HISTOGRAMS = {
    "reader_read": ("worker read", "decode"),
    "worker_batch": ("worker job", "decode"),
    "loader_wait": ("loader wait", "loader_wait"),
    "copy": ("copy", "ready_wait"),
    "ready_wait": ("copy wait", "ready_wait"),
    "preprocess": ("preprocess", "preprocess"),
    "forward": ("forward", "forward"),
    "write": ("write", "write"),
}
# Each sortable column: its heading, and the field of a batch that it shows.
_SORTS = (
    ("total", None),
    ("wait", "loader_wait_ns"),
    ("copy", "copy_ns"),
    ("prep", "preprocess_ns"),
    ("model", "forward_ns"),
    ("write", "write_ns"),
)
_DECADES = ("10µs", "100µs", "1ms", "10ms", "100ms", "1s", "10s", "100s")
_LEAST_EXPONENT = -2


class BatchesView(View):
    TITLE = "Batches"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("s", "next_sort"),
        ("enter", "go_to_batch"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._sort = self._selected = 0
        self._ends: list[int] = []

    def action_move(self, rows: int) -> None:
        self.action_select(self._selected + rows)

    def action_select(self, position: int) -> None:
        self._selected = max(0, min(len(self._ends) - 1, position))
        self.redraw()

    def action_next_sort(self) -> None:
        self.action_sort((self._sort + 1) % len(_SORTS))

    def action_sort(self, column: int) -> None:
        self._sort = column
        self.action_select(0)

    async def action_go_to_batch(self) -> None:
        if self._ends:
            await self.app.run_action(f"seek({self._ends[self._selected]})")

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        if frame.lane.head.origin.sampled:
            canvas.panel("Batches").centre(f"{NA}: they cannot be seen from outside the job.")
            return
        pitch = 3 if canvas.height >= 44 else 2 if canvas.height >= 32 else 1
        histograms, lower = canvas.rows(2 + pitch * len(_HISTOGRAMS), None)
        shows_map = canvas.width >= WIDE and frame.timeline.head.origin.plans_slides
        table, place = lower.columns(None, canvas.width - 96 if shows_map else 0)
        _draw_histograms(histograms, frame, pitch)
        chosen = self._draw_table(table, frame)
        if place.width:
            batches = frame.lane.batches
            opened = (
                frame.snapshot.slide
                if chosen is None
                else frame.lane.slides.get(int(batches["slide"][chosen]))
            )
            index = -1 if chosen is None else int(batches["index"][chosen])
            draw_slide(place.panel("The selected batch"), frame, opened, only_batch=index)

    def _draw_table(self, canvas: Canvas, frame: Frame) -> int | None:
        """Returns the selected batch's row in the lane."""
        batches = frame.lane.batches
        span = batches.between(*frame.axis)
        rows = span.start + np.flatnonzero(np.isnan(batches["merged"][span]))
        merged = batches.count(span) - len(rows)
        note = f"of {plural(len(rows), 'batch')} in view"
        if merged:
            note += f", and {merged:,} rolled up"
        inside = canvas.panel("Slowest batches, ms", note)
        canvas.footnote(
            [
                ("s", ACCENT),
                (" sort  ", MUTED),
                ("↑↓", ACCENT),
                (" select  ", MUTED),
                ("enter", ACCENT),
                (" go there", MUTED),
            ]
        )
        sorts = _sorts(frame)
        columns = [
            batches[name][rows] if name else batches["t"][rows] - batches["start"][rows]
            for _, name in sorts
        ]
        order = np.argsort(-np.nan_to_num(columns[self._sort]), kind="stable")[:_MAX_LISTED]
        self._ends = [int(end) for end in batches["t"][rows][order]]
        self._selected = max(0, min(self._selected, len(order) - 1))
        if not len(order):
            why = "was kept apart from the others" if merged else "has ended"
            inside.centre(f"No batch {why} in this span of time.")
            return None

        pitch = 8 if inside.width >= 84 else 7
        ends = [16 + pitch * (column + 1) for column in range(len(_SORTS))]
        inside.text(0, 0, "time", MUTED)
        inside.right(16, 0, "batch", MUTED)
        inside.text(ends[-1] + 3, 0, "first tile x,y", MUTED)
        for column, ((heading, _), end) in enumerate(zip(sorts, ends, strict=True)):
            sorted_by = column == self._sort
            label = f"▼{heading}" if sorted_by else heading
            inside.right(end, 0, label, ACCENT if sorted_by else MUTED)
            inside.area(end - pitch, 0, pitch, 1).on_click(f"sort({column})")
        for y, position in enumerate(
            visible_rows(self._selected, len(order), inside.height - 1), start=1
        ):
            line, within = inside.area(0, y, None, 1), int(order[position])
            row = rows[within]
            ink = Ink("accent", reverse=True) if position == self._selected else PLAIN
            line.fill(ink)
            line.on_click(f"select({position})")
            seconds = batches["t"][row] / SECOND
            line.text(0, 0, f"{clock(seconds)}.{int(seconds % 1 * 10)}", ink)
            line.right(16, 0, f"{batches['index'][row]:.0f}", ink)
            for column, end in enumerate(ends):
                value = number(known(columns[column][within] / MS))
                line.right(end, 0, value, ink._replace(bold=column == self._sort))
            place = f"{batches['x'][row]:.0f},{batches['y'][row]:.0f}"
            if max(len(frame.timeline.head.slide_paths), len(frame.lane.slides)) > 1:
                place += f" #{batches['slide'][row] + 1:.0f}"
            line.text(ends[-1] + 3, 0, place, ink)
        return int(rows[order[self._selected]])


def _decodes_on_gpu(frame: Frame) -> bool:
    """Its tiles are on the GPU already, so decoding is shown in place of the copy."""
    batches = frame.lane.batches
    return bool((batches["gpu_decode_ns"][batches.between(*frame.axis)] > 0).any())


def _sorts(frame: Frame) -> list[tuple[str, str | None]]:
    swaps = _decodes_on_gpu(frame)
    return [("decode", "gpu_decode_ns") if swaps and s[0] == "copy" else s for s in _SORTS]


def _histograms(frame: Frame) -> dict[str, tuple[str, str]]:
    swapped = (
        {"copy": ("gpu_decode", ("GPU decode", "gpu_decode"))} if _decodes_on_gpu(frame) else {}
    )
    return dict(swapped.get(stage, (stage, look)) for stage, look in _HISTOGRAMS.items())


def _draw_histograms(canvas: Canvas, frame: Frame, pitch: int) -> None:
    lane = frame.lane
    durations, weights = stage_durations(lane, *frame.axis), {}
    shown = _histograms(frame)
    described = {stage: describe(durations[stage]) for stage in shown}
    title = "Latency"
    if lane.bucket_ns and lane.is_whole(*frame.axis):
        for stage, sketch in stage_sketches([lane]).items():
            durations[stage], weights[stage] = bin_values(sketch), sketch.counts
            described[stage] = describe_sketch(sketch)
    elif lane.is_merged(*frame.axis):
        title += ", but for what is rolled up"
    inside = canvas.panel(title)
    canvas.right(canvas.width - 1, 0, " ms:  p50    p95    max ", MUTED)
    left, width = 12, max(1, inside.width - 12 - 21)
    longest = max(float(durations[stage].max(initial=1)) for stage in shown)
    decades = min(len(_DECADES) - 1, int(np.log10(longest)) + 1 - _LEAST_EXPONENT)
    for position, (stage, (label, colour)) in enumerate(shown.items()):
        row, stats = inside.area(0, position * pitch, None, pitch), described[stage]
        row.text(0, pitch - 1, label, PLAIN if stats else MUTED)
        if stats is None:
            row.right(row.width - 14, pitch - 1, NA, MUTED)
            continue
        # Square roots keep a handful of slow batches visible beside thousands of usual ones.
        heights = np.sqrt(_log_counts(durations[stage], weights.get(stage), width, decades))
        heights = np.where(heights > 0, np.maximum(heights / heights.max(), 1 / (8 * pitch)), 0)
        charts.area_chart(row.area(left, 0, width), heights, 1, Ink(colour))
        for end, value in ((14, stats.p50_ms), (7, stats.p95_ms), (0, stats.max_ms)):
            row.right(row.width - end, pitch - 1, number(value), BOLD if end == 14 else PLAIN)
    for decade, name in enumerate(_DECADES[: decades + 1]):
        x = 2 + left + decade * width // decades - len(name) // 2
        canvas.text(x, canvas.height - 1, name, MUTED)


def _log_counts(milliseconds: Floats, weights: list[int] | None, bins: int, decades: int) -> Floats:
    places = (np.log10(np.maximum(milliseconds, 1e-9)) - _LEAST_EXPONENT) / decades * bins
    return np.bincount(np.clip(places, 0, bins - 1).astype(int), weights, bins).astype(np.float64)
