"""The slide, filling in as it is encoded."""

from typing import ClassVar

import numpy as np
from textual.binding import BindingType

from wsiprof.analysis.metrics.read_costs import is_rolled_up
from wsiprof.events.facts import Slide
from wsiprof.themes.heat import heat_colours, hex_colour
from wsiprof.tui.canvas import ACCENT, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import WIDE, View
from wsiprof.tui.widgets.slide_picture import Legend, draw_slide
from wsiprof.units import NA, SECOND, count, number, size


class SlideMapView(View):
    TITLE = "Map"
    HAS_TIME_AXIS = False
    BINDINGS: ClassVar[list[BindingType]] = [("h", "toggle_heat"), ("g", "toggle_grid")]

    def __init__(self) -> None:
        super().__init__()
        self._heat = self._grid = False

    def action_toggle_heat(self) -> None:
        self._heat = not self._heat
        self.redraw()

    def action_toggle_grid(self) -> None:
        self._grid = not self._grid
        self.redraw()

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        opened = frame.snapshot.slide
        picture, side = canvas.columns(None, 34 if canvas.width >= WIDE else 28)
        has_map = frame.timeline.head.origin.plans_slides
        facts, key = side.rows(None, 7 if has_map else 4)
        title = "Read cost" if self._heat else "Tiles encoded"
        inside = picture.panel(title if has_map else "Read cost")
        legend = draw_slide(inside, frame, opened, heat=self._heat, grid=self._grid)
        self._draw_key(key.panel("Key"), frame, legend)
        inside = facts.panel("Slide")
        if opened is None:
            inside.centre("Not opened yet.")
            return
        rows = _facts(opened.facts)
        for position, (label, value) in enumerate(rows):
            y = position * (2 if inside.height >= 2 * len(rows) else 1)
            inside.text(0, y, label, MUTED)
            inside.text(8, y, value)

    def _draw_key(self, canvas: Canvas, frame: Frame, legend: Legend) -> None:
        if not self._heat and frame.timeline.head.origin.plans_slides:
            waiting = ("█", Ink(legend.to_do)) if frame.palette else ("·", PLAIN)
            canvas.runs(
                0,
                0,
                [("█", Ink(legend.encoded)), (" encoded  ", PLAIN), waiting, (" to do", PLAIN)],
            )
            if legend.left_out:
                mark = ("█", Ink(legend.left_out)) if frame.palette else ("x", PLAIN)
                canvas.runs(0, 1, [mark, (" left out: ink, border", PLAIN)])
        elif legend.heat_top is None:
            opened = frame.snapshot.slide
            lost = opened and is_rolled_up(frame.lane, opened)
            why = "Read cost rolled up" if lost else "Nothing read yet"
            canvas.text(0, 0, f"{NA}: sampled" if frame.lane.head.origin.sampled else why, MUTED)
        else:
            levels = np.linspace(0, 1, canvas.width)
            if frame.palette:
                colours = heat_colours(levels, frame.palette)
                canvas.cells(0, 0, "█" * canvas.width, [Ink(hex_colour(c)) for c in colours])
            else:
                canvas.text(0, 0, "".join("░▒▓█"[round(level * 3)] for level in levels))
            canvas.text(0, 1, "0", MUTED)
            canvas.right(canvas.width, 1, f"{number(legend.heat_top)} ms a tile", MUTED)
        if self._grid:
            step = legend.grid_step
            every = "every block" if step == 1 else f"every {step} blocks"
            canvas.text(0, 2, f"A line {every}" if step else f"Block size {NA}", Ink("accent"))
        switches = (
            ("h", "heat map", self._heat, "toggle_heat"),
            ("g", "block grid", self._grid, "toggle_grid"),
        )
        for y, (key, label, on, action) in enumerate(switches, start=3):
            canvas.runs(
                0, y, [(key, ACCENT), (f" {label}: ", MUTED), ("on" if on else "off", PLAIN)]
            )
            canvas.area(0, y, None, 1).on_click(action)


def _facts(slide: Slide) -> list[tuple[str, str]]:
    def spacing(mpp: float | None) -> str:
        return NA if mpp is None else f"{mpp:.3g} µm/px"

    return [
        ("size", f"{slide.width}x{slide.height}"),
        ("file", size(slide.file_bytes)),
        ("format", slide.vendor),
        ("scan", spacing(slide.slide_mpp)),
        ("level", f"{slide.level}, 1:{slide.downsample:.4g}"),
        ("blocks", f"{slide.block[0]}x{slide.block[1]} px" if slide.block else NA),
        ("tiles", count(slide.tiles)),
        ("read at", f"{slide.read_size} px" if slide.read_size else NA),
        ("spacing", spacing(slide.tile_mpp)),
        ("reader", slide.reader),
        ("cache", "none needed" if slide.reader == "blocks" else size(slide.openslide_cache_bytes)),
        ("tiling", number(slide.tiling_ns and slide.tiling_ns / SECOND, " s")),
    ]
