"""What to do with a run that is still going."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widgets import Button, Static

from wsiprof.tui.screens.dialog import Dialog


class QuitDialog(Dialog):
    """Closes with "stop", "leave", or None to stay."""

    AUTO_FOCUS = "#stop"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("s", "dismiss('stop')"),
        ("l", "dismiss('leave')"),
        ("left", "app.focus_previous"),
        ("right", "app.focus_next"),
    ]
    HINT = ""

    def __init__(self) -> None:
        super().__init__("The run is still going", [])

    def body(self) -> ComposeResult:
        yield Static(
            "Stopping saves the session so far. A run that is left goes on in the background,"
            " and `wsiprof replay` follows it."
        )
        with Horizontal():
            yield Button("s  Stop and save", "primary", id="stop", compact=True)
            yield Button("l  Leave running", id="leave", compact=True)
            yield Button("esc  Stay", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id)
