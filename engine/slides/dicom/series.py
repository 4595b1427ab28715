"""The files that make up a DICOM slide, and the spacing that each of its levels states."""

import os
from contextlib import suppress
from pathlib import Path

from wsiprof.engine.slides.dicom.instance import Instance, parse_instance
from wsiprof.engine.slides.storage import SteadyFile, persist
from wsiprof.inputs.dicom_series import read_instance, series_in

_PREAMBLE_BYTES, _MAGIC = 128, b"DICM"


def check_series_readable(path: str) -> None:
    """OpenSlide would leave out a level whose file it fails to read, and report nothing."""
    if is_dicom(Path(path)):
        _dicom_files(os.path.realpath(path))


def instances_beside(path: str) -> list[Instance]:
    """The files in the folder of `path` that share its series. Its own comes first."""
    if not (own := parse_instance(path)):
        return []
    others = (parse_instance(str(file)) for file in _dicom_files(path) if file != Path(path))
    return [own, *(each for each in others if each and each.series == own.series)]


def level_spacings(path: str) -> dict[tuple[int, int], float]:
    """Along x, by width and height. OpenSlide reports only level 0's."""
    instances = sorted(instances_beside(path), key=lambda each: Path(each.path))
    return {
        each.size: each.spacing[0]
        for each in instances
        if each.spacing and each.flavour in ("VOLUME", "THUMBNAIL")
    }


def _dicom_files(path: str) -> list[Path]:
    with suppress(OSError):
        folder = Path(path).parent
        # A flat folder may hold thousands of slides, whose files need not be opened again.
        own = (instance := read_instance(path)) and instance.series
        known = series_in(str(folder)) if own else {}
        others = {file for uid, each in known.items() if uid != own for file in each.files}
        files = persist(path, lambda: sorted(folder.iterdir()))
        return [file for file in files if str(file) not in others and is_dicom(file)]
    return []


def is_dicom(file: Path) -> bool:
    with suppress(OSError):
        if persist(str(file), file.is_file):
            with SteadyFile(file) as opened:
                return opened.read_at(_PREAMBLE_BYTES, len(_MAGIC)) == _MAGIC
    return False
