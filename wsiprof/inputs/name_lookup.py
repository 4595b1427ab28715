"""The slides that the names in a slide list mean."""

# os.path is several times faster than pathlib, and never raises for an odd name.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118

import os
from collections.abc import Sequence
from functools import cached_property

from wsiprof.inputs.dicom_series import may_be_dicom, series_in
from wsiprof.inputs.folder_search import FolderSearch, Found, found_at
from wsiprof.inputs.slide_files import best_of, files_by_id, names_of
from wsiprof.inputs.slide_names import SLIDE_ENDINGS, SlideEntry, id_key, unread_format


class NameLookup:
    """Looks in `folders`, beside the list, in the working directory, and last below `folders`."""

    def __init__(self, folders: Sequence[str], list_folder: str, search: FolderSearch) -> None:
        self._roots = list(dict.fromkeys(map(os.path.abspath, folders)))
        self._folders = list(dict.fromkeys(map(os.path.abspath, [*folders, list_folder, ""])))
        self._search = search
        self._slides_in: dict[str, dict[str, list[str]]] = {}

    def file(self, name: str) -> str:
        """Where `name` is, or else where it was looked for first."""
        places = self._places(name)
        return next(filter(os.path.isfile, places), places[0])

    def slides(self, name: str) -> list[Found]:
        """The slides that `name` may mean, with or without its extension."""
        found = self._files(name)
        if not found and (series := self.series(name)):
            return series
        if not has_extension(name) and found and all(map(self._is_stray_tiff, found)):
            found = [s for s in self._below.get(id_key(name), []) if s.readable] or found
        elif not any(slide.readable for slide in found):
            below = self._below.get(id_key(bare_id(name.replace("\xa0", " "))), [])
            found += [slide for slide in below if _fits(name, slide.path)]
        return best_of(found, self._search.passed) if found else []

    def series(self, name: str) -> list[Found]:
        """The DICOM slides in the folder of that name."""
        for place in filter(os.path.isdir, self._places(name) if name else ()):
            if found := series_in(place):
                return [found_at(series.files[0]) for series in found.values()]
        return []

    def _is_stray_tiff(self, slide: Found) -> bool:
        """One that lies beside the list, and not among the slides, may well be a mask."""
        is_outside = not any(slide.path.startswith(f"{root}/") for root in self._roots)
        return is_outside and slide.path.lower().endswith((".tif", ".tiff"))

    def _files(self, name: str) -> list[Found]:
        for place in self._places(name):
            if os.path.isfile(place) or (unread_format(place) and os.path.isdir(place)):
                return [found_at(place)]
            folder, base = os.path.split(place)
            names = self._listing(folder).get(id_key(bare_id(base)), [])
            paths = [os.path.join(folder, each) for each in names if _fits(base, each)]
            if paths := [path for path in paths if unread_format(path) or not os.path.isdir(path)]:
                return list(map(found_at, paths))
        return []

    @cached_property
    def _below(self) -> dict[str, list[Found]]:
        """By name. A list whose names are all found directly never pays for this search."""
        found = [slide for root in self._roots for slide in self._search.slides_in(root)]
        by_name: dict[str, list[Found]] = {}
        for slide in self._search.without_masks(found):
            entry = SlideEntry(slide.path, slide.id)
            for name in set(names_of(entry)) if may_be_dicom(slide.path) else {id_key(slide.id)}:
                by_name.setdefault(name, []).append(slide)
        return by_name

    def _places(self, name: str) -> list[str]:
        pasted = name.replace("\\", "/").replace("\xa0", " ")  # From Windows, or a web page.
        spellings = dict.fromkeys([os.path.expanduser(name), pasted])
        places = (os.path.join(folder, one) for folder in self._folders for one in spellings)
        return list(dict.fromkeys(map(os.path.normpath, places)))

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._slides_in:
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            self._slides_in[folder] = files_by_id(folder, SLIDE_ENDINGS) if readable else {}
        return self._slides_in[folder]


def has_extension(name: str) -> bool:
    return name.lower().endswith(SLIDE_ENDINGS)


def bare_id(name: str) -> str:
    """Unlike a file's name, `a.1` in a list is a whole id."""
    return name[: -len(_extension(name)) or None]


def _fits(name: str, path: str) -> bool:
    """Whether the file has the name's extension, if the name has one."""
    return _extension(name) in ("", _extension(path))


def _extension(name: str) -> str:
    return next(filter(name.lower().endswith, SLIDE_ENDINGS), "")
