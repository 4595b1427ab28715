"""Finding slides and the files that go with them, and naming them, without opening any."""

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


@dataclass(frozen=True)
class Companion:
    """A kind of file that goes with a slide, and is named by its id and one of `endings`."""

    flag: str
    noun: str
    endings: tuple[str, ...]
    examples: str


HS2P_META = ".meta.json"
COORDINATES = Companion(
    "--coords",
    "coordinates",
    (
        *(".h5", ".hdf5", "_patches.h5", ".csv", ".tsv", ".npy", ".npz"),
        *(name + end for name in (".coordinates", ".tiles") for end in (".npz", HS2P_META)),
    ),
    "{0}.h5, {0}_patches.h5, {0}.coordinates.npz, {0}.csv or {0}.npy",
)
MASK = Companion(
    "--mask",
    "mask",
    tuple(
        label + extension
        for label in ("", "_mask", "-mask", ".mask", "_tissue", "_tissue_mask")
        for extension in (".png", ".tif", ".tiff", ".ome.tif", ".ome.tiff", ".jpg", ".jpeg", ".bmp")
    ),
    "{0}.png, {0}.tif or {0}_mask.tif",
)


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


def matching_files(kind: Companion, folder: str, slide: SlideEntry) -> list[Path]:
    """The files in `folder` that are named after the slide's id, or else after its file."""
    by_id, path = files_by_id(folder, kind.endings), Path(slide.path)
    for key in (slide.id, slide_id(slide.path), path.stem, path.name):
        names = by_id.get(id_key(key), [])
        # Masks may lie among their slides, and a staged slide is not at its own path.
        if path.name in names and (len(names) > 1 or _is_same(Path(folder, path.name), path)):
            names = [name for name in names if name != path.name]
        if names := [n for n in names if n.replace(HS2P_META, ".npz") not in set(names) - {n}]:
            return [Path(folder, name) for name in names]
    return []


def find_companion(kind: Companion, given: str, slide: SlideEntry) -> str:
    """`given` itself, or the slide's file in it where it is a folder."""
    if not os.path.isdir(given):  # noqa: PTH112 (which, unlike Path's, never raises)
        if not os.path.isfile(given):  # noqa: PTH113
            raise InputError(f"there is no {kind.noun} file or folder {given}; check the path")
        return given
    files = matching_files(kind, given, slide)
    if not files:
        names = kind.examples.format(slide.id)
        raise InputError(f"{given} has no {kind.noun} for {slide.id}; add one named like {names}")
    if len(files) > 1:
        names = " and ".join(file.name for file in files)
        raise InputError(f"{names} in {given} each match {slide.id}; keep only one there")
    return str(files[0])


def _is_same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
