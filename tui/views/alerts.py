"""Stalls, notices, the limits of what was measured, and whatever libraries printed."""

from typing import ClassVar

from textual.binding import BindingType

from wsiprof.analysis.diagnosis.alerts import Alert, explain
from wsiprof.analysis.metrics.progress import PHASE_NAMES
from wsiprof.analysis.report.limits import limits
from wsiprof.events import EmbeddingsSaved, Output
from wsiprof.tui.canvas import ACCENT, BOLD, MUTED, PLAIN, Canvas, Ink, Run, wrap
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import WIDE, View, visible_rows
from wsiprof.tui.widgets.history import draw_history
from wsiprof.units import SECOND, clock, plural


def alert_runs(alert: Alert, with_cause: bool = True) -> list[Run]:
    seconds = f"{(alert.end - alert.start) / SECOND:.1f} s{'+' if alert.open else ''}"
    return [
        (f"{clock(alert.start / SECOND)} ", MUTED),
        ("STALL ", Ink("bad", bold=True)),
        (f"{seconds:<8}" if with_cause else f"{seconds} ", BOLD),
        (f"{alert.cause:<19} " if with_cause else "", Ink("warning")),
        (alert.message, PLAIN),
    ]


class AlertsView(View):
    """Lists the whole run's alerts wherever the playhead is, so that any can be jumped to."""

    TITLE = "Alerts"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("enter", "open"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._chosen: int | None = None
        self._count = 0

    @property
    def _selected(self) -> int:
        """The newest, until the user picks one."""
        return self._count - 1 if self._chosen is None else min(self._chosen, self._count - 1)

    def action_move(self, rows: int) -> None:
        self.select(self._selected + rows)

    def select(self, number: int) -> None:
        self._chosen = max(0, number)
        self.redraw()

    async def action_open(self, number: int | None = None) -> None:
        if self._count:
            self.select(self._selected if number is None else number)
            await self.app.run_action(f"open_alert({self._selected})")

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        self._count = len(frame.lane.detector.stalls)
        # The chart takes whatever room the lists do not need.
        wanted = max(14, self._count + 2, 2 * len(frame.snapshot.notices) + 8)
        lists = min(wanted, canvas.height * 2 // 3) if canvas.height >= 20 else canvas.height
        history, rest = canvas.rows(None, lists)
        if canvas.width >= WIDE:
            stalls, log = rest.columns(None, None)
        else:
            stalls, log = rest.rows(min(rest.height * 3 // 5, max(4, self._count + 2)), None)
        if history.height:
            draw_history(history, frame)
        self._draw_stalls(stalls, frame)
        _draw_log(log, frame)

    def _draw_stalls(self, canvas: Canvas, frame: Frame) -> None:
        lane = frame.lane
        inside = canvas.panel("Alerts", plural(self._count, "stall"))
        if not self._count:
            inside.centre("No stalls: batches have kept coming, and no worker has stopped or died.")
            return
        canvas.footnote(
            [
                ("↑↓", ACCENT),
                (" select  ", MUTED),
                ("enter", ACCENT),
                (" see the evidence and go there", MUTED),
            ]
        )
        for y, number in enumerate(visible_rows(self._selected, self._count, inside.height)):
            runs = alert_runs(explain(lane, lane.detector.stalls[number], lane.now))
            line = inside.area(0, y, None, 1)
            if number == self._selected:
                line.fill(ink := Ink("accent", reverse=True))
                runs = [(text, ink) for text, _ in runs]
            line.runs(0, 0, runs)
            line.on_click(f"open({number})")


def _draw_log(canvas: Canvas, frame: Frame) -> None:
    snapshot = frame.snapshot
    inside = canvas.panel("Notices, limits and phases")
    entries = [
        (clock(time / SECOND), text, Ink("warning")) for time, text in snapshot.notices[-50:]
    ]
    reasons = limits(frame.lane, snapshot.window).items()
    entries += [("limit", f"{subject}: {reason}", PLAIN) for subject, reason in reasons]
    saved = [event.path for event in snapshot.told if isinstance(event, EmbeddingsSaved)]
    entries += [("saved", path, PLAIN) for path in saved[-3:]]
    printed = [event.text for event in snapshot.told if isinstance(event, Output)]
    entries += [("output", text, MUTED) for text in printed[-inside.height :]]
    lines = [
        ("" if row else label, line, ink)
        for label, text, ink in entries
        for row, line in enumerate(wrap(text, inside.width - 8))
    ]
    phases = [phase for phase in frame.lane.phases if phase.t <= snapshot.at]
    filler = [(clock(phase.t / SECOND), PHASE_NAMES[phase.name], MUTED) for phase in phases]
    for y, (label, line, ink) in enumerate((lines + filler)[: inside.height]):
        inside.text(0, y, label, MUTED)
        inside.text(8, y, line, ink)
    if len(lines) > inside.height:
        canvas.footnote(f"{len(lines) - inside.height} more lines; press e for all notices")
