"""What a slide's embeddings were made from, in a form that can be checked without opening it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsiprof.engine.outputs.recipe import by_flag
from wsiprof.engine.slides.storage import StorageError, persist
from wsiprof.inputs.slide_files import files_of
from wsiprof.inputs.slide_stamps import file_stamp, slide_stamp
from wsiprof.settings import Role, Settings


@dataclass(frozen=True)
class Provenance:
    """While `inputs` are unchanged, so are the embeddings. `contents` is the same for a copy."""

    inputs: dict[str, Any]
    contents: str | None


def slide_inputs(path: str, settings: Settings) -> dict[str, Any]:
    """`settings` are the slide's own, with what its row in a list says."""
    sources = [
        source and str(Path(source).absolute()) for source in (settings.coords, settings.mask)
    ]
    return {"files": slide_stamp(path), **by_flag(settings, Role.SPACING), "sources": sources}


def tile_inputs(tiles_from: str | None) -> dict[str, Any]:
    """Of the coordinates or the mask."""
    return {"tiles_from": tiles_from, "tiles_from_stamp": tiles_from and file_stamp(tiles_from)}


def has_changed(path: str, inputs: dict[str, Any]) -> bool:
    with suppress(OSError, StorageError):  # A passing error is no change, so it is waited out.
        persist(path, lambda: [file.stat() for file in files_of(path)])
    return bool(inputs["files"] != slide_stamp(path))
