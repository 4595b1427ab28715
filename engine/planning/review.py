"""Opening a slide to tell whether the embeddings that it has will do for `--resume`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsiprof.engine.outputs import files, paths
from wsiprof.engine.outputs.folder import note_overflow
from wsiprof.engine.outputs.provenance import slide_inputs, tile_inputs
from wsiprof.engine.outputs.recipe import PRECISION
from wsiprof.engine.outputs.resume import note_reviewed
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.slides.open import file_fingerprint, fingerprint, read_header
from wsiprof.engine.slides.scale import can_reach, choose_scale, stated_spacing
from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import files_of
from wsiprof.inputs.slide_names import slide_id
from wsiprof.inputs.slide_stamps import file_stamp, slide_contents

_WAY_OUT = "move it away to redo it"


class _FaultyFileError(Exception):
    """An earlier release saved the file wrongly. The message says how."""


def is_finished(request: SlideRequest, tell: Callable[[str], None]) -> bool:
    """A faulty file is moved to a subfolder, so that it is gone even if redoing it fails.

    Raises `InputError`, and keeps the file, where it may be right for another slide or other tiles.
    """
    assert request.settings.embeddings is not None and request.id is not None
    _set_aside_doubles(request, Path(request.settings.embeddings), tell)
    path = paths.file_path(request.settings.embeddings, request.id)
    if not path.exists():
        return False
    labels, inputs = files.read_labels(path), slide_inputs(request.path, request.settings)
    try:
        tiles_from = _review(path, labels, request)
    except _FaultyFileError as fault:
        subfolder = paths.OUTDATED if labels.complete else paths.PARTIAL
        paths.set_aside(path, subfolder)
        tell(f"{path} {fault}, so it was moved to {subfolder}/ and its slide is done again")
        return False
    note_reviewed(path, inputs | tile_inputs(tiles_from))
    return True


def _review(path: Path, labels: files.Labels, request: SlideRequest) -> str | None:
    """Returns the file that now chooses the tiles, if any does."""
    if not labels.complete:
        raise _FaultyFileError("lacks some tiles")
    if not labels.vouched and not files.is_finite(path):
        note_overflow(path.parent, labels.recipe[PRECISION])
        raise _FaultyFileError("holds NaN or infinity")
    header = read_header(request.path)
    other_contents = labels.contents and labels.contents != slide_contents(request.path)
    if labels.fingerprint != fingerprint(header) or other_contents:
        raise InputError(f"{path} was made from another file than {request.path}; {_WAY_OUT}")
    if labels.vouched:
        return _compare_tiles(path, labels, request, header)
    if header.corrected:
        raise _FaultyFileError("was read with wrong downsamples or a wrong orientation")
    # Only the file that was named was stamped.
    saved_at = path.stat().st_mtime
    if any(part.stat().st_mtime > saved_at for part in files_of(request.path)[1:]):
        raise _FaultyFileError("is older than some of its slide's files")
    try:
        return _compare_tiles(path, labels, request, header)
    except InputError:
        if _fell_back_to_level_0(labels, header):
            raise _FaultyFileError("was read at level 0, whatever its scale") from None
        if _has_same_tile_inputs(labels, request):
            raise _FaultyFileError("has tiles from a file that was misread") from None
        raise


def _compare_tiles(
    path: Path, labels: files.Labels, request: SlideRequest, header: SlideHeader
) -> str | None:
    settings, other = request.settings, f"{path} holds other tiles than {request.path} now gives"
    given = settings.coords or settings.mask or labels.inputs.get("tiles_from")
    # Where the stain chose the tiles they are not compared, since the rule for tissue may change.
    if labels.inputs and not given:
        scale = choose_scale(header, settings)
        if labels.geometry != (scale.level.index, scale.read_size(request.tile_size)):
            raise InputError(f"{other}; {_WAY_OUT}")
        return None
    facts = prepare_slide(replace(request, max_tiles=None)).facts
    same_geometry = labels.geometry == (facts.level, facts.read_size)
    if same_geometry and labels.coords_sha256 == facts.coords_sha256:
        return facts.tiles_from
    if same_geometry and not labels.inputs:
        raise _FaultyFileError("does not say whether --max-tiles cut it short")
    raise InputError(f"{other}; {_WAY_OUT}")


def _fell_back_to_level_0(labels: files.Labels, header: SlideHeader) -> bool:
    recipe = labels.recipe
    if recipe.get("--level") is not None or recipe.get("--coords") or labels.geometry[0]:
        return False
    spacing = labels.inputs.get("slide_mpp") or recipe.get("--slide-mpp") or stated_spacing(header)
    return spacing is None or not can_reach(spacing, recipe.get("--mpp"))


def _has_same_tile_inputs(labels: files.Labels, request: SlideRequest) -> bool:
    """Whether the coordinates or the mask are the very ones that were given then."""
    source, now = labels.inputs.get("tiles_from"), slide_inputs(request.path, request.settings)
    same_flags = labels.inputs.get("sources") == now["sources"]
    return bool(source and same_flags and file_stamp(source) == labels.inputs["tiles_from_stamp"])


def _set_aside_doubles(request: SlideRequest, folder: Path, tell: Callable[[str], None]) -> None:
    """Version 0.1 took each file of a DICOM series for a slide, and embedded it under its name."""
    for part in (part for part in files_of(request.path) if part.suffix.lower() == ".dcm"):
        path = paths.file_path(folder, name := slide_id(str(part)))
        with suppress(OSError, InputError):
            labels = files.read_labels(path)
            is_old = name != request.id and not labels.vouched
            if is_old and labels.fingerprint == file_fingerprint(str(part), part.stat().st_size):
                paths.set_aside(path)
                tell(f"{path} is of the slide {request.id}, so it was moved to {paths.OUTDATED}/")
