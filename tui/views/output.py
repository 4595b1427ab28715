"""What a watched command has printed."""

import os
import re
from pathlib import Path
from typing import ClassVar

from textual.binding import BindingType

from wsiprof.tui.canvas import ACCENT, MUTED, Canvas
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import View

_TAIL_BYTES = 1 << 17
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class OutputView(View):
    """Always shows the log's end, wherever the playhead is."""

    TITLE = "Output"
    HAS_TIME_AXIS = False
    BINDINGS: ClassVar[list[BindingType]] = [("up", "move(-1)"), ("down", "move(1)")]

    def __init__(self, log: Path) -> None:
        super().__init__()
        self._path = log
        self._read_as: tuple[int, int] | None = None
        self._lines: list[str] = []
        self._back = 0

    def action_move(self, rows: int) -> None:
        self._back = max(0, self._back - rows)
        self.redraw()

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        inside = canvas.panel("Output", self._path.name)
        try:
            self._read(inside.width)
        except OSError:
            inside.centre(f"{self._path} cannot be read.")
            return
        if not self._lines:
            inside.centre("The command has printed nothing.")
        self._back = min(self._back, max(0, len(self._lines) - inside.height))
        end = len(self._lines) - self._back
        for y, line in enumerate(self._lines[max(0, end - inside.height) : end]):
            inside.text(0, y, line)
        canvas.footnote([("↑↓", ACCENT), (" scroll", MUTED)])

    def _read(self, width: int) -> None:
        with self._path.open("rb") as file:
            length = file.seek(0, os.SEEK_END)
            if (length, width) == self._read_as:
                return
            file.seek(max(0, length - _TAIL_BYTES))
            text = _ESCAPES.sub("", file.read().decode(errors="replace")).removesuffix("\n")
        self._read_as = length, width
        # A progress bar redraws its line after each carriage return, and only the last counts.
        lines = (line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in text.split("\n"))
        self._lines = [
            line[at : at + width]
            for line in lines
            for at in range(0, len(line) or bool(text), width)
        ]
