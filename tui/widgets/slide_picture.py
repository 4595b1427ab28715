"""A slide's thumbnail in half blocks, with the run drawn over it."""

import io
import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.metrics.read_costs import HEAT_QUANTILE, job_costs, unpack_grid
from wsiprof.analysis.timeline.series import Floats
from wsiprof.events import SlideOpened
from wsiprof.events.facts import SlideMap
from wsiprof.themes import DARK, Palette
from wsiprof.themes.heat import channels, heat_colours, hex_colour
from wsiprof.tui.canvas import PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.parts_read import draw_parts_read

_SHADES = np.array(list(" ·░▒▓█x"))
_LEFT_OUT_SHADE = 6
# Fat and faint tissue are nearly as bright as glass, but their tiles must show.
_LEAST_TILED, _MOST_UNTILED = 0.4, 0.15
_MIN_GRID_PITCH = 5


@dataclass(frozen=True)
class Legend:
    """`heat_top` is in ms a tile. A grid line is drawn at every `grid_step`-th block edge.

    `left_out` is the colour of ink and borders, where the picture marks them.
    """

    heat_top: float | None = None
    grid_step: int | None = None
    encoded: str | None = None
    to_do: str | None = None
    left_out: str | None = None


@lru_cache(maxsize=8)
def _scaled(
    slide_map: SlideMap, width: int, height: int
) -> tuple[Floats, NDArray[np.int32], NDArray[np.int32], Floats | None]:
    """The thumbnail, the batch and the job at each pixel, and the tiles' typical colour."""
    from PIL import Image  # Imported late: most first frames have no map.

    thumbnail = Image.open(io.BytesIO(slide_map.thumbnail), formats=["JPEG"]).convert("RGB")
    pixels = np.asarray(thumbnail.resize((width, height), Image.Resampling.BOX), np.float64)
    ys = ((np.arange(height) + 0.5) * slide_map.height / height).astype(int)
    xs = ((np.arange(width) + 0.5) * slide_map.width / width).astype(int)
    batches, jobs = (
        unpack_grid(slide_map, grid)[ys][:, xs]
        for grid in (slide_map.batch_grid, slide_map.job_grid)
    )
    tiled = pixels[batches >= 0]
    return pixels, batches, jobs, np.median(tiled, axis=0) if len(tiled) else None


@lru_cache(maxsize=8)
def _left_out(slide_map: SlideMap, width: int, height: int) -> NDArray[np.bool_] | None:
    """A stroke may be thinner than a pixel of the screen, so a quarter of one is enough."""
    from PIL import Image

    if slide_map.left_out is None:
        return None
    size = slide_map.width, slide_map.height
    marks = Image.frombytes("L", size, zlib.decompress(slide_map.left_out)).convert("F")
    return np.asarray(marks.resize((width, height), Image.Resampling.BOX)) >= 0.25


