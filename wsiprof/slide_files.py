"""Finding slides and naming them, without opening any."""

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from wsiprof.errors import InputError, first_line

# Longest first, so that ".ome.tiff" wins over ".tiff".
EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".svslide", ".tiff", ".ndpi", ".mrxs"),
    *(".tif", ".svs", ".scn", ".bif", ".vms", ".vmu", ".dcm", ".czi", ".avs"),
    # These have no ".ome" form here, so `a.ome.btf` keeps the id `a.ome`.
    *(".qptiff", ".ptiff", ".ptif", ".btf", ".tf2", ".tf8"),
)
UNREAD_FORMATS = {
    ".vsi": "Olympus VSI",
    ".isyntax": "Philips iSyntax",
    ".kfb": "KFBIO KFB",
    ".sdpc": "Sqray SDPC",
    ".ome.zarr": "OME-Zarr",
}
#: Formats in which the file that is named holds only a part of the slide.
MANY_FILES = (".mrxs", ".vms", ".vmu", ".dcm")
#: Beside a staged copy, a file that holds the path that it was copied from.
ORIGIN_NOTE = ".wsiprof-origin"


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


def files_of(path: str) -> list[Path]:
    """Every file that holds a part of the slide, in a fixed order, with the named one first."""
    slide = Path(path)
    data = slide.resolve().with_suffix("").rglob("*") if slide.suffix.lower() == ".mrxs" else ()
    return [slide, *sorted(file for file in data if file.is_file())]


def unread_format(path: str) -> str | None:
    """The name of the slide's format, if it is one that no reader here can decode."""
    name = Path(path).name.lower()
    return next((kind for ending, kind in UNREAD_FORMATS.items() if name.endswith(ending)), None)


def original_of(path: str) -> Path:
    """Where the slide lies among its neighbours, even if `path` is a staged copy."""
    try:
        return Path(os.fsdecode(Path(path).with_name(ORIGIN_NOTE).read_bytes()))
    except OSError:
        return Path(path)


def names_of(slide: SlideEntry) -> list[str]:
    """The `id_key` of each name that other tools may know it by, the likeliest first."""
    path = Path(slide.path)
    return [id_key(name) for name in (slide.id, slide_id(slide.path), path.stem, path.name)]


def find_slides(arguments: Iterable[str]) -> list[str]:
    """Absolute paths of the slides named, with each folder replaced by the slides in it."""
    paths = (path for argument in arguments for path in _expand(Path(argument)))
    absolute = map(os.path.abspath, paths)  # Resolving would rename linked slides.
    return [slide.path for slide in distinct(SlideEntry(path, slide_id(path)) for path in absolute)]


def distinct(slides: Iterable[SlideEntry]) -> list[SlideEntry]:
    """A slide that is repeated exactly counts once."""
    by_id: dict[str, SlideEntry] = {}
    for slide in slides:
        other = by_id.setdefault(slide.id, slide)
        if other.path != slide.path:
            raise InputError(
                f"{other.path} and {slide.path} share the id {slide.id!r};"
                " rename one, give each its own sample_id in a --manifest, or run them apart"
            )
        if other != slide:
            raise InputError(f"{slide.id!r} is listed with two spacings or masks; remove one row")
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


def files_by_id(folder: str, endings: tuple[str, ...]) -> dict[str, list[str]]:
    """The names in `folder` by `id_key`. It is listed again only once it has changed."""
    try:
        status = Path(folder).stat()
        return _files_by_id(folder, endings, (status.st_dev, status.st_ino, status.st_mtime_ns))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {first_line(error)}; check the path") from None


def id_key(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems with it."""
    return unicodedata.normalize("NFC", name)


@lru_cache(8)
def _files_by_id(folder: str, endings: tuple[str, ...], stamp: object) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (paths take several times longer)
        for ending in filter(name.lower().endswith, endings):
            found.setdefault(id_key(name[: -len(ending)]), []).append(name)
    return found
