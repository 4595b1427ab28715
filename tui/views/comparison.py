"""Results side by side: their intervals, where each one's time goes, and what differs."""

import math
from dataclasses import dataclass
from itertools import accumulate

from rich.cells import cell_len

from wsiprof.compare import wording
from wsiprof.compare.comparison import Row
from wsiprof.themes import GLYPHS, Palette
from wsiprof.tui.canvas import ACCENT, BOLD, BORDER, MUTED, PLAIN, Canvas, Ink, Run, wrap
from wsiprof.tui.widgets.bars import BAR, BAR_KEY, BAR_MUTED, draw_keys
from wsiprof.tui.widgets.charts import STAGE_NAMES
from wsiprof.tui.widgets.drawn import Painted
from wsiprof.units import number, plural

_FINDINGS = {"faster": Ink("good", bold=True), "slower": Ink("bad", bold=True)}
_FIGURES = (8, 10, 14, 24)
_LEAST_PLOT, _LABEL, _LEAST_DETAILS = 15, 16, 7
_STACKED = ("forward", "gpu_decode", "preprocess", "ready_wait", "write", "loader_wait", "other")
_KEYS = [
    ("q", "quit", "quit"),
    ("↑↓", "select", "move(1)"),
    ("enter", "make it the baseline", "use_selected"),
    ("1-9", "baseline", "use_baseline(0)"),
    ("t", "theme", "next_theme"),
]


@dataclass(frozen=True)
class Board:
    """`busy` means that the rows for a new baseline are still being worked out."""

    rows: list[Row]
    selected: int
    busy: bool
    palette: Palette | None


class ComparisonView(Painted[Board]):
    DEFAULT_CSS = "ComparisonView { height: 1fr; }"
    first_line = 0
    _page = 1

    def turn_page(self, direction: int) -> None:
        self.first_line += direction * self._page
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.turn_page(1)

    def on_mouse_scroll_up(self) -> None:
        self.turn_page(-1)

    def draw(self, canvas: Canvas, frame: Board) -> None:
        room = canvas.height - 5 - _LEAST_DETAILS
        count = max(1, min(len(frame.rows), room))
        first = max(0, frame.selected - count + 1)
        shown = range(first, first + count)
        bars = count + 2 if room >= 2 * count + 2 else 0
        header, table, stages, details, keys = canvas.rows(1, count + 3, bars, None, 1)
        _draw_header(header, frame)
        _draw_table(table, frame, shown)
        _draw_stages(stages, frame.rows)
        self._draw_details(details, frame.rows[frame.selected])
        keys.fill(BAR)
        draw_keys(keys, _KEYS)

    def _draw_details(self, canvas: Canvas, row: Row) -> None:
        inside = canvas.panel(wording.title(row))
        lines = [
            ("" if position else label, line)
            for label, text in wording.details(row)
            for position, line in enumerate(wrap(text, inside.width - _LABEL))
        ]
        self._page = max(1, inside.height - 1)
        self.first_line = max(0, min(self.first_line, len(lines) - inside.height))
        shown = lines[self.first_line : self.first_line + inside.height]
        for y, (label, line) in enumerate(shown):
            warns = label in ("Problem", "Different work")
            inside.text(0, y, label, Ink("warning", bold=True) if warns else MUTED)
            inside.text(_LABEL, y, line, BOLD if label == "Explained by" else PLAIN)
        if len(shown) < len(lines):
            span = f"{self.first_line + 1}-{self.first_line + len(shown)} of {len(lines)}"
            canvas.footnote(f"lines {span} · page up, page down")


def _draw_header(canvas: Canvas, board: Board) -> None:
    canvas.fill(BAR)
    badge = " COMPARING " if board.busy else " COMPARE "
    runs = [(" wsiprof ", BAR_KEY), (badge, Ink("accent", bold=True, reverse=True))]
    x = canvas.runs(0, 0, [*runs, (f" {plural(len(board.rows), 'result')}  ", BAR_MUTED)])
    labels = dict.fromkeys(label for row in board.rows for label in row.entry.labels)
    rest = canvas.area(x, 0)
    rest.right(rest.width, 0, f"{' · '.join(labels)} ", Ink("warning", "surface"))


