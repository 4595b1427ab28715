"""The coordinates and masks that go with slides."""

import os
from dataclasses import dataclass
from pathlib import Path

from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import files_by_id, names_of, original_of
from wsiprof.inputs.slide_names import MASK_LABELS, SlideEntry, url_refusal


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
_PICTURES = (".png", ".tif", ".tiff", ".ome.tif", ".ome.tiff", ".jpg", ".jpeg", ".bmp")
MASK = Companion(
    "--mask",
    "mask",
    tuple(
        label + extension for label in ("", *MASK_LABELS) for extension in (*_PICTURES, ".geojson")
    ),
    "{0}.png, {0}.tif, {0}_mask.tif or {0}.geojson",
)


def has_contours(mask: str) -> bool:
    return mask.lower().endswith((".geojson", ".json"))


def matching_files(kind: Companion, folder: str, slide: SlideEntry) -> list[Path]:
    """The files in `folder` that are named after the slide's id, or else after its file."""
    by_id, path = files_by_id(folder, kind.endings), Path(slide.path)
    for key in names_of(slide):
        names = by_id.get(key, [])
        # Masks may lie among their slides.
        if path.name in names and (len(names) > 1 or _is_slide(Path(folder, path.name), slide)):
            names = [name for name in names if name != path.name]
        if kind is MASK:  # Beside a picture, they may be annotations of anything.
            names = [name for name in names if not has_contours(name)] or names
        if names := [n for n in names if n.replace(HS2P_META, ".npz") not in set(names) - {n}]:
            return [Path(folder, name) for name in names]
    return []


def find_companion(kind: Companion, given: str, slide: SlideEntry) -> str:
    """`given` itself, or the slide's file in it where it is a folder."""
    if not os.path.isdir(given):  # noqa: PTH112 (which, unlike Path's, never raises)
        if not os.path.isfile(given):  # noqa: PTH113
            missing = f"there is no {kind.noun} file or folder {given}; check the path"
            raise InputError(url_refusal(given) or missing)
        return given
    files = matching_files(kind, given, slide)
    if not files:
        names = kind.examples.format(slide.id)
        remedy = f"add one named like {names}"
        if kind is COORDINATES and (inner := Path(given, "patches")).is_dir():
            remedy = f"give --coords {inner}"
        raise InputError(f"{given} has no {kind.noun} for {slide.id}; {remedy}")
    if len(files) > 1:
        names = " and ".join(file.name for file in files)
        raise InputError(f"{names} in {given} each match {slide.id}; keep only one there")
    return str(files[0])


def _is_slide(file: Path, slide: SlideEntry) -> bool:
    return os.path.realpath(file) == os.path.realpath(original_of(slide.path))
