"""The files of a DICOM slide: as for OpenSlide, those in one folder that share a series."""

# os.path is several times faster than pathlib, and never raises for an odd name.
# ruff: noqa: PTH100, PTH116, PTH118, PTH119, PTH122, PTH123, PTH208

import hashlib
import os
import re
import stat
import time
import warnings
from dataclasses import dataclass
from functools import lru_cache

_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_TAGS = ("ImageType", "SOPInstanceUID", "SeriesInstanceUID", "TotalPixelMatrixColumns")
# The last of those. What follows describes each frame, and can take minutes to parse.
_LAST_TAG = 0x00480006
# Archives name files by a number or a UID, whose last part looks like an extension.
_EXTENSION = re.compile(r"(\.(dcm|dicom|[0-9]*))?", re.I)
_PLAIN_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}")
_SETTLED_SECONDS = 2


@dataclass(frozen=True)
class Instance:
    """One file. With no `series` it is no part of a slide, or else its header is `damaged`.

    `width` is 0 for a label or a photograph.
    """

    series: str | None = None
    uid: str = ""
    width: int = 0
    damaged: bool = False


@dataclass(frozen=True)
class Series:
    """The first of `files` is the same one however they are named: the largest level's."""

    id: str
    files: tuple[str, ...]
    has_levels: bool


def may_be_dicom(name: str) -> bool:
    return _EXTENSION.fullmatch(os.path.splitext(name)[1]) is not None


def read_instance(path: str) -> Instance | None:
    """None for what is not a DICOM file. One that cannot be read may be, so it is `damaged`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
    except (OSError, ValueError):
        return None
    try:
        return _read_instance(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return Instance(damaged=True)


def series_in(folder: str) -> dict[str, Series]:
    """By their UIDs. The folder is listed again only once it has changed."""
    try:
        status = os.stat(folder)
        # A folder's time is too coarse to tell two changes apart that come close together.
        settled = abs(time.time() - status.st_mtime) > _SETTLED_SECONDS
        stamp = (status.st_dev, status.st_ino, status.st_mtime_ns) if settled else object()
        return _series_in(folder, stamp)
    except (OSError, ValueError):
        return {}


def series_of(path: str) -> Series | None:
    """The slide that the file is a part of, if it is DICOM."""
    if not may_be_dicom(path) or not (own := read_instance(path)) or not own.series:
        return None
    # OpenSlide looks beside a link, and would take one linked level for the whole slide.
    folders = dict.fromkeys(map(os.path.dirname, (os.path.abspath(path), os.path.realpath(path))))
    found = filter(None, (series_in(folder).get(own.series) for folder in folders))
    return max(found, key=lambda series: len(series.files), default=None)


@lru_cache(64)
def _series_in(folder: str, stamp: object) -> dict[str, Series]:
    members: dict[str, dict[str, Instance]] = {}
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if (instance := read_instance(path)) and instance.series:
            members.setdefault(instance.series, {})[path] = instance
    return {uid: _series(uid, instances) for uid, instances in members.items()}


def _series(uid: str, instances: dict[str, Instance]) -> Series:
    def rank(path: str) -> tuple[bool, int, str]:
        # OpenSlide also joins files like `a.dcm.bak`, but reads one named `a.tif` as a TIFF.
        odd = not may_be_dicom(path) or os.path.basename(path).startswith(".")
        return odd, -instances[path].width, instances[path].uid

    id = uid if _PLAIN_UID.fullmatch(uid) else hashlib.sha256(ascii(uid).encode()).hexdigest()[:32]
    has_levels = any(instance.width for instance in instances.values())
    return Series(id, tuple(sorted(instances, key=rank)), has_levels)


@lru_cache(1 << 16)
def _read_instance(path: str, stamp: object) -> Instance | None:
    with open(path, "rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
        # pydicom takes 0.2 s to import.
        from pydicom.filereader import read_partial
        from pydicom.tag import Tag

        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                tags: list[int] = list(map(Tag, _TAGS))
                header = read_partial(file, lambda tag, *_: tag > _LAST_TAG, specific_tags=tags)
                if header.file_meta.MediaStorageSOPClassUID != _WHOLE_SLIDE_CLASS:
                    # A file that ends inside that UID is not of another class.
                    return Instance(damaged="TransferSyntaxUID" not in header.file_meta)
                width, series = int(header.TotalPixelMatrixColumns), header.SeriesInstanceUID
                is_level, uid = "VOLUME" in header.ImageType, str(header.get("SOPInstanceUID"))
        except Exception:  # pydicom may raise anything at a damaged file.
            return Instance(damaged=True)
    return (
        Instance(str(series), uid, width if is_level else 0) if series else Instance(damaged=True)
    )
