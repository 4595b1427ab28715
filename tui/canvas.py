"""A grid of cells to draw on. Text that is put on it is only ever text."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len, get_character_cell_size

from wsiprof.units import printable


class Ink(NamedTuple):
    """Each colour is a palette role, "role:30" for 30% of it, "#rrggbb", or None for plain."""

    colour: str | None = None
    fill: str | None = None
    bold: bool = False
    reverse: bool = False


Run = tuple[str, Ink]
#: A Textual action, or a function that makes one from the column that was clicked.
Action = str | Callable[[int], str]

PLAIN = Ink()
BOLD = Ink(bold=True)
MUTED = Ink("muted")
BORDER = Ink("border")
ACCENT = Ink("accent", bold=True)


@dataclass
class Sheet:
    """The cells of one widget, and the action that a click on each part of it runs."""

    width: int
    height: int
    characters: list[list[str]] = field(init=False)
    inks: list[list[Ink]] = field(init=False)
    targets: list[tuple[range, range, Action]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.characters = [[" "] * self.width for _ in range(self.height)]
        self.inks = [[PLAIN] * self.width for _ in range(self.height)]

    def canvas(self) -> "Canvas":
        return Canvas(self, 0, 0, self.width, self.height)

    def action_at(self, x: int, y: int) -> str | None:
        for xs, ys, action in reversed(self.targets):
            if x in xs and y in ys:
                return action if isinstance(action, str) else action(x - xs.start)
        return None


class Canvas(NamedTuple):
    """A rectangle of a sheet. Whatever is drawn outside it is cut off."""

    sheet: Sheet
    left: int
    top: int
    width: int
    height: int

    def area(self, x: int, y: int, width: int | None = None, height: int | None = None) -> "Canvas":
        width = self.width - x if width is None else min(width, self.width - x)
        height = self.height - y if height is None else min(height, self.height - y)
        return Canvas(self.sheet, self.left + x, self.top + y, max(0, width), max(0, height))

    def rows(self, *sizes: int | None) -> list["Canvas"]:
        """Split from top to bottom. Each None takes an equal share of what is left."""
        return [self.area(0, at, None, size) for at, size in _split(self.height, sizes)]

    def columns(self, *sizes: int | None) -> list["Canvas"]:
        return [self.area(at, 0, size) for at, size in _split(self.width, sizes)]

    def cells(self, x: int, y: int, characters: Sequence[str], inks: Sequence[Ink]) -> None:
        if not 0 <= y < self.height:
            return
        first, last = max(0, -x), min(len(characters), self.width - x)
        if first < last:
            span = slice(self.left + x + first, self.left + x + last)
            self.sheet.characters[self.top + y][span] = characters[first:last]
            self.sheet.inks[self.top + y][span] = inks[first:last]

    def text(self, x: int, y: int, text: str, ink: Ink = PLAIN) -> int:
        """Write one line, ending in an ellipsis if it must be cut. Returns where it ended."""
        characters = _cells(shorten(printable(text), self.width - x))
        self.cells(x, y, characters, [ink] * len(characters))
        return x + len(characters)

    def runs(self, x: int, y: int, runs: Sequence[Run]) -> int:
        for text, ink in runs:
            x = self.text(x, y, text, ink)
        return x

    def right(self, end: int, y: int, text: str, ink: Ink = PLAIN) -> None:
        self.text(max(0, end - cell_len(text)), y, text, ink)

    def paragraph(self, y: int, text: str, ink: Ink = PLAIN, most: int | None = None) -> int:
        """Write wrapped text in up to `most` lines. Returns the next free row."""
        room = self.height - y if most is None else min(most, self.height - y)
        lines = wrap(text, self.width)
        if 0 < room < len(lines):
            lines[room - 1] = " ".join(lines[room - 1 :])
        for offset, line in enumerate(lines[: max(0, room)]):
            self.text(0, y + offset, line, ink)
        return y + max(0, min(room, len(lines)))

    def centre(self, text: str, ink: Ink = MUTED) -> None:
        lines = wrap(text, self.width)
        top = max(0, (self.height - len(lines)) // 2)
        for offset, line in enumerate(lines):
            self.text(max(0, (self.width - cell_len(line)) // 2), top + offset, line, ink)

    def fill(self, ink: Ink) -> None:
        for y in range(self.height):
            self.cells(0, y, " " * self.width, [ink] * self.width)

    def on_click(self, action: Action) -> None:
        xs, ys = range(self.left, self.left + self.width), range(self.top, self.top + self.height)
        self.sheet.targets.append((xs, ys, action))

    def panel(
        self, title: str, note: Sequence[Run] | str = "", frame: Ink = BORDER, heading: Ink = BOLD
    ) -> "Canvas":
        """Draw a frame with a title, and a note if there is room. Returns the inside."""
        width, height = self.width, self.height
        if width < 6 or height < 2:
            return self.area(0, 0, 0, 0)
        self.cells(0, 0, f"╭{'─' * (width - 2)}╮", [frame] * width)
        self.cells(0, height - 1, f"╰{'─' * (width - 2)}╯", [frame] * width)
        for y in range(self.top + 1, self.top + height - 1):
            for x in (self.left, self.left + width - 1):
                self.sheet.characters[y][x], self.sheet.inks[y][x] = "│", frame
        used = self.area(0, 0, width - 1).text(1, 0, f" {title} ", heading)
        self._edge_note(0, note, used)
        return self.area(2, 1, width - 4, height - 2)

    def footnote(self, note: Sequence[Run] | str) -> None:
        """Write on the bottom edge of a panel."""
        self._edge_note(self.height - 1, note, 1)

    def _edge_note(self, y: int, note: Sequence[Run] | str, taken: int) -> None:
        runs = [(note, MUTED)] if isinstance(note, str) else note
        x = self.width - 3 - runs_width(runs)
        if note and x >= taken:
            self.runs(x, y, [(" ", PLAIN), *runs, (" ", PLAIN)])


def runs_width(runs: Sequence[Run]) -> int:
    return sum(cell_len(text) for text, _ in runs)


def wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, max(1, width), break_on_hyphens=False)


def shorten(text: str, width: int) -> str:
    if len(text) <= width and (text.isascii() or cell_len(text) <= width):
        return text
    cells = _cells(text)
    if len(cells) <= width:
        return text
    # An empty cell is the right half of a wide character, which must not be cut in two.
    return "".join(cells[: width - 1 - (not cells[width - 1])]) + "…" if width > 0 else ""


def _cells(text: str) -> list[str]:
    if text.isascii():
        return list(text)
    cells: list[str] = []
    for character in text:
        width = get_character_cell_size(character)
        if width:
            cells += [character, ""][:width]
        elif cells:
            cells[-1 if cells[-1] else -2] += character
    return cells


def _split(length: int, sizes: Sequence[int | None]) -> list[tuple[int, int]]:
    spare, shares = max(0, length - sum(size or 0 for size in sizes)), sizes.count(None)
    parts, at = [], 0
    for size in sizes:
        if size is None:
            size = -(-spare // shares)
            spare, shares = spare - size, shares - 1
        parts.append((at, size))
        at += size
    return parts
