"""Whether coordinates belong to a slide, and at which level and size their tiles are read."""

import math
from dataclasses import replace
from pathlib import Path

from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.scale import (
    MAX_READ_SIZE,
    TOLERANCE,
    Scale,
    choose_scale,
    coarsest_level,
)
from wsiprof.engine.tiling.coords.coordinates import Coordinates, Geometry
from wsiprof.engine.tiling.coords.frame import check_corner, check_unit
from wsiprof.engine.tiling.coords.identity import check_identity
from wsiprof.errors import InputError
from wsiprof.settings import Settings
from wsiprof.tools import trident_magnification

# Libraries round a level's size and its downsample differently.
_SIZE_SLACK = 1
_DOWNSAMPLE_SLACK = 0.02


def fit_coordinates(
    found: Coordinates, header: SlideHeader, id: str, settings: Settings, tile_size: int
) -> tuple[Scale, list[str]]:
    """The scale, and notices. Raises `InputError` for another slide's tiles or a contrary flag."""
    if found.claims.size and _differ(found.claims.size, header.levels[0]):
        width, height = found.claims.size
        raise _mismatch(found, header, f"a slide of {width:,} x {height:,} px", _size(header, 0))
    notices = _unused_flags(found, settings)
    if found.geometry:
        scale = _own_scale(found, found.geometry, header, settings, tile_size)
    else:
        has_scale = settings.target_mpp or settings.level is not None
        if found.lacking and not ((settings.patch_size or settings.tile_size) and has_scale):
            raise InputError(
                f"{found.path} lacks {found.lacking}, so the tiles' size is unknown; give the"
                " tool's own coordinates, or state it with --patch-size and --level, --mag or --mpp"
            )
        scale = choose_scale(header, settings)
        if not settings.overlap:
            check_unit(found, header, scale, tile_size)
    notices += check_identity(found, header, id, settings)
    extent = scale.read_size(tile_size) * scale.level.downsample
    check_corner(found, header, extent)
    _check_bounds(found, header, extent)
    return scale, notices


def _own_scale(
    found: Coordinates, geometry: Geometry, header: SlideHeader, settings: Settings, tile_size: int
) -> Scale:
    if geometry.level is None:
        level = coarsest_level(header, geometry.read_size / geometry.tile_size)
        size = max(1, round(geometry.read_size / level.downsample))
    else:
        level, size = _claimed_level(found, geometry.level, header), geometry.read_size
    if size > MAX_READ_SIZE:
        raise InputError(
            f"{found.path} has tiles of {size:,} px, over the limit of {MAX_READ_SIZE:,};"
            " tile the slide with smaller ones"
        )
    if settings.level not in (None, level.index):
        raise InputError(
            f"{found.path} has its tiles at level {level.index}, not {settings.level}; drop --level"
        )
    if settings.patch_size not in (None, geometry.tile_size):
        remedy = "give each size a run of its own" if settings.like else "drop --patch-size"
        raise InputError(
            f"{found.path} has tiles of {geometry.tile_size} px, not {settings.patch_size};"
            f" {remedy}"
        )
    spacing = settings.slide_mpp or found.claims.mpp
    at_level = replace(settings, mag=None, mpp=None, level=level.index, slide_mpp=spacing)
    scale = choose_scale(header, at_level).fixed(level, size)
    if not (wanted := settings.target_mpp):
        return scale
    flag, resized = settings.scale_flag, scale.tile_mpp(tile_size)
    if settings.mag and (own := _magnification(found, geometry, scale, settings)):
        if abs(own / settings.mag - 1) > TOLERANCE:
            raise InputError(
                f"{found.path} has its tiles at {own:.3g}x, not {settings.mag:g}x; give --mag"
                f" {own:.3g}, with a run for each magnification"
            )
    elif resized is None:
        unchecked = f"{flag} does not apply: {Path(found.path).name} sets the tiles' scale"
        return replace(scale, notice=unchecked)
    else:
        own = resized * tile_size / geometry.tile_size
        if all(abs(mpp / wanted - 1) > TOLERANCE for mpp in (own, resized)):
            raise InputError(
                f"{found.path} has its tiles at {own:.3g} µm/px, not {wanted:g}; drop {flag}"
            )
    return scale


def _magnification(
    found: Coordinates, geometry: Geometry, scale: Scale, settings: Settings
) -> float | None:
    """The tiles', where TRIDENT counts it: by its bands, which are wider than our tolerance."""
    if found.magnifications:
        return found.magnifications[1]
    if settings.like != "trident" or scale.slide_mpp is None:
        return None
    extent = scale.read_size(geometry.tile_size) * scale.level.downsample
    return trident_magnification(scale.slide_mpp) * geometry.tile_size / extent


def _claimed_level(found: Coordinates, index: int, header: SlideHeader) -> Level:
    if index >= len(header.levels):
        raise _mismatch(found, header, f"level {index}", f"none past {len(header.levels) - 1}")
    level, claims = header.levels[index], found.claims
    if claims.level_size and _differ(claims.level_size, level):
        width, height = claims.level_size
        claim = f"a level {index} of {width:,} x {height:,} px"
        raise _mismatch(found, header, claim, _size(header, index))
    if claims.downsample and not math.isclose(
        claims.downsample, level.downsample, rel_tol=_DOWNSAMPLE_SLACK
    ):
        claim = f"a level {index} at downsample {claims.downsample:.4g}"
        raise _mismatch(found, header, claim, f"it at {level.downsample:.4g}")
    return level


def _check_bounds(found: Coordinates, header: SlideHeader, extent: float) -> None:
    """A tile may overhang the slide, but must touch it."""
    full, points = header.levels[0], found.points
    outside = ((points <= -extent) | (points >= (full.width, full.height))).any(axis=1)
    if outside.any():
        x, y = points[outside.argmax()].tolist()
        raise InputError(
            f"{outside.sum():,} of the {len(points):,} tiles in {found.path}, such as ({x}, {y}),"
            f" lie outside {header.name}, which has {_size(header, 0)};"
            " give this slide's coordinates, as x and y at level 0"
        )


def _unused_flags(found: Coordinates, settings: Settings) -> list[str]:
    file, notices = Path(found.path).name, []
    given = {
        "--overlap": settings.overlap and found.geometry,
        "--min-tissue": settings.min_tissue not in (0, Settings.min_tissue),
    }
    for flag in filter(given.get, given):
        notices.append(f"{flag} does not apply: every tile in {file} is used as it is")
    if found.geometry and settings.tile_size not in (None, found.geometry.tile_size):
        notices.append(
            f"{file} has tiles of {found.geometry.tile_size} px; each keeps its area and is resized"
            f" to --tile-size {settings.tile_size}"
        )
    return notices


def _differ(size: tuple[int, int], level: Level) -> bool:
    slack = _SIZE_SLACK if level.index else 0
    return max(abs(size[0] - level.width), abs(size[1] - level.height)) > slack


def _size(header: SlideHeader, index: int) -> str:
    return f"{header.levels[index].width:,} x {header.levels[index].height:,} px"


def _mismatch(found: Coordinates, header: SlideHeader, claim: str, fact: str) -> InputError:
    return InputError(
        f"{found.path} is for {claim}, but {header.name} has {fact}; give this slide's coordinates"
    )
