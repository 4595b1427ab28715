"""Which level to read, and how many of its pixels make a tile."""

import math
from dataclasses import dataclass, replace

from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.errors import InputError
from wsiprof.events.facts import SpacingSource
from wsiprof.settings import DEFAULT_MPP, MPP_AT_1X, Settings

# Scanners' nominal spacings differ by a few percent, which is not worth resampling for.
TOLERANCE = 0.07
PLAUSIBLE_MPP = (0.05, 100.0)
PLAUSIBLE_POWER = (1, 100)
MAX_ENLARGEMENT = 2.2
MAX_READ_SIZE = 16384


@dataclass(frozen=True)
class Scale:
    """`zoom` is the number of level pixels along one pixel of a tile.

    A tile has `patch_size` pixels, or with none as many as the model gets.
    """

    level: Level
    slide_mpp: float | None
    zoom: float = 1.0
    notice: str | None = None
    mpp_source: SpacingSource | None = None
    patch_size: int | None = None

    def fixed(self, level: Level, read_size: int) -> "Scale":
        return replace(self, level=level, zoom=1.0, patch_size=read_size)

    def read_size(self, tile_size: int) -> int:
        size = max(1, round((self.patch_size or tile_size) * self.zoom))
        if size > MAX_READ_SIZE:
            raise InputError(
                f"each tile would be read at {size:,} px, over the limit of {MAX_READ_SIZE:,};"
                " lower --mpp, --patch-size or --tile-size"
            )
        return size

    def tile_mpp(self, tile_size: int) -> float | None:
        if self.slide_mpp is None:
            return None
        return self.slide_mpp * self.level.downsample * self.read_size(tile_size) / tile_size


def choose_scale(header: SlideHeader, settings: Settings) -> Scale:
    mpp, source, remark = _spacing(header, settings)
    if settings.level is not None:
        scale = Scale(header.level(settings.level), mpp)
    elif mpp is None or not can_reach(mpp, settings.target_mpp):
        scale = _unscaled(header, settings, mpp)
    else:
        if source == "stated" and settings.embeddings is not None:
            _check_square(header)
        scale = _scaled(header, mpp, settings.target_mpp or DEFAULT_MPP)
    notice = ". ".join(filter(None, (*header.notices, remark, scale.notice))) or None
    return replace(scale, notice=notice, mpp_source=source, patch_size=settings.patch_size)


def stated_spacing(header: SlideHeader) -> float | None:
    """The file's own, if it is plausible."""
    stated = header.stated_mpp
    return stated if stated and PLAUSIBLE_MPP[0] <= stated <= PLAUSIBLE_MPP[1] else None


def can_reach(mpp: float, target: float | None) -> bool:
    return mpp <= (target or DEFAULT_MPP) * MAX_ENLARGEMENT


def _spacing(
    header: SlideHeader, settings: Settings
) -> tuple[float | None, SpacingSource | None, str | None]:
    """The level-0 spacing, where it came from, and what the user should know of that."""
    stated, given, power = stated_spacing(header), settings.slide_mpp, header.objective_power
    if given:
        if stated and abs(given / stated - 1) > TOLERANCE:
            overruled = f"{header.name} states {stated:.3g} µm/px, which is overruled by the"
            return given, "given", f"{overruled} {given:g} of --slide-mpp or its list"
        return given, "given", None
    if stated:
        return stated, "stated", None
    # The objective is this slide's own, and the fallback is one guess for a whole cohort.
    if power and PLAUSIBLE_POWER[0] <= power <= PLAUSIBLE_POWER[1]:
        mpp = MPP_AT_1X / power
        remark = f"so its {power:g}x objective stands for {mpp:.3g} µm/px"
        return mpp, "objective power", f"{header.name} {_no_spacing(header)}, {remark}"
    return settings.fallback_mpp, "fallback" if settings.fallback_mpp else None, None


def _no_spacing(header: SlideHeader) -> str:
    if header.stated_mpp is None:
        return "states no spacing"
    if header.stated_mpp == math.inf:
        return "states a resolution of 0, which gives no spacing"
    return f"states an implausible spacing of {header.stated_mpp:.5g} µm/px"


def _unscaled(header: SlideHeader, settings: Settings, mpp: float | None) -> Scale:
    """Level 0 as it is serves for timing, where no scale was asked for."""
    if mpp is None:
        problem = _no_spacing(header)
        remedy = "give the spacing of such slides with --fallback-mpp, or of all with --slide-mpp"
    else:
        problem = f"has {mpp:.5g} µm/px, too coarse for {settings.target_mpp or DEFAULT_MPP:g}"
        remedy = "if that is wrong, run it alone with --slide-mpp, or put its spacing in a list"
    if settings.target_mpp is not None or settings.embeddings is not None:
        raise InputError(f"{header.name} {problem}; {remedy}, or choose a --level")
    notice = f"{header.name} {problem}, so level 0 is read as it is; {remedy}"
    return Scale(header.levels[0], mpp, notice=notice)


def is_stretched(header: SlideHeader, tolerance: float = TOLERANCE) -> bool:
    """Whether its spacings along x and y differ."""
    across, down = header.stated_mpp, header.stated_mpp_y
    if not (across and down and math.isfinite(across + down)):
        return False
    return abs(down / across - 1) > tolerance


def _check_square(header: SlideHeader) -> None:
    across, down = header.stated_mpp, header.stated_mpp_y
    if is_stretched(header):
        raise InputError(
            f"{header.name} has {across:.4g} µm/px along x and {down:.4g} along y, so its tiles"
            " would be stretched; resample it, or if its pixels are square give --slide-mpp"
        )


def _scaled(header: SlideHeader, mpp: float, target: float) -> Scale:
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
