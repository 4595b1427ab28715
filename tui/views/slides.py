"""The cohort: how far it has got, each lane's pace, and a row for each slide."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from textual.binding import BindingType

from wsiprof.analysis.report import cohort_rows, lanes
from wsiprof.analysis.report.cohort import describe_cohort, mark_outliers, slide_cause, slide_rows
from wsiprof.analysis.report.ranks import merge_cohorts
from wsiprof.analysis.report.summary_types import Cohort, LaneSummary, SlideSummary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio
from wsiprof.tui.canvas import ACCENT, BOLD, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import WIDE, View, visible_rows
from wsiprof.tui.widgets.charts import meter
from wsiprof.units import NA, SECOND, clock, count, number, percent, plural

_Row = tuple[SlideSummary, Lane]
_ORDERS: dict[str, Callable[[SlideSummary], tuple[object, ...]]] = {
    "in order": lambda row: (),
    "slowest first": cohort_rows.worst_first,
}
# Going through ten thousand slides takes too long to do at every frame of a live run.
_REFRESH_NS_PER_SLIDE = SECOND // 4000


class SlidesView(View):
    """Shows the whole run wherever the playhead is, so that any slide can be jumped to."""

    TITLE = "Slides"
    HAS_TIME_AXIS = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("s", "next_order"),
        ("enter", "go_to_slide"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._order = 0
        self._chosen: int | None = None
        self._selected = 0
        self._rows: list[_Row] = []
        self._cohort: Cohort | None = None
        self._refreshed: tuple[int, object] | None = None

    def action_move(self, rows: int) -> None:
        self.action_select(self._selected + rows)

    def action_select(self, position: int) -> None:
        self._chosen = max(0, position)
        self.redraw()

    def action_next_order(self) -> None:
        self._order, self._refreshed = (self._order + 1) % len(_ORDERS), None
        self.action_select(0)

    async def action_go_to_slide(self) -> None:
        if self._rows:
            row, lane = self._rows[self._selected]
            if (tally := lane.tallies.by_slide.get(row.number)) and tally.batches:
                await self.app.run_action(f"go_to({row.rank}, {row.lane}, {tally.end})")
            else:
                self.app.notify("No batch of this slide has run", timeout=2)

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        self._refresh(frame)
        assert self._cohort is not None
        lines = cohort_rows.cohort_rows(self._cohort)
        paces = _paces(frame)
        lane_rows = min(len(paces), max(2, canvas.height // 5)) + 2 if len(paces) > 1 else 0
        top, middle, table = canvas.rows(len(lines) + 2, lane_rows, None)
        inside = top.panel("Cohort", "whole run")
        for y, (label, text) in enumerate(lines):
            inside.text(0, y, label, MUTED)
            inside.text(11, y, text, BOLD if not y else PLAIN)
        if lane_rows:
            _draw_lanes(middle, paces)
        self._draw_table(table, frame)

    def _refresh(self, frame: Frame) -> None:
        now = sum(timeline.now for timeline in frame.sessions) // len(frame.sessions)
        state = [timeline.status for timeline in frame.sessions]
        then, old_state = self._refreshed or (0, None)
        if old_state == state and now - then < len(self._rows) * _REFRESH_NS_PER_SLIDE:
            return
        self._refreshed, self._rows, cohorts = (now, state), [], []
        for timeline in frame.sessions:
            rows = slide_rows(timeline, judged=False)
            cohorts.append((timeline.head, describe_cohort(timeline, rows)))
            for row in rows:
                row.rank = timeline.head.share.rank if timeline.head.share else None
                self._rows.append((row, timeline.lanes[row.lane]))
        self._cohort, share = cohorts[0][1], frame.sessions[0].head.share
        if share and len(cohorts) > 1:
            mark_outliers(rows := [row for row, _ in self._rows])
            self._cohort = merge_cohorts(cohorts, rows)
        key = list(_ORDERS.values())[self._order]
        self._rows.sort(key=lambda pair: key(pair[0]))

    def _draw_table(self, canvas: Canvas, frame: Frame) -> None:
        order = list(_ORDERS)[self._order]
        inside = canvas.panel("Slides", f"{len(self._rows):,} tried, {order}")
        if not self._rows:
            inside.centre("No slide has been opened.")
            return
        canvas.footnote(
            [
                *(("s", ACCENT), (" sort  ", MUTED), ("↑↓", ACCENT), (" select  ", MUTED)),
                *(("enter", ACCENT), (" go there", MUTED)),
            ]
        )
        self._selected = min(len(self._rows) - 1, self._position(frame))
        wide = inside.width >= WIDE - 4
        name_width = min(48, inside.width - (86 if wide else 56))
        _draw_cells(inside, name_width, wide, _HEADINGS, MUTED)
        shown = visible_rows(self._selected, len(self._rows), inside.height - 1)
        for y, position in enumerate(shown, start=1):
            row, lane = self._rows[position]
            if row.status != "failed":
                row = replace(row, cause=slide_cause(lane, row.number))
            is_bad = cohort_rows.has_failed(row)
            ink = Ink("bad" if is_bad else "warning" if row.outlier else None)
            line = inside.area(0, y, None, 1)
            if position == self._selected:
                line.fill(ink := Ink("accent", reverse=True))
            line.on_click(f"select({position})")
            if row.message:
                line.area(0, 0, name_width).text(0, 0, f"✗ {row.id}", ink)
                line.text(name_width + 2, 0, _without_folder(row, lane), ink)
            else:
                _draw_cells(line, name_width, wide, _cells(row), ink)

    def _position(self, frame: Frame) -> int:
        """That of the slide at the playhead, until the user picks one."""
        if self._chosen is not None:
            return self._chosen
        now = frame.snapshot.slide
        places = (
            position
            for position, (row, lane) in enumerate(self._rows)
            if now and lane is frame.lane and row.number == now.slide
        )
        return next(places, 0)


_HEADINGS = ("  slide", "tiles", "tiles/s", "time", "wait", "lane", "layout", "verdict")


def _cells(row: SlideSummary) -> tuple[str, ...]:
    mark = (
        "✗" if row.failed_tiles else "!" if row.outlier else "▸" if row.status == "running" else " "
    )
    return (
        f"{mark} {row.id}",
        count(row.tiles),
        number(row.tiles_per_second),
        clock(row.seconds) if (row.seconds or 0) >= 60 else number(row.seconds, " s"),
        percent(row.loader_wait_fraction),
        cohort_rows.lane_name(row.rank, row.lane, short=True),
        cohort_rows.layout(row),
        cohort_rows.outcome(row),
    )


def _without_folder(row: SlideSummary, lane: Lane) -> str:
    """Why a slide failed, which its path would push off the screen."""
    message = row.message or ""
    for path in lane.head.slide_paths[row.number : row.number + 1]:
        message = message.replace(path, path.rpartition("/")[2])
    return message


def _draw_cells(
    line: Canvas, name_width: int, wide: bool, cells: tuple[str, ...], ink: Ink
) -> None:
    name, tiles, rate, seconds, wait, lane, layout, verdict = cells
    line.area(0, 0, name_width).text(0, 0, name, ink)
    x = name_width
    numbers = [(tiles, 9), (rate, 8), *([(seconds, 9), (wait, 6), (lane, 6)] if wide else [])]
    for text, width in numbers:
        line.right(x := x + width, 0, text, ink)
    width = 24 if wide else 18
    line.area(x + 2, 0, width).text(0, 0, layout, ink)
    line.text(x + width + 3, 0, verdict, ink)


def _paces(frame: Frame) -> list[tuple[LaneSummary, str]]:
    """Each lane, stragglers first, and what it is doing."""
    each = [lane for timeline in frame.sessions for lane in timeline.lanes.values()]
    marked = lanes.mark_stragglers([lanes.pace_of(lane) for lane in each])
    paces = zip(marked, map(_doing, each), strict=True)
    return sorted(paces, key=lambda pace: pace[0].straggler is None)


def _doing(lane: Lane) -> str:
    opened = lane.slide_at(lane.now)
    return (opened.facts.id if opened else "starting") if lane.is_going else "ended"


def _draw_lanes(canvas: Canvas, paces: list[tuple[LaneSummary, str]]) -> None:
    inside = canvas.panel("Lanes", "tiles/s")
    if len(paces) > inside.height:
        canvas.footnote(f"{len(paces) - inside.height} more; `report` lists all")
    fastest = max(lane.tiles_per_second or 0 for lane, _ in paces)
    for y, (lane, doing) in enumerate(paces[: inside.height]):
        ink = Ink("warning") if lane.straggler else PLAIN
        name = cohort_rows.lane_name(lane.rank, lane.lane, short=True)
        inside.text(0, y, f"{name:<4} {lane.device or NA}", ink)
        inside.right(20, y, number(lane.tiles_per_second), ink._replace(bold=True))
        meter(inside.area(21, y, 10, 1), ratio(lane.tiles_per_second, fastest) or 0, ACCENT)
        inside.text(32, y, f"{plural(lane.slides or 0, 'slide')}, {lane.straggler or doing}", ink)
