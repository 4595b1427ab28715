"""A watched slide's outline, filled in where it has been read. Its picture is never opened."""

import numpy as np

from wsiprof.events import SlideOpened
from wsiprof.hooks.shared.decode_model import MAP_CELLS
from wsiprof.tui.canvas import BORDER, Canvas, Ink
from wsiprof.tui.frame import Frame


def draw_parts_read(canvas: Canvas, frame: Frame, opened: SlideOpened) -> None:
    facts, reads = opened.facts, frame.lane.tiles_read.get(opened.slide, [])
    size = np.maximum(1, [facts.width, facts.height])
    scale = min(canvas.width / size[0], 2 * canvas.height / size[1])
    width, height = max(1, round(size[0] * scale)), max(1, round(size[1] * scale / 2))
    cells = [cell for event in reads if event.t <= frame.snapshot.at for cell in event.cells]
    reach = facts.read_size * facts.downsample / size
    read = np.zeros((2 * height, width), int)
    for row, column in (divmod(cell, MAP_CELLS) for cell in cells):
        left, top = column / MAP_CELLS, row / MAP_CELLS
        right, bottom = left + max(reach[0], 1 / MAP_CELLS), top + max(reach[1], 1 / MAP_CELLS)
        rows = slice(int(top * len(read)), int(bottom * len(read)) + 1)
        read[rows, int(left * width) : int(right * width) + 1] = 1
    target = canvas.area((canvas.width - width) // 2, (canvas.height - height) // 2)
    for y, halves in enumerate((read[::2] + 2 * read[1::2]).tolist()):
        inks = [Ink("decode") if half else BORDER for half in halves]
        target.cells(0, y, ["·▀▄█"[half] for half in halves], inks)
