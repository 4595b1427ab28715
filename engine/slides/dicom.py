"""The spacing that each level of a DICOM slide states. OpenSlide reports only level 0's."""

import io
import os
from contextlib import suppress
from pathlib import Path

from wsiprof.engine.slides.storage import SteadyFile, StorageError, persist
from wsiprof.inputs.dicom_series import read_instance, series_in

_PREAMBLE_BYTES, _MAGIC = 128, b"DICM"
# Every frame's own description follows this, and takes minutes to parse on a large level.
_SHARED_GROUPS = 0x5200_9229


def check_series_readable(path: str) -> None:
    """OpenSlide would leave out a level whose file it fails to read, and report nothing."""
    if _is_dicom(Path(path)):
        _dicom_files(os.path.realpath(path))


def level_spacings(path: str, series: str) -> dict[tuple[int, int], float]:
    """By width and height, for the files of that series beside `path`."""
    from pydicom.filereader import read_partial  # Slow to import, and seldom needed.

    spacings = {}
    for file in _dicom_files(path):
        try:
            with io.BufferedReader(SteadyFile(file)) as stream:
                found = read_partial(stream, lambda tag, *_: tag > _SHARED_GROUPS)
            if series == found.SeriesInstanceUID and found.ImageType[2] in ("VOLUME", "THUMBNAIL"):
                measures = found.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
                size = found.TotalPixelMatrixColumns, found.TotalPixelMatrixRows
                spacings[size] = float(measures.PixelSpacing[1])
        except StorageError:
            raise
        except Exception:  # Another kind of DICOM, or one that states no spacing.
            continue
    return spacings


def _dicom_files(path: str) -> list[Path]:
    with suppress(OSError):
        folder = Path(path).parent
        # A flat folder may hold thousands of slides, whose files need not be opened again.
        own = (instance := read_instance(path)) and instance.series
        known = series_in(str(folder)) if own else {}
        others = {file for uid, each in known.items() if uid != own for file in each.files}
        files = persist(path, lambda: sorted(folder.iterdir()))
        return [file for file in files if str(file) not in others and _is_dicom(file)]
    return []


def _is_dicom(file: Path) -> bool:
    with suppress(OSError):
        if persist(str(file), file.is_file):
            with SteadyFile(file) as opened:
                return opened.read_at(_PREAMBLE_BYTES, len(_MAGIC)) == _MAGIC
    return False
