"""The slides of a run, from --slide and --manifest."""

# os.path is several times faster than pathlib, and never raises for an odd name.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH119, PTH120

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wsiprof.companions import (
    COORDINATES,
    MASK,
    Companion,
    find_companion,
    matching_files,
)
from wsiprof.config import Settings
from wsiprof.errors import InputError
from wsiprof.slide_files import (
    EXTENSIONS,
    SlideEntry,
    distinct,
    files_by_id,
    find_slides,
    id_key,
    slide_id,
)
from wsiprof.tables import Table, parse_number

MAX_SLIDES = 1_000_000
MAX_ID_BYTES = 200
_SPACING_RANGE = (0.001, 1000)
# In order of preference. hs2p's names come first, then TRIDENT's, then CLAM's.
_PATH_COLUMNS = ("image_path", "wsi", "wsi_path", "slide_path", "slide_id", "path", "sample_id")
_SPACING_COLUMNS = ("spacing_at_level_0", "mpp")
_MASK_COLUMNS = ("mask_path", "tissue_mask_path")
_OTHER_UNITS = re.compile(
    r"\b(nm|mm|cm|m|inch|dpi|(nano|milli)\w+)\b|^(px|pixels?)\W*(/|per)", re.I
)
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}


def gather_slides(settings: Settings, notices: list[str] | None = None) -> list[SlideEntry]:
    """Raises `InputError` for whatever is wrong that shows without opening a slide.

    `notices` is given a line for each kind of file that was passed over.
    """
    folders = [path for path in settings.slide if settings.manifest and os.path.isdir(path)]
    named = find_slides(path for path in settings.slide if path not in folders)
    listed = read_slide_list(settings.manifest, folders) if settings.manifest else []
    paths = {entry.path for entry in listed}
    others = [SlideEntry(path, slide_id(path)) for path in named if path not in paths]
    slides = distinct([*listed, *others])
    if settings.coords is not None:
        _check_companions(COORDINATES, settings.coords, slides)
        return [replace(slide, mask=None) for slide in slides]
    if settings.mask is not None:
        slides = _without_masks(slides, settings.mask)
        _check_companions(MASK, settings.mask, [slide for slide in slides if not slide.mask])
    return slides


def read_slide_list(path: str, folders: Sequence[str] = ()) -> list[SlideEntry]:
    """Names are looked up in `folders`, beside the list, then in the working directory."""
    finder = _Finder([*folders, os.path.dirname(path), ""])
    entries = list(_entries(Table(path, MAX_SLIDES), finder))
    if not entries:
        raise InputError(f"{path} lists no slide; add a row for each")
    if not any(os.path.isfile(entry.path) for entry in entries):
        raise InputError(
            f"no slide that {path} lists exists, such as {entries[0].path!r};"
            " correct the paths, or give their folder with --slide"
        )
    return entries


class _Finder:
    def __init__(self, folders: list[str]) -> None:
        self._folders = list(dict.fromkeys(map(os.path.abspath, folders)))
        self._slides_in: dict[str, dict[str, list[str]]] = {}

    def file(self, name: str) -> str:
        """Where `name` is, or else where it was looked for first."""
        places = self._places(name)
        return next(filter(os.path.isfile, places), places[0])

    def slides(self, name: str) -> list[str]:
        """The slides that `name` may mean, with or without its extension."""
        for place in self._places(name):
            if os.path.isfile(place):
                return [place]
            folder, base = os.path.split(place)
            names = self._listing(folder).get(id_key(_bare_id(base)), [])
            if _has_extension(base):
                names = [n for n in names if id_key(n).lower() == id_key(base).lower()]
            if names:
                return [os.path.join(folder, found) for found in names]
        return []

    def _places(self, name: str) -> list[str]:
        pasted = name.replace("\\", "/").replace("\xa0", " ")  # From Windows, or a web page.
        spellings = dict.fromkeys([os.path.expanduser(name), pasted])
        places = (os.path.join(folder, one) for folder in self._folders for one in spellings)
        return list(dict.fromkeys(map(os.path.normpath, places)))

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._slides_in:
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            self._slides_in[folder] = files_by_id(folder, EXTENSIONS) if readable else {}
        return self._slides_in[folder]


