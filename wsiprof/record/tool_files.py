"""Which of another tool's files of features a run checks itself against."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsiprof.engine.outputs.clam import H5_FILES
from wsiprof.engine.outputs.hdf5 import is_finite, opened
from wsiprof.engine.outputs.layouts import LAYOUTS, features_folder, layout_for
from wsiprof.errors import InputError
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.per_model import TRIDENT_PREFIX, encoder_name, folder_name, per_model
from wsiprof.protocol import ToolFile
from wsiprof.settings import Settings
from wsiprof.tools import trident_scale

_SLIDES = 3


def files_to_check(settings: Settings, slides: list[SlideEntry]) -> list[ToolFile]:
    """Those of --check-against, and the tool's own in a folder that --resume is to finish."""
    asked: list[ToolFile] = []
    own: list[ToolFile] = []
    for number, each in enumerate(per_model(settings)):
        if settings.check_against and (folder := _folder_of_features(each, is_main=not number)):
            asked += _with_tiles(number, folder, slides)
        if settings.like and settings.resume and each.embeddings:
            own += _tools_own(number, each, slides)
    if own and settings.coords is None and settings.like != "stamp":
        raise InputError(
            f"{Path(own[0].path).parent} has the tool's own files, whose tiles wsiprof would not"
            " choose alike; give the tool's folder of patches as --coords"
        )
    if settings.check_against and not asked:
        raise InputError(
            f"{settings.check_against} has no HDF5 file of features for these slides; give"
            " --check-against the tool's folder of them, and some slides that it has done"
        )
    return list({(file.model, Path(file.path).resolve()): file for file in (*asked, *own)}.values())


def _folder_of_features(settings: Settings, is_main: bool) -> Path | None:
    """The folder itself, or the model's one within CLAM's, TRIDENT's or ours."""
    given = Path(settings.check_against or "")
    tridents = TRIDENT_PREFIX + encoder_name(replace(settings, like="trident"))
    jobs = sorted(given.glob(f"*/{tridents}"))
    if len(jobs) > 1:  # One for each scale.
        scale = trident_scale(settings.mag or 0, settings.patch_size)
        ours = [path for path in jobs if path.parent.name.startswith(scale)]
        if len(ours) != 1:
            raise InputError(f"{given} has {jobs[0]} and {jobs[1]}; give --check-against just one")
        jobs = ours
    model = given / folder_name(settings.model)
    places = [given / tridents, *jobs, model / H5_FILES, model]
    return next(filter(Path.is_dir, places + ([given / H5_FILES, given] if is_main else [])), None)


def _tools_own(model: int, settings: Settings, slides: list[SlideEntry]) -> list[ToolFile]:
    """An unfinished file may end in rows that were never filled, so it serves only if none is."""
    layout, home = layout_for(settings), Path(settings.embeddings or "")
    unfinished: list[SlideEntry] = []

    def finished() -> Iterator[SlideEntry]:
        for slide in slides:
            with suppress(OSError, InputError):
                labels = layout.read_labels(layout.path(home, slide.id))
                if labels.needs_check and labels.complete:
                    yield slide
                elif labels.needs_check:
                    unfinished.append(slide)

    folder = features_folder(settings)
    return _with_tiles(model, folder, finished()) or _with_tiles(model, folder, unfinished)


def _with_tiles(model: int, folder: Path, slides: Iterable[SlideEntry]) -> list[ToolFile]:
    found = []
    for slide in slides:
        path = LAYOUTS[None].path(folder, slide.id)
        with suppress(OSError, ValueError), opened(path) as (features, _):
            if len(features) and is_finite(path):
                found.append(ToolFile(model, slide, str(path)))
        if len(found) == _SLIDES:
            break
    return found
