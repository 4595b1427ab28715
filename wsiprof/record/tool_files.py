"""Which of another tool's files of features a run checks itself against."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from wsiprof.engine.outputs.clam import H5_FILES
from wsiprof.engine.outputs.hdf5 import is_finite, opened
from wsiprof.engine.outputs.layouts import LAYOUTS, layout_for
from wsiprof.errors import InputError
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.per_model import TRIDENT_PREFIX, encoder_name, folder_name, per_model
from wsiprof.protocol import ToolFile
from wsiprof.settings import Settings

_SLIDES = 3


def files_to_check(settings: Settings, slides: list[SlideEntry]) -> list[ToolFile]:
    """Those of --check-against, and the tool's own in a folder that --resume is to finish."""
    asked: list[ToolFile] = []
    own: list[ToolFile] = []
    for number, each in enumerate(per_model(settings)):
        if settings.check_against and (folder := _folder_of_features(each, is_main=not number)):
            asked += islice(_with_tiles(number, folder, slides), _SLIDES)
        if settings.like and settings.resume and each.embeddings:
            folder = layout_for(each).path(Path(each.embeddings), "any").parent
            found = _with_tiles(number, folder, slides, foreign_to=each)
            own += islice(found, _SLIDES)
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
        ours = [path for path in jobs if path.parent.name.startswith(_scale_prefix(settings))]
        if len(ours) != 1:
            raise InputError(f"{given} has {jobs[0]} and {jobs[1]}; give --check-against just one")
        jobs = ours
    model = given / folder_name(settings.model)
    places = [given / tridents, *jobs, model / H5_FILES, model]
    return next(filter(Path.is_dir, places + ([given / H5_FILES, given] if is_main else [])), None)


def _scale_prefix(settings: Settings) -> str:
    return f"{settings.mag or 0:g}x_{settings.patch_size}px_"


def _with_tiles(
    model: int, folder: Path, slides: list[SlideEntry], foreign_to: Settings | None = None
) -> Iterator[ToolFile]:
    """With `foreign_to`, only files that the tool itself has finished."""
    for slide in slides:
        path = LAYOUTS[None].path(folder, slide.id)
        with suppress(OSError, ValueError, InputError):
            if foreign_to:
                labels = layout_for(foreign_to).read_labels(path)
                if not (labels.foreign and labels.complete):
                    continue
            with opened(path) as (features, _):
                tiles = len(features)
            if tiles and is_finite(path):
                yield ToolFile(model, slide, str(path))