def _entries(table: Table, finder: _Finder) -> Iterator[SlideEntry]:
    def names_a_slide(row: dict[str, str]) -> bool:
        return any(finder.slides(row[column]) for column in _PATH_COLUMNS if row.get(column))

    layout = table.find_header([*_PATH_COLUMNS, *_SPACING_COLUMNS, *_MASK_COLUMNS], names_a_slide)
    layout = layout or table.assume_header(["path"], _has_extension)
    source = next((name for name in _PATH_COLUMNS if layout and name in layout.columns), None)
    if layout is None or source is None:
        raise InputError(
            f"{table.path} has no column that names slides; head one image_path, wsi or slide_id"
        )
    for column in layout.columns.keys() & _SPACING_COLUMNS:
        if _OTHER_UNITS.search(unit := layout.unit(column)):
            raise table.error(layout.start, f"{column} is in {unit[:40]!r}; give it in µm/px")
    for line, cells in table.rows(layout, lambda cell: bool(finder.slides(cell))):
        row = layout.named(cells)
        name = row[source]
        # Beside CLAM's slide_id, a plain `path` may instead be a folder or a file of features.
        if source == "slide_id" and _has_extension(row.get("path", "")):
            name = row["path"]
        elif source == "slide_id" and row.get("path") and finder.slides(row["path"]):
            name = name if name and finder.slides(name) else row["path"]
        # Beside CLAM's slide_id, a sample is a specimen that may have several slides.
        given_id = row.get("sample_id") if source not in ("slide_id", "sample_id") else None
        mask = _first_value(row, _MASK_COLUMNS)
        if not name:
            raise table.error(line, f"{source} is empty; fill it in or remove the row")
        if any(character < " " for character in name + (mask or "")):
            raise table.error(line, "a path holds a line break or a control character; remove it")
        if given_id and not _is_plain_name(given_id):
            problem = f"sample_id {given_id[:MAX_ID_BYTES]!r} cannot name a file"
            raise table.error(line, f"{problem}; use up to {MAX_ID_BYTES} bytes and no slash")
        found = finder.slides(name)
        if len(found) > 1:
            raise table.error(line, f"{name} may be {' or '.join(found)}; add its extension")
        path = found[0] if found else finder.file(name)
        own_id = slide_id(path) if found else _bare_id(os.path.basename(path))
        spacing = _spacing(table, line, _first_value(row, _SPACING_COLUMNS))
        yield SlideEntry(path, given_id or own_id, spacing, mask and finder.file(mask))


def _first_value(row: dict[str, str], columns: tuple[str, ...]) -> str | None:
    return next((row[name] for name in columns if row.get(name, "").lower() not in _NO_VALUE), None)


def _spacing(table: Table, line: int, text: str | None) -> float | None:
    if text is None:
        return None
    value, (least, most) = parse_number(text), _SPACING_RANGE
    if value is None or not least <= value <= most:
        remedy = f"give µm/px as a number from {least} to {most}, or leave it empty"
        raise table.error(line, f"{text[:40]!r} is not a spacing; {remedy}")
    return value


def _has_extension(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _bare_id(name: str) -> str:
    """Unlike a file's name, `a.1` in a list is a whole id."""
    return slide_id(name) if _has_extension(name) else name


def _is_plain_name(name: str) -> bool:
    odd = any(character < " " or character in "/\\" for character in name)
    return not odd and name not in (".", "..") and len(name.encode()) <= MAX_ID_BYTES


def _without_masks(slides: list[SlideEntry], given: str) -> list[SlideEntry]:
    """A TIFF mask that lies among the slides looks like one of them."""
    if os.path.isdir(given):
        masks = {file.absolute() for slide in slides for file in matching_files(MASK, given, slide)}
    else:
        masks = {Path(given).absolute()}
    paths = {os.path.normpath(mask) for mask in masks}
    return [slide for slide in slides if slide.path not in paths] or slides


def _check_companions(kind: Companion, given: str, slides: list[SlideEntry]) -> None:
    if not os.path.isdir(given):
        find_companion(kind, given, SlideEntry("", ""))
        if len(slides) > 1:
            raise InputError(
                f"{kind.flag} {given} is for one slide, and there are {len(slides):,};"
                " give a folder with a file for each, named by its id"
            )
    elif slides and not any(matching_files(kind, given, slide) for slide in slides):
        raise InputError(
            f"{given} has no {kind.noun} for any slide;"
            f" give the folder with files named like {kind.examples.format(slides[0].id)}"
        )
