"""The base of every app here: the themes, the remembered choice and NO_COLOR."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from textual.app import App, SystemCommand
from textual.screen import Screen
from textual.theme import Theme

from wsiprof import themes
from wsiprof.themes import PALETTES, Palette, preference

Result = TypeVar("Result")


class ThemedApp(App[Result]):
    TITLE = "wsiprof"
    CSS_PATH = Path(themes.__file__).with_name("app.tcss")

    def __init__(self, theme: str | None) -> None:
        self._colourless = bool(os.environ.get("NO_COLOR"))
        super().__init__(ansi_color=self._colourless or None)
        for palette in PALETTES.values():
            self.register_theme(_textual_theme(palette))
        if theme:
            preference.remember(theme)
        self._palette = PALETTES[theme or preference.recall()]
        self.theme = "ansi-dark" if self._colourless else self._palette.name

    @property
    def palette(self) -> Palette | None:
        return None if self._colourless else self._palette

    def _draw(self) -> None:
        raise NotImplementedError

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for name in PALETTES:
            yield SystemCommand(
                f"Theme: {name}", "Use and remember it", partial(self._use_theme, name)
            )

    def _use_theme(self, name: str) -> None:
        self._palette = PALETTES[name]
        preference.remember(name)
        if not self._colourless:
            self.theme = name
        self._draw()

    def action_next_theme(self) -> None:
        names = list(PALETTES)
        self._use_theme(names[(names.index(self._palette.name) + 1) % len(names)])


def _textual_theme(palette: Palette) -> Theme:
    return Theme(
        name=palette.name,
        dark=palette.is_dark,
        primary=palette.accent,
        accent=palette.accent,
        foreground=palette.text,
        background=palette.background,
        surface=palette.surface,
        panel=palette.surface,
        success=palette.good,
        warning=palette.warning,
        error=palette.bad,
    )
