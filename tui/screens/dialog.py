"""A scrolling box of text over the views."""

from collections.abc import Sequence
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from wsiprof.units import printable

Section = tuple[str, Sequence[tuple[str, str]]]


class Dialog(ModalScreen[str | None]):
    """Each section is a heading over rows of a label and its text."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape,q,enter,e,question_mark", "dismiss")]
    HINT = "↑↓ scroll · esc close"

    def __init__(self, title: str, sections: Sequence[Section]) -> None:
        super().__init__()
        self._heading = title
        self._sections = sections

    def compose(self) -> ComposeResult:
        with VerticalScroll() as box:
            box.border_title = Content(printable(self._heading))
            box.border_subtitle = self.HINT
            yield from self.body()

    def body(self) -> ComposeResult:
        parts: list[RenderableType] = []
        width = max(len(label) for _, rows in self._sections for label, _ in rows)
        for heading, rows in (section for section in self._sections if section[1]):
            table = Table.grid(padding=(0, 2))
            table.add_column(style="bold", width=width)
            table.add_column(overflow="fold")
            for label, text in rows:
                table.add_row(Text(label), Text(printable(text)))
            parts += [Text(), Text(printable(heading), style="bold underline"), table]
        yield Static(Group(*parts[1:]))

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.dismiss()
