"""The HTML report's pictures of slides, as data URIs."""

import base64
import io
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsiprof.analysis.metrics.read_costs import (
    HEAT_QUANTILE,
    cell_costs,
    is_rolled_up,
    job_costs,
    unpack_grid,
)
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import SlideOpened
from wsiprof.events.facts import Slide, SlideMap
from wsiprof.hooks.shared.decode_model import MAP_CELLS
from wsiprof.themes import DARK
from wsiprof.themes.heat import channels, heat_colours

MAX_SLIDES = 12
#: One scale for light and dark pages, since the pictures cannot follow the theme.
HEAT_PALETTE = DARK
_UNREAD = (*channels(DARK.other), 110)
_LEFT_OUT_COLOUR = DARK.preprocess  # Far from every colour of the heat scale.


@dataclass(frozen=True)
class Pictures:
    """`heat_top` is in ms a tile, and is lost in a roll-up. A watched slide has `parts_read`."""

    facts: Slide
    thumbnail: str | None = None
    heat: str | None = None
    heat_top: float | None = None
    parts_read: str | None = None
    rolled_up: bool = False
    left_out_colour: str | None = None


def draw_slides(timeline: Timeline) -> list[Pictures]:
    return [_draw(timeline, opened) for opened in timeline.all_slides[:MAX_SLIDES]]


def _draw(timeline: Timeline, opened: SlideOpened) -> Pictures:
    if opened.map is None:
        return _parts_read(timeline, opened)
    try:
        return _draw_map(timeline.lanes[opened.lane], opened, opened.map)
    except (OSError, ValueError, IndexError, zlib.error, Image.DecompressionBombError):
        return Pictures(opened.facts)


def _draw_map(lane: Lane, opened: SlideOpened, slide_map: SlideMap) -> Pictures:
    Image.open(io.BytesIO(slide_map.thumbnail), formats=["JPEG"]).load()  # Raises if damaged.
    jobs = unpack_grid(slide_map, slide_map.job_grid)
    costs = job_costs(lane, opened, jobs, lane.now)
    pixels = np.zeros((*jobs.shape, 4), np.uint8)
    left_out = _left_out(slide_map, jobs.shape)
    pixels[left_out] = (*channels(_LEFT_OUT_COLOUR), 255)
    pixels[jobs >= 0] = _UNREAD
    top = _paint_heat(pixels, costs)
    thumbnail, heat = _uri("jpeg", slide_map.thumbnail), _png(Image.fromarray(pixels))
    rolled_up, key = is_rolled_up(lane, opened), _LEFT_OUT_COLOUR if left_out.any() else None
    return Pictures(opened.facts, thumbnail, heat, top, rolled_up=rolled_up, left_out_colour=key)


def _left_out(slide_map: SlideMap, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    if slide_map.left_out is None:
        return np.zeros(shape, bool)
    return np.frombuffer(zlib.decompress(slide_map.left_out), np.uint8).reshape(shape) > 0


def _parts_read(timeline: Timeline, opened: SlideOpened) -> Pictures:
    lanes = timeline.lanes.values()
    reads = [event for lane in lanes for event in lane.tiles_read.get(opened.slide, [])]
    if not reads:
        return Pictures(opened.facts)
    pixels = np.zeros((MAP_CELLS, MAP_CELLS, 4), np.uint8)
    top = _paint_heat(pixels, cell_costs(opened.facts, reads, MAP_CELLS, MAP_CELLS))
    return Pictures(opened.facts, heat_top=top or None, parts_read=_png(Image.fromarray(pixels)))


def _paint_heat(pixels: NDArray[np.uint8], costs: Floats) -> float | None:
    """Returns the top of the scale."""
    if not (read := np.isfinite(costs)).any():
        return None
    top = float(np.quantile(costs[read], HEAT_QUANTILE))
    pixels[read, :3] = heat_colours(np.clip(costs[read] / (top or 1), 0, 1), HEAT_PALETTE)
    pixels[read, 3] = 255
    return top


def _png(image: Image.Image) -> str:
    packed = io.BytesIO()
    image.save(packed, "PNG")
    return _uri("png", packed.getvalue())


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