def _name_width(rows: list[Row], most: int) -> int:
    return max(8, min(most, max(cell_len(wording.cells(row)[0]) for row in rows) + 5))


def _both_ends(name: str, width: int) -> str:
    """Names that are compared tend to begin alike, and a bench result's ends with its model."""
    name, head = name.replace(".json", ""), width // 3
    return name if len(name) <= width else f"{name[:head]}…{name[head + 1 - width :]}"


def _draw_table(canvas: Canvas, board: Board, shown: range) -> None:
    rows = board.rows
    part = f"{shown.start + 1}-{shown.stop} of {len(rows)}" if len(shown) < len(rows) else ""
    inside = canvas.panel("Speed", part)
    canvas.footnote(wording.legend(rows))
    width = _name_width(rows, inside.width - sum(_FIGURES))
    names, *figures, findings, plot = inside.columns(width, *_FIGURES, None)
    ends = [end for row in rows if (c := row.comparison) for end in (c.low, c.high) if end]
    reach = max([math.log(1.1), *(abs(math.log(end)) for end in ends)])
    plotted = plot.width >= _LEAST_PLOT

    def line(y: int, cells: tuple[str, ...], name: Ink, figure: Ink, finding: Ink) -> None:
        names.text(4, y, _both_ends(cells[0], names.width - 4), name)
        for column, text in zip(figures, cells[1:-1], strict=True):
            column.right(column.width, y, text, figure)
        findings.text(2, y, cells[-1], finding)

    line(0, wording.HEADINGS, MUTED, MUTED, MUTED)
    if plotted:
        plot.text(0, 0, f"{math.exp(-reach):.2f}x", MUTED)
        plot.text((plot.width - 1) // 2, 0, "1", MUTED)
        plot.right(plot.width, 0, f"{math.exp(reach):.2f}x", MUTED)
    for y, position in enumerate(shown, 1):
        row, chosen = rows[position], position == board.selected
        ink = _FINDINGS.get(row.comparison.finding, PLAIN) if row.comparison else ACCENT
        names.runs(0, y, [("▸" if chosen else " ", ACCENT), (str(row.side + 1), MUTED)])
        line(y, wording.cells(row), ACCENT if chosen else PLAIN, PLAIN, ink)
        inside.area(0, y, None, 1).on_click(f"app.select({position})")
        if plotted:
            _draw_interval(plot.area(0, y, None, 1), row, reach, ink)


def _draw_interval(canvas: Canvas, row: Row, reach: float, ink: Ink) -> None:
    middle = (canvas.width - 1) // 2
    canvas.text(middle, 0, "│", BORDER)
    if (found := row.comparison) and found.low and found.speedup and found.high:
        low, at, high = (
            middle + round(math.log(ratio) / reach * middle)
            for ratio in (found.low, found.speedup, found.high)
        )
        canvas.text(low, 0, "━" * (high - low + 1), ink)
        canvas.text(at, 0, "●", ink)


def _draw_stages(canvas: Canvas, rows: list[Row]) -> None:
    inside = canvas.panel("Loop time, µs a tile")
    times = [[row.entry.us_per_tile[stage] or 0 for stage in _STACKED] for row in rows]
    key: list[Run] = []
    for stage, column in zip(_STACKED, zip(*times, strict=True), strict=True):
        if any(column):
            key += [(f" {GLYPHS[stage]}", Ink(stage)), (f" {STAGE_NAMES[stage]}", MUTED)]
    canvas.footnote(key)
    width = _name_width(rows, inside.width - sum(_FIGURES))
    names, totals, _, bars = inside.columns(width, _FIGURES[0], 2, None)
    scale = bars.width / (max(map(sum, times)) or 1)
    for y, (row, spent) in enumerate(zip(rows, times, strict=True)):
        names.text(1, y, str(row.side + 1), MUTED)
        names.text(4, y, _both_ends(row.entry.name, names.width - 4))
        totals.right(totals.width, y, number(sum(spent) or None))
        x = 0
        for stage, end in zip(_STACKED, accumulate(spent), strict=True):
            x = bars.text(x, y, GLYPHS[stage] * (round(end * scale) - x), Ink(stage))
