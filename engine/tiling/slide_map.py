"""The picture of a slide that goes into its session, so that replay needs no slide."""

import io
import zlib

import numpy as np
from PIL import Image

from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Ints, Level
from wsiprof.engine.tiling.overview import Overview
from wsiprof.engine.tiling.tissue.cells import CELL, Mask
from wsiprof.events.facts import SlideMap

MAX_SIDE = 192
_SAMPLES_PER_PIXEL = 3
_GLASS_AND_TILE = np.array([(243, 243, 243), (200, 170, 200)], np.uint8)


def build_map(overview: Overview | None, level: Level, origins: Ints, plan: ReadPlan) -> SlideMap:
    """With no overview, the picture shows only where the tiles are."""
    scale = MAX_SIDE / max(level.width, level.height)
    width, height = max(1, round(level.width * scale)), max(1, round(level.height * scale))

    # Where many tiles share a pixel, one stands for all, so the cost does not grow with the slide.
    corners = np.clip(np.rint(origins * scale).astype(np.int64), 0, (width - 1, height - 1))
    ends = np.maximum(corners + 1, np.rint((origins + plan.size) * scale).astype(np.int64))
    _, last_first = np.unique((corners[:, 1] * width + corners[:, 0])[::-1], return_index=True)
    chosen = len(origins) - 1 - last_first
    tile_at = np.full((height, width), -1)
    tile_at[corners[chosen, 1], corners[chosen, 0]] = chosen
    chosen = chosen[(ends[chosen] - corners[chosen] > 1).any(axis=1)]
    for tile, x0, y0, x1, y1 in np.column_stack([chosen, corners[chosen], ends[chosen]]).tolist():
        tile_at[y0:y1, x0:x1] = tile

    pixels = overview.pixels if overview else _GLASS_AND_TILE[(tile_at >= 0).astype(int)]
    thumbnail = io.BytesIO()
    skip = max(1, max(pixels.shape) // (_SAMPLES_PER_PIXEL * MAX_SIDE))
    sampled = Image.fromarray(pixels[::skip, ::skip])
    sampled.resize((width, height), Image.Resampling.BOX).save(thumbnail, "JPEG", quality=85)

    batch_of_tile = np.zeros(len(origins), np.int64)
    for number, indices in enumerate(plan.batches):
        batch_of_tile[indices] = number
    batch_grid, job_grid = (
        zlib.compress(np.append(values, -1)[tile_at].astype("<i4").tobytes(), 3)
        for values in (batch_of_tile, plan.job_of_tile)
    )
    return SlideMap(
        width=width,
        height=height,
        thumbnail=thumbnail.getvalue(),
        batch_grid=batch_grid,
        job_grid=job_grid,
        left_out=_left_out(overview, tile_at < 0),
    )


def _left_out(overview: Overview | None, untiled: Mask) -> bytes | None:
    """A mark that is kept, as part of a tile with enough tissue, is not left out."""
    if overview is None or overview.left_out is None:
        return None
    height, width = (side / CELL for side in overview.pixels.shape[:2])
    marks = Image.fromarray(overview.left_out).convert("L")
    shares = marks.resize(untiled.shape[::-1], Image.Resampling.BOX, (0, 0, width, height))
    return zlib.compress(((np.asarray(shares) >= 128) & untiled).tobytes(), 3)
