"""The slides of a run, from --slide and --manifest."""

# os.path is several times faster than pathlib, and never raises for an odd name.
# ruff: noqa: PTH110, PTH112, PTH119, PTH120

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import (
    COORDINATES,
    MASK,
    Companion,
    find_companion,
    matching_files,
)
from wsiprof.inputs.dicom_series import may_be_dicom
from wsiprof.inputs.folder_search import FolderSearch, PassedOver
from wsiprof.inputs.name_lookup import NameLookup, bare_id, has_extension
from wsiprof.inputs.slide_files import distinct, is_same_file, search_slides
from wsiprof.inputs.slide_names import SlideEntry, slide_id, unread_format, url_refusal
from wsiprof.inputs.tables import Table, parse_number
from wsiprof.settings import Settings, flag_of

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
    outputs = ("embeddings", "coords", "mask", "stage", "check_against")
    search = FolderSearch({flag_of(name): getattr(settings, name) for name in outputs})
    given = settings.slide if settings.manifest else ()
    folders = [path for path in given if os.path.isdir(path) and not unread_format(path)]
    named = search_slides((path for path in settings.slide if path not in folders), search)
    listed = read_slide_list(settings.manifest, folders, search) if settings.manifest else []
    paths = {entry.path for entry in listed}
    slides = distinct([*listed, *(entry for entry in named if entry.path not in paths)])
    if settings.coords is not None:
        _check_companions(COORDINATES, settings.coords, slides)
        slides = [replace(slide, mask=None) for slide in slides]
    elif settings.mask is not None:
        slides = _without_masks(slides, settings.mask, search.passed)
        _check_companions(MASK, settings.mask, [slide for slide in slides if not slide.mask])
    if notices is not None:
        notices += search.passed.lines()
    return slides


def read_slide_list(path: str, folders: Sequence[str], search: FolderSearch) -> list[SlideEntry]:
    if refusal := url_refusal(path):
        raise InputError(refusal)
    finder = NameLookup(folders, os.path.dirname(path), search)
    entries = list(_entries(Table(path, MAX_SLIDES), finder))
    if not entries:
        raise InputError(f"{path} lists no slide; add a row for each")
    if not any(os.path.exists(entry.path) for entry in entries):
        raise InputError(
            f"no slide that {path} lists exists, such as {entries[0].path!r};"
            " correct the paths, or give their folder with --slide"
        )
    return entries


def _entries(table: Table, finder: NameLookup) -> Iterator[SlideEntry]:
    def names_a_slide(row: dict[str, str]) -> bool:
        return any(finder.slides(row[column]) for column in _PATH_COLUMNS if row.get(column))

    layout = table.find_header([*_PATH_COLUMNS, *_SPACING_COLUMNS, *_MASK_COLUMNS], names_a_slide)
    layout = layout or table.assume_header(
        ["path"], lambda cell: bool(has_extension(cell) or url_refusal(cell) or finder.series(cell))
    )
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
        if source == "slide_id" and has_extension(row.get("path", "")):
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
        if refusal := url_refusal(name) or url_refusal(mask or ""):
            raise table.error(line, refusal)
        found = finder.slides(name)
        # A folder of several DICOM series gives them all, unless they would share an id.
        if len(found) > 1 and (given_id or found != finder.series(name)):
            choices = " or ".join(slide.path for slide in found[:3])
            raise table.error(line, f"{name} may be {choices}; add its extension, or give its path")
        spacing = _spacing(table, line, _first_value(row, _SPACING_COLUMNS))
        mask = mask and finder.file(mask)
        if source == "sample_id" and len(found) == 1 and may_be_dicom(found[0].path):
            given_id = bare_id(name) if _is_plain_name(name) else None
        for slide in found:
            yield SlideEntry(slide.path, given_id or slide.id, spacing, mask)
        if not found:
            path = finder.file(name)
            yield SlideEntry(path, given_id or bare_id(os.path.basename(path)), spacing, mask)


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


def _is_plain_name(name: str) -> bool:
    odd = any(character < " " or character in "/\\" for character in name)
    return not odd and name not in (".", "..") and len(name.encode()) <= MAX_ID_BYTES


def _without_masks(slides: list[SlideEntry], given: str, passed: PassedOver) -> list[SlideEntry]:
    """A TIFF mask that lies among the slides looks like one of them."""
    if os.path.isdir(given):
        masks = {file.absolute() for slide in slides for file in matching_files(MASK, given, slide)}
    else:
        masks = {Path(given).absolute()}
    paths = {os.path.normpath(mask) for mask in masks}
    kept = [slide for slide in slides if slide.path not in paths]
    for slide in slides:
        if kept and slide.path in paths:
            passed.add("the masks that --mask gives", slide.path)
    return kept or slides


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
    elif any(slide.id != slide_id(slide.path) for slide in slides):
        _check_unshared(kind, given, slides)


def _check_unshared(kind: Companion, folder: str, slides: list[SlideEntry]) -> None:
    """Slides with ids of their own may still have one file name, such as `level-0.dcm`."""
    owners: dict[Path, SlideEntry] = {}
    for slide in slides:
        for file in matching_files(kind, folder, slide):
            other = owners.setdefault(file, slide)
            if not is_same_file(other.path, slide.path):
                raise InputError(
                    f"{file} matches both {other.path} and {slide.path}; name each slide's"
                    f" {kind.noun} by its id, as in {kind.examples.format(slide.id)}"
                )
