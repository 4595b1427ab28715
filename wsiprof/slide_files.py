"""Finding slides on disk and naming them, without opening any."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from wsiprof.errors import InputError, first_line

# Longest first, so that ".ome.tiff" wins over ".tiff".
EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".svslide", ".tiff", ".ndpi", ".mrxs"),
    *(".tif", ".svs", ".scn", ".bif", ".vms", ".vmu", ".dcm", ".czi", ".avs"),
)
#: Formats in which the file that is named holds only a part of the slide.
MANY_FILES = (".mrxs", ".vms", ".vmu", ".dcm")


@dataclass(frozen=True)
class SlideEntry:
    """A slide of a run, with what its row in a slide list says. `id` names its outputs."""

    path: str
    id: str
    slide_mpp: float | None = None
    mask: str | None = None


def slide_id(path: str) -> str:
    """The file name less its format's extension."""
    name = Path(path).name
    known = next((ending for ending in EXTENSIONS if name.lower().endswith(ending)), None)
    return name[: -len(known)] if known else Path(name).stem


def embeddings_path(folder: str, slide_path: str) -> Path:
    return Path(folder) / f"{slide_id(slide_path)}.h5"


def find_slides(arguments: Iterable[str]) -> list[str]:
    """Absolute paths of the slides named, with each folder replaced by the slides in it."""
    by_id: dict[str, str] = {}
    for argument in arguments:
        for path in _expand(Path(argument)):
            absolute = os.path.abspath(path)  # noqa: PTH100 (resolving would rename linked slides)
            other = by_id.setdefault(slide_id(absolute), absolute)
            if other != absolute:
                raise InputError(
                    f"{other} and {absolute} share the id {slide_id(absolute)!r};"
                    " rename one or run them apart"
                )
    return list(by_id.values())


def _expand(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        slides = sorted(
            entry
            for entry in path.iterdir()
            if entry.name.lower().endswith(EXTENSIONS) and not entry.name.startswith(".")
        )
    except OSError as error:
        raise InputError(f"cannot open slide {path}: {first_line(error)}; check the path") from None
    if not slides:
        raise InputError(f"{path} holds no slide (.svs, .tiff, .ndpi, ...); name one with --slide")
    return slides
