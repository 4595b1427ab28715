"""What the views have in common."""

from typing import ClassVar

from textual import events

from wsiprof.tui.canvas import Canvas
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.drawn import Drawn
from wsiprof.tui.widgets.loading import draw_loading

_SMALLEST = (60, 14)
WIDE = 120


class View(Drawn, can_focus=True):
    TITLE: ClassVar[str]
    HAS_TIME_AXIS: ClassVar[bool] = True

    def draw(self, canvas: Canvas, frame: Frame) -> None:
        if canvas.width < _SMALLEST[0] or canvas.height < _SMALLEST[1]:
            canvas.centre("This terminal is too small. wsiprof is made for 80x24 and up.")
        elif frame.loading:
            draw_loading(canvas, frame)
        else:
            self.lay_out(canvas, frame)

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        raise NotImplementedError

    def action_move(self, rows: int) -> None:
        """Move through the view's list. With none, the wheel zooms the time axis."""
        if self.HAS_TIME_AXIS:
            self.app.call_later(self.app.run_action, f"zoom({-rows})")

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.action_move(1)


def visible_rows(selected: int, count: int, room: int) -> range:
    """The rows of a list to show so that the selected one is among them."""
    first = max(0, min(selected - room // 2, count - room))
    return range(first, min(count, first + room))
