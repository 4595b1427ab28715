"""A palette's heat scale, as colours for an array of levels."""

import numpy as np
from numpy.typing import NDArray

from wsiprof.themes import Palette


def channels(colour: str) -> NDArray[np.float64]:
    return np.array(list(bytes.fromhex(colour[1:])), np.float64)


def heat_colours(levels: NDArray[np.float64], palette: Palette) -> NDArray[np.float64]:
    stops = np.array([channels(colour) for colour in palette.heat])
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(levels, places, channel) for channel in stops.T], axis=-1)


def hex_colour(rgb: NDArray[np.float64]) -> str:
    return f"#{rgb.astype(np.uint8).tobytes().hex()}"
