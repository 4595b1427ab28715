"""A watched slide's outline, shaded by what each part cost to read. Its picture is never opened."""

import numpy as np

from wsiprof.analysis.metrics.read_costs import HEAT_QUANTILE, cell_costs
from wsiprof.events import SlideOpened
from wsiprof.themes.heat import heat_colours, hex_colour
from wsiprof.tui.canvas import BORDER, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame


def draw_parts_read(canvas: Canvas, frame: Frame, opened: SlideOpened) -> float | None:
    """Returns the top of the scale, in ms a tile."""
    facts, reads = opened.facts, frame.lane.tiles_read.get(opened.slide, [])
    size = np.maximum(1, [facts.width, facts.height])
    scale = min(canvas.width / size[0], 2 * canvas.height / size[1])
    width, height = max(1, round(size[0] * scale)), max(1, round(size[1] * scale / 2))
    so_far = [event for event in reads if event.t <= frame.snapshot.at]
    costs = cell_costs(facts, so_far, width, 2 * height)
    read = ~np.isnan(costs)
    top = float(np.quantile(costs[read], HEAT_QUANTILE)) if read.any() else 0
    levels = np.clip(np.nan_to_num(costs) / (top or 1), 0, 1)
    target = canvas.area((canvas.width - width) // 2, (canvas.height - height) // 2)
    colours = heat_colours(levels.ravel(), frame.palette) if frame.palette else None
    for y, x in np.ndindex(height, width):
        halves = [row for row in (2 * y, 2 * y + 1) if read[row, x]]
        if not halves:
            target.cells(x, y, "·", [BORDER])
        elif colours is None:
            target.cells(x, y, "░▒▓█"[round(3 * levels[halves, x].max())], [PLAIN])
        else:
            first, *lower = (hex_colour(colours[row * width + x]) for row in halves)
            target.cells(
                x, y, "▄" if halves[0] % 2 else "▀", [Ink(first, lower[0] if lower else None)]
            )
    return top or None
