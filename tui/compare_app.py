"""The app of `compare --tui`: choose a result to read about, and choose the baseline."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from wsiprof.compare.comparison import Row, compare
from wsiprof.compare.sides import Side
from wsiprof.tui.themed import ThemedApp
from wsiprof.tui.views.comparison import Board, ComparisonView


class CompareApp(ThemedApp[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number + 1), f"use_baseline({number})") for number in range(9)),
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("enter,b", "use_selected"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown,space", "page(1)"),
        Binding("t", "next_theme"),
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
    ]

    def __init__(self, sides: Sequence[Side], rows: list[Row], theme: str | None = None) -> None:
        """`rows` are the comparison with the first side."""
        super().__init__(theme)
        self._sides, self._rows, self._known = sides, rows, {0: rows}
        self._selected, self._busy = len(sides[0]), False
        self._view = ComparisonView()

    def compose(self) -> ComposeResult:
        yield self._view

    def on_mount(self) -> None:
        self._draw()

    def _draw(self) -> None:
        self._view.show(Board(self._rows, self._selected, self._busy, self.palette))

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        yield from super().get_system_commands(screen)
        yield SystemCommand("Quit", "Key q", self.action_quit)

    def action_select(self, position: int) -> None:
        self._selected, self._view.first_line = position % len(self._rows), 0
        self._draw()

    def action_move(self, direction: int) -> None:
        self.action_select(self._selected + direction)

    def action_page(self, direction: int) -> None:
        self._view.turn_page(direction)

    def action_use_selected(self) -> None:
        self.action_use_baseline(self._rows[self._selected].side)

    def action_use_baseline(self, side: int) -> None:
        if side < len(self._sides):
            self.run_worker(self._rebase(side), exclusive=True)

    async def _rebase(self, side: int) -> None:
        if side not in self._known:
            self._busy = True
            self._draw()
            # A cohort's embeddings take a while to read.
            self._known[side] = await asyncio.to_thread(compare, self._sides, side)
        before, self._rows, self._busy = self._rows, self._known[side], False
        if self._rows[self._selected].side == side:
            # A baseline has little to say, so the one that it replaced is shown against it.
            others = [n for n, row in enumerate(self._rows) if row.comparison]
            self._selected = next((n for n in others if not before[n].comparison), others[0])
        self.action_select(self._selected)
