"""Which slides some paths name, and which files make up a slide."""

import configparser
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from wsiprof.errors import InputError, first_line
from wsiprof.inputs.dicom_series import series_in, series_of
from wsiprof.inputs.folder_search import FolderSearch, Found, PassedOver, found_at, owner_of
from wsiprof.inputs.slide_names import (
    SlideEntry,
    id_key,
    slide_id,
    unread_format,
    url_refusal,
)

#: Formats in which the file that is named holds only a part of the slide.
MANY_FILES = (".mrxs", ".vms", ".vmu", ".dcm")
#: Beside a staged copy, a file that holds the path that it was copied from.
ORIGIN_NOTE = ".wsiprof-origin"
_HAMAMATSU_KEYS = ("imagefile", "mapfile", "optimisationfile", "macroimage")
_MAX_DESCRIPTION_BYTES = 1 << 16


def files_of(path: str) -> list[Path]:
    """Every file that holds a part of the slide, in a fixed order, with the named one first."""
    slide, others = Path(path), []
    with suppress(OSError, ValueError, configparser.Error):
        if slide.suffix.lower() == ".mrxs":
            others = _mrxs_data(slide)
        elif slide.suffix.lower() in (".vms", ".vmu"):
            others = _hamamatsu_data(slide)
        elif series := series_of(path):
            own = os.path.realpath(path)
            others = [Path(file) for file in series.files if os.path.realpath(file) != own]
    return [slide, *others]


def _mrxs_data(slide: Path) -> list[Path]:
    """From beside a link, where OpenSlide looks, or else from beside the file that it leads to."""
    for file in (slide, Path(os.path.realpath(slide))):
        if (file.with_suffix("") / "Slidedat.ini").is_file():
            return sorted(filter(Path.is_file, file.with_suffix("").iterdir()))
    return []


def _hamamatsu_data(slide: Path) -> list[Path]:
    ini = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    with slide.open("rb") as description:
        ini.read_string(description.read(_MAX_DESCRIPTION_BYTES).decode("utf-8-sig", "replace"))
    values = (pair for section in ini.values() for pair in section.items())
    names = sorted({name for key, name in values if name and key.startswith(_HAMAMATSU_KEYS)})
    for folder in (slide.parent, Path(os.path.realpath(slide)).parent):
        if files := [folder / name for name in names if (folder / name).is_file()]:
            return files
    return []


def original_of(path: str) -> Path:
    """Where the slide lies among its neighbours, even if `path` is a staged copy."""
    try:
        return Path(os.fsdecode(Path(path).with_name(ORIGIN_NOTE).read_bytes()))
    except OSError:
        return Path(path)


def names_of(slide: SlideEntry) -> list[str]:
    """The `id_key` of each name that other tools may know it by, the likeliest first."""
    names, files = [slide.id], [Path(slide.path)]
    if series := series_of(slide.path):
        series = series_of(str(original_of(slide.path))) or series
        files = list(map(Path, series.files))
        alone = len(series_in(str(files[0].parent))) == 1
        names += [series.id, files[0].parent.name] if alone else [series.id]
        # What looks like the extension of a file named by its UID is a part of that name.
        names += [file.stem if file.suffix[1:].isalpha() else file.name for file in files]
    else:
        names += [slide_id(slide.path), files[0].stem]
    return [id_key(name) for name in (*names, *(file.name for file in files))]


def find_slides(arguments: Iterable[str]) -> list[str]:
    """Absolute paths of the slides named, with each folder replaced by the slides in it."""
    return [slide.path for slide in search_slides(arguments, FolderSearch())]


def search_slides(arguments: Iterable[str], search: FolderSearch) -> list[SlideEntry]:
    found = search.without_masks([slide for given in arguments for slide in _expand(given, search)])
    by_id: dict[str, list[Found]] = {}
    for slide in _once_each(found, search.passed):
        by_id.setdefault(id_key(slide.id), []).append(slide)
    best = (slide for rivals in by_id.values() for slide in best_of(rivals, search.passed))
    return distinct(SlideEntry(slide.path, slide.id) for slide in best)


