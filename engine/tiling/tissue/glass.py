"""The colour of a slide's own glass, against which its stain is measured."""

from dataclasses import dataclass

import numpy as np

from wsiprof.engine.slides.header import Pixels
from wsiprof.engine.tiling.tissue.cells import Cells, Mask, Values, grow, sample, shrink

#: The most `detail` that clean glass has.
SMOOTH = 1.5
_UNSCANNED = 253  # JPEG leaves white a little off.
_DIMMEST, _DIMMEST_NOISY, _BRIGHTEST_NOISY = 150, 215, 248
_MOST_NOISE = 24
_DARK_FIELD, _DIM = 30, 100
_MAX_TINT, _MAX_PINK, _MAX_YELLOW = 20, 8, 50
_SAME_BRIGHTNESS = 4
_MUCH_WHITE, _STRAIGHT_EDGE, _EVEN_EDGE = 0.02, 0.65, 0.25


@dataclass(frozen=True)
class Glass:
    """`noise` is its `detail`. Where none was `seen`, white stands in.

    In a `dark` field, as in fluorescence, tissue gives light and does not take it away.
    """

    colour: tuple[float, float, float] = (255, 255, 255)
    brightness: float = 255
    noise: float = 0
    seen: bool = False
    dark: bool = False


def find_glass(cells: Cells) -> Glass:
    """The brightest smooth patches that have a colour of glass, leaving out unscanned white."""
    white = is_white(cells)
    scanned = ~grow(white)
    possible = ~white & (cells.brightness >= _DIMMEST) & _has_colour_of_glass(cells.colour)
    wide = shrink(possible & scanned & (cells.detail <= SMOOTH))
    glass = (
        _brightest(cells, wide, scanned, cells.detail)
        or _noisy_glass(cells, possible & scanned, scanned)
        or _margin(cells, possible, scanned)
    )
    if glass and not _white_is_glass(cells, white, glass):
        return glass
    return _dark_field(cells, scanned) or Glass(seen=bool(shrink(white).any()))


def is_white(cells: Cells) -> Mask:
    return np.asarray(cells.colour.min(axis=0) >= _UNSCANNED)


def is_yellowed(colour: Pixels) -> Mask:
    """As old mounting medium is, often under only a part of the coverslip."""
    red, green, blue = colour.astype(np.int16)
    yellow = green - blue
    return np.asarray((red >= 200) & (abs(red - green) <= yellow // 2) & (yellow <= _MAX_YELLOW))


def _has_colour_of_glass(colour: Pixels) -> Mask:
    red, green, blue = colour
    faint = colour.max(axis=0) - colour.min(axis=0) <= _MAX_TINT
    pink = np.minimum(red, blue).astype(np.int16) - green > _MAX_PINK
    return np.asarray(faint & ~pink | is_yellowed(colour))


def _noisy_glass(cells: Cells, possible: Mask, scanned: Mask) -> Glass | None:
    """Fat and faint tissue are pale and rough too, but they are pink or blue."""
    patches = shrink(possible & (cells.detail <= _MOST_NOISE), 2)
    glass = _brightest(cells, patches, scanned, cells.detail)
    if glass is None or not _DIMMEST_NOISY <= glass.brightness <= _BRIGHTEST_NOISY:
        return None
    red, green, blue = glass.colour
    return glass if green >= min(red, blue) - 1 and green >= blue - 3 else None


def _margin(cells: Cells, possible: Mask, scanned: Mask) -> Glass | None:
    """A scan that follows the tissue closely leaves only a thin strip of glass."""
    smooth = possible & (cells.roughness <= SMOOTH)
    # Pale tissue has a few smooth cells by chance.
    if not scanned.any() or np.count_nonzero(smooth) < 0.1 * np.count_nonzero(possible):
        return None
    return _brightest(cells, smooth, scanned, cells.roughness)


def _white_is_glass(cells: Cells, white: Mask, found: Glass) -> bool:
    """Many scanners turn glass pure white, and what was `found` is then only faint tissue.

    A scan ends in straight lines with even glass inside them, and tissue does not.
    """
    if white.mean() < _MUCH_WHITE:
        return False
    beside = grow(white)
    edge = beside & (cells.roughness > 2 * SMOOTH)
    inside = grow(beside) & ~beside
    even = inside & (cells.roughness <= SMOOTH + 1.5 * found.noise)
    return bool(
        (edge & cells.is_straight).sum() < _STRAIGHT_EDGE * edge.sum()
        or even.sum() < _EVEN_EDGE * inside.sum()
    )


def _dark_field(cells: Cells, scanned: Mask) -> Glass | None:
    dark, area = np.count_nonzero(cells.brightness < _DARK_FIELD), np.count_nonzero(scanned)
    # The white may be unscanned, or it may be glass with black ink and ordinary tissue on it.
    all_dim = np.count_nonzero(scanned & (cells.brightness > _DIM)) < 0.01 * area
    if 2 * dark <= (area if all_dim else scanned.size):
        return None
    colours = cells.colour.reshape(3, -1)[:, sample(scanned)]
    # Capped, so that a field which dim tissue fills is not its own background.
    red, green, blue = np.minimum(np.quantile(colours, 0.02, axis=1), _DARK_FIELD).tolist()
    return Glass((red, green, blue), max(red, green, blue), dark=True)


def _brightest(cells: Cells, patches: Mask, scanned: Mask, texture: Values) -> Glass | None:
    if not patches.any():
        return None
    brightness, chosen = cells.brightness.ravel(), sample(patches)
    level = np.quantile(brightness[chosen], 0.95, method="lower")
    # Tissue only takes light away, so patches that much of the slide outshines are tissue.
    if level + _SAME_BRIGHTNESS < np.quantile(brightness[sample(scanned)], 0.9):
        return None
    chosen = chosen[abs(brightness[chosen] - level) <= _SAME_BRIGHTNESS]
    red, green, blue = np.median(cells.colour.reshape(3, -1)[:, chosen], axis=1).tolist()
    noise = float(np.median(texture.ravel()[chosen]))
    return Glass((red, green, blue), float(np.median(brightness[chosen])), noise, seen=True)
