"""Colours by role, and the glyph of each stage, so that no meaning rests on colour alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Palette:
    """Colours are "#rrggbb". `heat` runs from cheap to costly."""

    name: str
    is_dark: bool
    background: str
    surface: str
    text: str
    muted: str
    border: str
    accent: str
    good: str
    warning: str
    bad: str
    forward: str
    gpu_decode: str
    preprocess: str
    ready_wait: str
    write: str
    loader_wait: str
    other: str
    decode: str
    storage: str
    heat: tuple[str, ...]


DARK = Palette(
    name="dark",
    is_dark=True,
    background="#11141b",
    surface="#232936",
    text="#d9dee8",
    muted="#8b95a8",
    border="#3d4658",
    accent="#7ab4ff",
    good="#6fd08c",
    warning="#f2b84b",
    bad="#ff6b78",
    forward="#4fbf87",
    gpu_decode="#e58fb1",
    preprocess="#5cc8e0",
    ready_wait="#7a9bff",
    write="#c792ea",
    loader_wait="#f2a541",
    other="#788296",
    decode="#5ea8f2",
    storage="#e88ac2",
    heat=("#2b3a8f", "#7b3294", "#d1426b", "#f68d3c", "#fbe768"),
)

LIGHT = Palette(
    name="light",
    is_dark=False,
    background="#fbfaf7",
    surface="#e7e5df",
    text="#20242c",
    muted="#5d6573",
    border="#b5b9c2",
    accent="#1b5fc4",
    good="#17753f",
    warning="#965700",
    bad="#c42338",
    forward="#2b9a66",
    gpu_decode="#b83d73",
    preprocess="#0f88a3",
    ready_wait="#4a5fd0",
    write="#8a46c2",
    loader_wait="#c96f05",
    other="#7d8491",
    decode="#2f78cc",
    storage="#bf3f8d",
    heat=("#fbe9a0", "#f8b04a", "#e5613f", "#a92a6b", "#4a1a70"),
)

# Hues from Okabe and Ito's set, with good and bad as blue and orange instead of green and red.
COLOUR_BLIND = Palette(
    name="colour-blind",
    is_dark=True,
    background="#101214",
    surface="#272b30",
    text="#eceff2",
    muted="#9aa3ad",
    border="#4a515a",
    accent="#56b4e9",
    good="#56b4e9",
    warning="#f0e442",
    bad="#f5822a",
    forward="#3d9be0",
    gpu_decode="#00b889",
    preprocess="#b5dcf2",
    ready_wait="#f0e442",
    write="#cc79a7",
    loader_wait="#e69f00",
    other="#868e97",
    decode="#00b889",
    storage="#cc79a7",
    heat=("#1c3f7a", "#4f5f7f", "#8a8779", "#c4b56c", "#fee838"),
)

PALETTES = {palette.name: palette for palette in (DARK, LIGHT, COLOUR_BLIND)}

GLYPHS = {
    "forward": "█",
    "gpu_decode": "▞",
    "preprocess": "▓",
    "ready_wait": "▒",
    "write": "▚",
    "loader_wait": "░",
    "other": "·",
    "decode": "█",
    "storage": "▒",
    "blocked": "×",
    "idle": "_",
}
