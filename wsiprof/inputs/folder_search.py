"""The slides in a folder and its subfolders, and the things there that only look like slides."""

# os.path is several times faster than pathlib, and never raises for an odd name.
# ruff: noqa: PTH110, PTH113, PTH118

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from wsiprof.errors import InputError, first_line
from wsiprof.inputs.dicom_series import may_be_dicom, read_instance, series_of
from wsiprof.inputs.slide_names import (
    MASK_LABELS,
    SLIDE_ENDINGS,
    WRAPPINGS,
    id_key,
    slide_id,
    unread_format,
)

_TIFFS = tuple(tiff + outer for tiff in (".tif", ".tiff") for outer in ("", *WRAPPINGS))
# Disks and archives keep these for themselves, and often let nobody read them.
_SYSTEM_FOLDERS = {
    *("lost+found", "System Volume Information", "$RECYCLE.BIN"),
    *("#recycle", "#snapshot", "@eaDir", "__MACOSX"),
}
_ZARR_MARKS = {".zgroup", ".zarray", "zarr.json"}
_ZARR_IMAGE = re.compile(rb'"(multiscales|bioformats2raw.layout)"')
# A file that a tool leaves at the top of its output, and the folders that it makes there.
_TOOLS = (
    ("CLAM", "process_list_autogen.csv", re.compile("masks|patches|stitches")),
    ("TRIDENT", "contours_geojson", re.compile(r"thumbnails|contours.*|[\d.]+x_\d+px_.*")),
)
_MASK_FOLDER = re.compile(r"(^|[^a-z])masks?($|[^a-z])", re.I)


@dataclass(frozen=True)
class Found:
    """`depth` counts the folders between it and the one given. A `named` slide was given itself."""

    path: str
    id: str
    depth: int = 0
    readable: bool = True
    named: bool = False


class PassedOver:
    """Paths by the reason that they are not taken as slides."""

    def __init__(self) -> None:
        self._examples: dict[str, dict[str, str]] = {}

    def add(self, reason: str, path: str, detail: str = "") -> None:
        self._examples.setdefault(reason, {})[path] = path + detail

    def lines(self) -> list[str]:
        return [
            f"passed over {reason}: {next(iter(examples.values()))}"
            + (f", and {len(examples) - 1:,} more" if len(examples) > 1 else "")
            for reason, examples in self._examples.items()
        ]


@dataclass(frozen=True)
class _Exclusion:
    """Why a folder's files with these endings are not slides."""

    reason: str
    endings: tuple[str, ...] = _TIFFS


@dataclass(frozen=True)
class _Folder:
    path: str
    depth: int = 0
    exclusion: _Exclusion | None = None


_OWN_DATA = _Exclusion("files in a slide's own data folder", ("",))


def found_at(path: str, depth: int = 0) -> Found:
    """The slide that this file is, or is a part of."""
    if series := series_of(path):
        return Found(series.files[0], series.id, depth, series.has_levels)
    return Found(path, slide_id(path), depth, unread_format(path) is None)


def is_zarr_image(folder: str) -> bool:
    """Whether the folder is an OME-Zarr picture, whatever its name, and not some other array."""
    for name in (".zattrs", "zarr.json"):
        with suppress(OSError, ValueError):
            if _ZARR_IMAGE.search(Path(folder, name).read_bytes()):
                return True
    return False


def owner_of(folder: str) -> str | None:
    """The MRXS or VSI file whose data this folder holds."""
    parent, name = os.path.split(folder)
    owners = [folder + ".mrxs"] if os.path.isfile(os.path.join(folder, "Slidedat.ini")) else []
    if name.startswith("_") and name.endswith("_"):
        owners += [os.path.join(parent, name[1:-1] + ending) for ending in (".vsi", ".VSI")]
    return next(filter(os.path.isfile, owners), None)


