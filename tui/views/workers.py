"""A lane for the loop, the queue and each reader worker."""

from typing import ClassVar

from textual.binding import BindingType

from wsiprof.tui.canvas import Canvas
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import View
from wsiprof.tui.widgets.lanes import draw_lanes


class WorkersView(View):
    TITLE = "Workers"
    BINDINGS: ClassVar[list[BindingType]] = [("up", "move(-1)"), ("down", "move(1)")]

    def __init__(self) -> None:
        super().__init__()
        self._first = self._hidden = 0

    def action_move(self, rows: int) -> None:
        if not self._hidden:
            super().action_move(rows)
        self._first = max(0, min(self._hidden, self._first + rows))
        self.redraw()

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        self._hidden = draw_lanes(canvas, frame, frame.recent_axis, self._first)
