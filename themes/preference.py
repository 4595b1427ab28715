"""The theme that the user chose last."""

from contextlib import suppress
from pathlib import Path

import platformdirs

from wsiprof.themes import DARK, PALETTES


def _path() -> Path:
    return platformdirs.user_config_path("wsiprof") / "theme"


def recall() -> str:
    with suppress(OSError, UnicodeDecodeError):
        if (name := _path().read_text("utf-8-sig").strip()) in PALETTES:
            return name
    return DARK.name


def remember(name: str) -> None:
    with suppress(OSError):  # A read-only home is no reason to stop.
        _path().parent.mkdir(parents=True, exist_ok=True)
        _path().write_text(f"{name}\n")
