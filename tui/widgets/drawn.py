"""The base of every widget here: it draws a frame on a sheet, and repaints only what changed."""

from functools import lru_cache
from itertools import groupby
from typing import Generic, Protocol, TypeVar

from rich.color import Color, blend_rgb
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from wsiprof.themes import PALETTES, Palette
from wsiprof.tui.canvas import Canvas, Ink, Sheet
from wsiprof.tui.frame import Frame


@lru_cache(maxsize=1 << 14)
def _style(ink: Ink, theme: str | None) -> Style:
    if theme is None:
        return Style(bold=ink.bold or None, reverse=ink.reverse or None)
    colour, fill = (
        _colour(name, theme) for name in (ink.colour or "text", ink.fill or "background")
    )
    if ink.reverse:
        colour, fill = fill, colour
    plain = Style.from_color(colour, fill)
    return plain + Style(bold=True) if ink.bold else plain


@lru_cache(maxsize=1 << 14)
def _colour(name: str, theme: str) -> Color:
    role, _, strength = name.partition(":")
    if strength:
        pure, ground = (_colour(each, theme).get_truecolor() for each in (role, "background"))
        return Color.from_triplet(blend_rgb(ground, pure, int(strength) / 100))
    code = name if name.startswith("#") else getattr(PALETTES[theme], name)
    return Color.from_rgb(*bytes.fromhex(code[1:]))


class Coloured(Protocol):
    @property
    def palette(self) -> Palette | None: ...


Shown = TypeVar("Shown", bound=Coloured)


class Painted(Widget, Generic[Shown]):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self._frame: Shown | None = None
        self._sheet = Sheet(0, 0)
        self._strips: list[Strip] = []
        self._theme: str | None = None

    def draw(self, canvas: Canvas, frame: Shown) -> None:
        raise NotImplementedError

    def show(self, frame: Shown) -> None:
        self._frame = frame
        self.redraw()

    def redraw(self) -> None:
        width, height = self.size
        if self._frame is None or not width or not height:
            return
        old, new = self._sheet, Sheet(width, height)
        self.draw(new.canvas(), self._frame)
        self._sheet = new
        theme = self._frame.palette.name if self._frame.palette else None
        if (old.width, old.height, self._theme) != (width, height, theme):
            self._theme = theme
            self._strips = [self._strip(y) for y in range(height)]
            self.refresh()
            return
        changed = []
        for y in range(height):
            if old.characters[y] != new.characters[y] or old.inks[y] != new.inks[y]:
                self._strips[y] = self._strip(y)
                changed.append(Region(0, y, width, 1))
        if changed:
            self.refresh(*changed)

    def _strip(self, y: int) -> Strip:
        characters, segments, at = self._sheet.characters[y], [], 0
        for ink, run in groupby(self._sheet.inks[y]):
            end = at + len(list(run))
            segments.append(Segment("".join(characters[at:end]), _style(ink, self._theme)))
            at = end
        return Strip(segments, self._sheet.width)

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual's own version would style and filter every line again, for borders we do not use.
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        if y < len(self._strips) and self._sheet.width == self.size.width:
            return self._strips[y]
        return Strip.blank(self.size.width, self.rich_style)

    def on_resize(self) -> None:
        self.redraw()

    async def on_click(self, event: events.Click) -> None:
        if action := self._sheet.action_at(event.x, event.y):
            await self.run_action(action)


class Drawn(Painted[Frame]):
    """A widget that shows a session."""