def best_of(rivals: list[Found], passed: PassedOver) -> list[Found]:
    """Of the files that claim one name, the one that gets it, or else all that tie."""
    first, best = min(rivals, key=_rank), []
    for slide in rivals:
        if slide is not first and is_same_file(slide.path, first.path):
            continue
        if slide is first or (first.readable and _rank(slide) == _rank(first)):
            best.append(slide)
        else:
            reason = "files whose id a shallower or a readable file has"
            passed.add(reason, slide.path, f" for {first.path}")
    return best


def distinct(slides: Iterable[SlideEntry]) -> list[SlideEntry]:
    """A slide that is repeated exactly counts once."""
    by_id: dict[str, SlideEntry] = {}
    for slide in slides:
        other = by_id.setdefault(id_key(slide.id), slide)
        if not is_same_file(other.path, slide.path):
            raise InputError(
                f"{other.path} and {slide.path} share the id {slide.id!r};"
                " rename one, run them apart, or give a --manifest with the columns image_path and"
                " sample_id"
            )
        if (other.slide_mpp, other.mask) != (slide.slide_mpp, slide.mask):
            raise InputError(f"{slide.id!r} is listed with two spacings or masks; remove one row")
    return list(by_id.values())


def is_same_file(path: str, other: str) -> bool:
    return path == other or _file_key(path) == _file_key(other)


def _file_key(path: str) -> object:
    """With the size and time, since some network file systems give many files one inode."""
    try:
        status = os.stat(path)  # noqa: PTH116 (paths take several times longer)
    except (OSError, ValueError):
        return path
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _rank(slide: Found) -> tuple[bool, int]:
    return not slide.readable, slide.depth


def _once_each(found: list[Found], passed: PassedOver) -> list[Found]:
    """A file counts once, under its own name rather than a link's.

    Only links that lie side by side each count, as somebody made them to be slides.
    """
    mentions: dict[object, list[Found]] = {}
    for slide in found:
        mentions.setdefault(_file_key(slide.path), []).append(slide)
    kept = []
    for same in mentions.values():
        links = {slide for slide in same if len(same) > 1 and Path(slide.path).is_symlink()}
        first = min(same, key=lambda slide: (not slide.named, slide.depth, slide in links))
        for slide in same:
            beside = {slide, first} <= links and Path(slide.path).parent == Path(first.path).parent
            if slide is first or beside:
                kept.append(slide)
            elif slide.id != first.id:
                reason = "links to a slide that is in the run"
                passed.add(reason, slide.path, f" for {first.path}")
    return kept


def _expand(given: str, search: FolderSearch) -> list[Found]:
    if refusal := url_refusal(given):
        raise InputError(refusal)
    path = os.path.abspath(given)  # noqa: PTH100 (resolving would rename linked slides)
    try:
        Path(given).stat()
    except OSError as error:
        raise InputError(
            f"cannot open slide {given}: {first_line(error)}; check the path"
        ) from None
    if not Path(path).is_dir() or unread_format(path):
        return [replace(found_at(path), named=True)]
    # A shell's * gives a slide's data folder along with the slide.
    if owner := owner_of(path):
        return [found_at(owner)]
    if not (slides := search.slides_in(path)):
        but = "".join(f" ({line})" for line in search.passed.lines()[:1])
        raise InputError(
            f"{given} holds no slide (.svs, .tiff, .ndpi, ...){but}; name one with --slide"
        )
    return slides


def files_by_id(folder: str, endings: tuple[str, ...]) -> dict[str, list[str]]:
    """The names in `folder` by `id_key`. It is listed again only once it has changed."""
    try:
        status = Path(folder).stat()
        return _files_by_id(folder, endings, (status.st_dev, status.st_ino, status.st_mtime_ns))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {first_line(error)}; check the path") from None


@lru_cache(8)
def _files_by_id(folder: str, endings: tuple[str, ...], stamp: object) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (paths take several times longer)
        for ending in filter(name.lower().endswith, endings):
            found.setdefault(id_key(name[: -len(ending)]), []).append(name)
    return found
