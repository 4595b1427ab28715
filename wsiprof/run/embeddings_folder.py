"""What must be true of the --embeddings folder before any work is done."""

import os
import tempfile
from pathlib import Path

from wsiprof.config import Settings
from wsiprof.errors import InputError, first_line
from wsiprof.orders import embeddings_name
from wsiprof.slide_files import SlideEntry


def check_folder(folder: str, slides: list[SlideEntry], settings: Settings) -> None:
    _check_writable(folder)
    _keep_off_coordinates(folder, settings.coords, slides)
    if not (settings.resume or settings.force):
        _refuse_existing(folder, slides)


def _check_writable(folder: str) -> None:
    wanted = Path(folder).absolute()
    nearest = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"cannot write embeddings in {folder}: {first_line(error)}; choose another folder"
        ) from None


def _keep_off_coordinates(folder: str, coords: str | None, slides: list[SlideEntry]) -> None:
    """CLAM names its coordinates as embeddings are named, and --force would replace them."""
    if coords is None:
        return
    source, target = Path(coords).resolve(), Path(folder).resolve()
    names = {embeddings_name(slide.id) for slide in slides}
    if source == target or (source.parent == target and source.name in names):
        raise InputError(f"--embeddings {folder} holds the coordinates; choose another folder")


def _refuse_existing(folder: str, slides: list[SlideEntry]) -> None:
    for slide in slides:
        if (target := Path(folder, embeddings_name(slide.id))).exists():
            raise InputError(
                f"{target} exists; skip finished slides with --resume, replace them with --force,"
                " or choose another folder"
            )
