"""Which level to read, and how many of its pixels make a tile."""

import math
from dataclasses import dataclass, replace

from wsiprof.config import DEFAULT_MPP, Settings
from wsiprof.engine.slides import Level, SlideHeader
from wsiprof.errors import InputError

# Scanners' nominal spacings differ by a few percent, which is not worth resampling for.
TOLERANCE = 0.07
PLAUSIBLE_MPP = (0.05, 100.0)
MAX_ENLARGEMENT = 2.2
MAX_READ_SIZE = 16384


@dataclass(frozen=True)
class Scale:
    """`zoom` is the number of level pixels along one pixel of a finished tile."""

    level: Level
    slide_mpp: float | None
    zoom: float = 1.0
    notice: str | None = None

    def read_size(self, tile_size: int) -> int:
        size = max(1, round(tile_size * self.zoom))
        if size > MAX_READ_SIZE:
            raise InputError(
                f"each tile would be read at {size:,} px, over the limit of {MAX_READ_SIZE:,};"
                " lower --mpp or --tile-size"
            )
        return size

    def tile_mpp(self, tile_size: int) -> float | None:
        if self.slide_mpp is None:
            return None
        return self.slide_mpp * self.level.downsample * self.read_size(tile_size) / tile_size


def choose_scale(header: SlideHeader, settings: Settings) -> Scale:
    scale = _choose(header, settings)
    notices = filter(None, (*header.notices, scale.notice))
    return replace(scale, notice=". ".join(notices) or None)


def _choose(header: SlideHeader, settings: Settings) -> Scale:
    stated = header.stated_mpp
    plausible = stated is not None and PLAUSIBLE_MPP[0] <= stated <= PLAUSIBLE_MPP[1]
    mpp = settings.slide_mpp or (stated if plausible else None)
    if settings.level is not None:
        return Scale(header.level(settings.level), mpp)

    target = settings.mpp or DEFAULT_MPP
    if mpp is None or mpp > target * MAX_ENLARGEMENT:
        if mpp is not None:
            problem = f"has {mpp:.5g} µm/px, too coarse for {target:g}"
        elif stated == math.inf:
            problem = "states a resolution of 0, which gives no spacing"
        elif stated is not None:
            problem = f"states an implausible spacing of {stated:.5g} µm/px"
        else:
            problem = "states no spacing"
        remedy = "give its true spacing with --slide-mpp"
        if settings.mpp is not None:
            raise InputError(f"{header.name} {problem}; {remedy}, or use --level")
        notice = f"{header.name} {problem}, so level 0 is read as it is; {remedy}"
        return Scale(header.levels[0], mpp, notice=notice)

    level = coarsest_level(header, target / mpp)
    zoom = target / (mpp * level.downsample)
    if abs(1 / zoom - 1) <= TOLERANCE:
        return Scale(level, mpp)
    enlarged = f"{header.name} has {mpp:.3g} µm/px, so its tiles are enlarged to reach {target:g}"
    return Scale(level, mpp, zoom, enlarged if zoom < 1 else None)


def coarsest_level(header: SlideHeader, downsample: float) -> Level:
    """The smallest level that still has the detail. A level at 16.02 serves a request for 16."""
    fine_enough = [lv for lv in header.levels if lv.downsample <= downsample * (1 + TOLERANCE)]
    return fine_enough[-1] if fine_enough else header.levels[0]