def draw_slide(
    canvas: Canvas,
    frame: Frame,
    opened: SlideOpened | None,
    *,
    heat: bool = False,
    grid: bool = False,
    only_batch: int | None = None,
) -> Legend:
    """Encoded tiles are in full colour and the rest are dimmed. `only_batch` lights just one."""
    if opened is None or canvas.width < 2 or canvas.height < 1:
        event = frame.timeline.head.origin.words.slide_appears
        canvas.centre(f"The slide appears once {event}.")
        return Legend()
    if opened.map is None:
        if not frame.timeline.head.origin.plans_slides:
            return Legend(draw_parts_read(canvas, frame, opened))
        canvas.centre("A long run keeps the maps of its first, latest and slowest slides only.")
        return Legend()
    scale = min(canvas.width / opened.map.width, 2 * canvas.height / opened.map.height)
    width = max(1, round(opened.map.width * scale))
    height = max(2, round(opened.map.height * scale / 2) * 2)
    try:
        pixels, batches, jobs, typical = _scaled(opened.map, width, height)
        marks = None if heat or only_batch is not None else _left_out(opened.map, width, height)
    except (OSError, ValueError, zlib.error):
        canvas.centre("The session's thumbnail is damaged.")
        return Legend()

    palette = frame.palette or DARK
    tiled = batches >= 0
    lit = tiled & (
        batches <= _last_batch(frame, opened) if only_batch is None else batches == only_batch
    )
    colours, shades = _dimmed(pixels, tiled, palette), tiled.astype(int)
    mark_colour = 0.7 * channels(palette.warning) + 0.3 * channels(palette.background)
    if marks is not None:
        colours[marks & ~tiled], shades[marks & ~tiled] = mark_colour, _LEFT_OUT_SHADE
    heat_top = None
    if heat:
        costs = job_costs(frame.lane, opened, jobs, frame.snapshot.at)
        if (lit := ~np.isnan(costs)).any():
            heat_top = float(np.quantile(costs[lit], HEAT_QUANTILE))
            level = np.clip(costs[lit] / (heat_top or 1), 0, 1)
            colours[lit], shades[lit] = heat_colours(level, palette), 2 + np.rint(level * 3)
    else:
        colours[lit], shades[lit] = pixels[lit], 5
    lines, grid_step = _grid_lines(opened, width, height) if grid else (None, None)
    if lines is not None:
        colours[lines] = 0.6 * colours[lines] + 0.4 * channels(palette.text)

    target = canvas.area((canvas.width - width) // 2, (canvas.height - height // 2) // 2)
    if frame.palette:
        # Fewer distinct colours make longer runs, and a cheaper screen.
        packed = (colours.astype(np.uint32) & 0xFC) @ np.array([1 << 16, 1 << 8, 1], np.uint32)
        background = int(palette.background[1:], 16)
        packed[np.abs(colours - channels(palette.background)).max(axis=2) < 4] = background
        for y in range(height // 2):
            target.cells(0, y, "▀" * width, _row_inks(packed[2 * y : 2 * y + 2].tobytes()))
    else:
        characters = _SHADES[np.maximum(shades[::2], shades[1::2])]
        if lines is not None:
            characters[lines[::2] | lines[1::2]] = "+"
        for y, row in enumerate(characters.tolist()):
            target.cells(0, y, row, [PLAIN] * width)
    typical = channels(palette.background) if typical is None else typical
    to_do = _dimmed(typical[None], np.array([True]), palette)[0]
    left_out = None if marks is None else hex_colour(mark_colour)
    return Legend(heat_top, grid_step, hex_colour(typical), hex_colour(to_do), left_out)


@lru_cache(maxsize=512)
def _row_inks(two_rows: bytes) -> list[Ink]:
    upper, lower = np.frombuffer(two_rows, np.uint32).reshape(2, -1).tolist()
    return [Ink(f"#{a:06x}", f"#{b:06x}") for a, b in zip(upper, lower, strict=True)]


def _dimmed(pixels: Floats, tiled: NDArray[np.bool_], palette: Palette) -> Floats:
    """Tiles as a grey shadow on the panel. Whatever has no tile is fainter, and glass is blank."""
    darkness = np.clip((232 - pixels.mean(axis=-1)) / 110, 0, 1)
    density = np.where(tiled, np.maximum(darkness, _LEAST_TILED), darkness * _MOST_UNTILED)[
        ..., None
    ]
    ground = channels(palette.background)
    return np.asarray(ground + density * 0.55 * (channels(palette.muted) - ground))


def _last_batch(frame: Frame, opened: SlideOpened) -> int:
    """A slide's batches run in order, so the last one done says which are."""
    batches, done = frame.lane.batches, frame.snapshot.batches_done
    planned, tally = opened.facts.batches or 0, frame.lane.tallies.by_slide.get(opened.slide)
    is_current = done and batches["slide"][done - 1] == opened.slide
    # A looped run stops in the middle of a pass.
    over = frame.snapshot.is_final or not is_current
    if over and tally and tally.batches >= planned and tally.end <= frame.snapshot.at:
        return planned
    if not is_current:
        return -1
    return int(batches["index"][done - 1])


def _grid_lines(
    opened: SlideOpened, width: int, height: int
) -> tuple[NDArray[np.bool_] | None, int | None]:
    facts = opened.facts
    if facts.block is None:
        return None, None
    pitch_x = facts.block[0] * facts.downsample * width / facts.width
    pitch_y = facts.block[1] * facts.downsample * height / facts.height
    step = 1
    while min(pitch_x, pitch_y) * step < _MIN_GRID_PITCH:
        step *= 2
    lines = np.zeros((height, width), bool)
    lines[:, np.arange(0, width, pitch_x * step)[1:].astype(int)] = True
    lines[np.arange(0, height, pitch_y * step)[1:].astype(int)] = True
    return lines, step
