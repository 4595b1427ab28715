"""What must be true of the --embeddings folder before any work is done."""

import os
import tempfile
from pathlib import Path

from wsiprof.engine.outputs.layout import PARTIAL, OutputLayout
from wsiprof.engine.outputs.layouts import layout_for
from wsiprof.errors import InputError, first_line
from wsiprof.inputs.slide_claims import Claims
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.settings import Settings


def check_folder(
    folder: str, slides: list[SlideEntry], settings: Settings, claims: Claims | None
) -> None:
    _check_writable(folder)
    layout = layout_for(settings)
    _keep_off_coordinates(folder, layout, settings.coords, slides)
    if not (settings.resume or settings.force):
        _refuse_existing(folder, layout, slides, claims)


def folder_notices(settings: Settings) -> list[str]:
    """Of what is in the folder already, and will not be used as its owner may expect."""
    home, notices = Path(settings.embeddings or ""), []
    if settings.like == "trident":
        if settings.coords is None and (home / "_config_coords.json").exists():
            notices.append(
                f"wsiprof chooses its own tiles; to use TRIDENT's, give --coords {home / 'patches'}"
            )
    elif settings.also_model and layout_for(settings).files_in(home):
        notices.append(
            f"with --also-model each model saves in a subfolder of {home}; to keep the files that"
            " are in that folder itself, move them into their model's"
        )
    return notices


def _check_writable(folder: str) -> None:
    wanted = Path(folder).absolute()
    nearest = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"cannot write embeddings in {folder}: {first_line(error)}; choose another folder"
        ) from None


def _keep_off_coordinates(
    folder: str, layout: OutputLayout, coords: str | None, slides: list[SlideEntry]
) -> None:
    """CLAM names its coordinates as embeddings are named, and --force would replace them."""
    if coords is None:
        return
    source, target = Path(coords).resolve(), Path(folder).resolve()
    files = {layout.path(target, slide.id) for slide in slides}
    if source in files or any(source == file.parent for file in files):
        raise InputError(f"--embeddings {folder} holds the coordinates; choose another folder")


def _refuse_existing(
    folder: str, layout: OutputLayout, slides: list[SlideEntry], claims: Claims | None
) -> None:
    """What the tasks of this launch have written is in nobody's way."""
    for slide in slides:
        whole, partial = (layout.path(Path(folder, part), slide.id) for part in ("", PARTIAL))
        target = next(filter(os.path.exists, (whole, *layout.companions(whole), partial)), None)
        if target and not (claims and claims.holder(slide) is not None):
            raise InputError(
                f"{target} exists; skip finished slides with --resume, replace them with --force,"
                " or choose another folder"
            )