class FolderSearch:
    """`outputs` has the folders that options such as --mask name, by their flags."""

    def __init__(self, outputs: dict[str, str | None] | None = None) -> None:
        self.passed = PassedOver()
        self._outputs: dict[str, _Exclusion] = {}
        for flag, folder in (outputs or {}).items():
            # An SVS is nobody's mask or output, but --stage copies every format.
            kind, endings = ("files", ("",)) if flag == "--stage" else ("TIFFs", _TIFFS)
            if folder:
                reason = f"{kind} in the {flag} folder"
                self._outputs[os.path.realpath(folder)] = _Exclusion(reason, endings)

    def slides_in(self, root: str) -> list[Found]:
        """The shallowest come first. `root` is absolute, and is searched whatever it is."""
        found: list[Found] = []
        queue, real = deque([_Folder(root)]), os.path.realpath(root)
        # A link to a folder above is a loop too, and would bring in the neighbouring cohorts.
        seen = {real, *map(str, Path(real).parents)}
        while queue:
            folder = queue.popleft()
            try:
                with os.scandir(folder.path) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError as error:
                found += self._unlisted(root, folder, error)
                continue
            names = {entry.name for entry in entries}
            if folder.depth and names & _ZARR_MARKS:
                if is_zarr_image(folder.path) and not folder.exclusion:
                    found.append(replace(found_at(folder.path, folder.depth - 1), readable=False))
                else:
                    self.passed.add("Zarr folders that hold no slide", folder.path)
                continue
            if "Slidedat.ini" in names and folder.depth and not folder.exclusion:
                # Its .mrxs file is missing, so it is to fail.
                found.append(replace(found_at(f"{folder.path}.mrxs", folder.depth), readable=False))
            for entry in entries:
                if not _is_folder(entry) or unread_format(entry.name):
                    found += self._file(root, entry, folder)
                elif below := self._subfolder(entry, folder, names, seen):
                    queue.append(below)
        return list(dict.fromkeys(found))

    def without_masks(self, slides: list[Found]) -> list[Found]:
        """A TIFF is a mask if it is named as another slide's, or for it in a `masks` folder."""

        def folders_of(slide: Found) -> list[str]:
            return slide.path.lower().split("/")[-1 - slide.depth : -1]

        def among_masks(slide: Found) -> bool:
            return any(map(_MASK_FOLDER.search, folders_of(slide)))

        ids = {id_key(slide.id) for slide in slides if not among_masks(slide)}
        kept = []
        for slide in slides:
            # A shell's * names masks too, but a named ID_tissue may well be a slide.
            labels = [end for end in MASK_LABELS if "mask" in end or not slide.named]
            owners = [slide.id[: -len(end)] for end in labels if slide.id.lower().endswith(end)]
            if among_masks(slide):
                owners.append(slide.id)
            if not {"mask", "masks"}.isdisjoint(folders_of(slide)):
                owners += [slide.id[: cut.start()] for cut in re.finditer("[-_. ]", slide.id)]
            if slide.path.lower().endswith(_TIFFS) and not ids.isdisjoint(map(id_key, owners)):
                self.passed.add("TIFFs named as the masks of other slides", slide.path)
            else:
                kept.append(slide)
        return kept

    def _subfolder(
        self, entry: os.DirEntry[str], parent: _Folder, beside: set[str], seen: set[str]
    ) -> _Folder | None:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            if not parent.exclusion and not entry.name.startswith(".wsiprof"):
                self.passed.add("hidden and system folders", entry.path)
            return None
        # Not by inode, which some network file systems give to many folders at once.
        if (real := os.path.realpath(entry.path)) in seen:
            return None
        seen.add(real)
        exclusion = self._outputs.get(real, parent.exclusion)
        if {f"{entry.name}.mrxs", f"{entry.name[1:-1]}.vsi", f"{entry.name[1:-1]}.VSI"} & beside:
            exclusion = _OWN_DATA if owner_of(entry.path) else exclusion
        for tool, mark, folders in _TOOLS:
            if mark in beside and folders.fullmatch(entry.name):
                exclusion = exclusion or _Exclusion(f"TIFFs in {tool}'s output folders")
        return _Folder(entry.path, parent.depth + 1, exclusion)

    def _file(self, root: str, entry: os.DirEntry[str], folder: _Folder) -> Iterator[Found]:
        name, path = entry.name.lower(), entry.path
        instance = read_instance(path) if may_be_dicom(name) else None
        if not instance and not name.endswith(SLIDE_ENDINGS):
            if not entry.is_symlink() or os.path.exists(path):
                return
            self.passed.add("links that lead nowhere", path)
            # With no extension it may be to a folder of slides, on a disk that is not mounted.
            if may_be_dicom(name) and not name.startswith(".") and not folder.exclusion:
                yield Found(path, _failing_id(root, path), folder.depth, readable=False)
        elif name.startswith("."):
            if not name.startswith("._"):  # macOS puts one beside each file that it copies.
                self.passed.add("hidden files", path)
        elif folder.exclusion and name.endswith(folder.exclusion.endings):
            self.passed.add(folder.exclusion.reason, path)
        elif instance and not instance.series and not instance.damaged:
            self.passed.add("DICOM files that are not whole-slide images", path)
        elif may_be_dicom(name) and not (instance and instance.series):
            # It may be all that is left of a slide, so it is to fail.
            yield Found(path, _failing_id(root, path), folder.depth, readable=False)
        else:
            yield found_at(path, folder.depth)

    def _unlisted(self, root: str, folder: _Folder, error: OSError) -> Iterable[Found]:
        """A folder that may hold slides fails like one, so that the exit code tells of it."""
        if not folder.depth:
            raise InputError(f"cannot list {root}: {first_line(error)}; check the path") from None
        self.passed.add("folders that cannot be listed", folder.path, f" ({first_line(error)})")
        failing = Found(folder.path, _failing_id(root, folder.path), folder.depth, readable=False)
        return [] if folder.exclusion else [failing]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads to itself, or past a folder that is closed.
        return False


def _failing_id(root: str, path: str) -> str:
    """Names like `level-0.dcm` recur in each folder, and a shared id would stop the whole run."""
    return os.path.relpath(path, root).replace("/", "-")[-200:]
