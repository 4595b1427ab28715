"""Opening a slide to tell whether the embeddings that it has will do for `--resume`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from wsiprof.engine.outputs.doubles import is_made_from, set_aside_doubles
from wsiprof.engine.outputs.folder import note_overflow
from wsiprof.engine.outputs.hdf5 import is_finite
from wsiprof.engine.outputs.labels import Labels
from wsiprof.engine.outputs.layout import OUTDATED, PARTIAL, REPLACED, set_aside
from wsiprof.engine.outputs.layouts import layout_for
from wsiprof.engine.outputs.provenance import slide_inputs, tile_inputs
from wsiprof.engine.outputs.recipe import PRECISION
from wsiprof.engine.outputs.resume import note_reviewed
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.slides.open import fingerprint, read_header
from wsiprof.engine.slides.scale import can_reach, is_stretched, stated_spacing
from wsiprof.engine.slides.storage import StorageError
from wsiprof.engine.tiling.selection import scale_of
from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import files_of
from wsiprof.inputs.slide_stamps import file_stamp, slide_contents
from wsiprof.per_model import per_model

_WAY_OUT = "move it away to redo it"


class _FaultyFileError(Exception):
    """An earlier release saved the file wrongly. The message says how."""


def finished_models(request: SlideRequest, tell: Callable[[str], None]) -> frozenset[int]:
    """The numbers of the run's models that need not do the slide."""
    models = zip(
        per_model(request.settings), (request.tile_size, *request.other_sizes), strict=True
    )
    return frozenset(
        number
        for number, (settings, size) in enumerate(models)
        if _is_finished(replace(request, settings=settings, tile_size=size), tell)
    )


def _is_finished(request: SlideRequest, tell: Callable[[str], None]) -> bool:
    """A faulty file is moved to a subfolder, so that it is gone even if redoing it fails.

    Raises `InputError`, and keeps the file, where it may be right for another slide or other tiles.
    """
    assert request.settings.embeddings is not None and request.id is not None
    layout, folder = layout_for(request.settings), Path(request.settings.embeddings)
    if not (path := layout.path(folder, request.id)).exists():
        return False
    labels, inputs = layout.read_labels(path), slide_inputs(request.path, request.settings)
    try:
        if not labels.complete:
            raise _FaultyFileError("was not finished" if labels.foreign else "lacks some tiles")
        if not labels.vouched and not is_finite(path):
            note_overflow(folder, labels.recipe.get(PRECISION, "fp32"))
            raise _FaultyFileError("holds NaN or infinity")
        tiles_from = None
        if not labels.foreign:  # A tool's own file says nothing more of its slide.
            tiles_from = (_review if labels.vouched else _review_old)(path, labels, request)
    except _FaultyFileError as fault:
        subfolder = REPLACED if labels.foreign else OUTDATED if labels.complete else PARTIAL
        set_aside(layout, path, folder, subfolder)
        tell(f"{path} {fault}, so it was moved to {subfolder}/ and its slide is done again")
        return False
    note_reviewed(path, inputs | tile_inputs(tiles_from))
    for notice in set_aside_doubles(folder, layout, request.path, request.id):
        tell(notice)
    return True


def _review(path: Path, labels: Labels, request: SlideRequest) -> str | None:
    """Returns the file that now chooses the tiles, if any does."""
    header = read_header(request.path)
    other_contents = labels.contents and labels.contents != slide_contents(request.path)
    if labels.fingerprint != fingerprint(header) or other_contents:
        raise _another_file(path, request)
    # A slide that states no spacing keeps the one that it was given then.
    fallback = request.settings.fallback_mpp or labels.inputs.get("--fallback-mpp")
    request = replace(request, settings=replace(request.settings, fallback_mpp=fallback))
    return _compare_tiles(path, labels, request, header)


def _review_old(path: Path, labels: Labels, request: SlideRequest) -> str | None:
    """For a file of version 0.1, which took any file of a DICOM series for the slide."""
    is_same_slide = any(is_made_from(labels, part) for part in files_of(request.path))
    try:
        header = read_header(request.path)
    except InputError as refusal:
        if is_same_slide and not isinstance(refusal, StorageError):
            raise _FaultyFileError("is of a slide that cannot be read rightly") from None
        raise
    if not is_same_slide:
        raise _another_file(path, request)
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
        if is_stretched(header) and not request.settings.slide_mpp:
            raise _FaultyFileError("has stretched tiles") from None
        if _has_same_tile_inputs(labels, request):
            raise _FaultyFileError("has tiles from a file that was misread") from None
        raise


def _another_file(path: Path, request: SlideRequest) -> InputError:
    return InputError(f"{path} was made from another file than {request.path}; {_WAY_OUT}")


def _compare_tiles(
    path: Path, labels: Labels, request: SlideRequest, header: SlideHeader
) -> str | None:
    settings, other = request.settings, f"{path} holds other tiles than {request.path} now gives"
    given = settings.coords or settings.mask or labels.inputs.get("tiles_from")
    # Where the stain chose the tiles they are not compared, since the rule for tissue may change.
    if labels.inputs and not given:
        scale = scale_of(header, request.id or "", settings, request.tile_size)
        if labels.geometry != (scale.level.index, scale.read_size(request.tile_size)):
            flags = "give the --slide-mpp or --fallback-mpp that it was made with"
            raise InputError(f"{other}; if its scale is right, {flags}, or else {_WAY_OUT}")
        return None
    facts = prepare_slide(replace(request, max_tiles=None, sampled=0)).facts
    same_geometry = labels.geometry == (facts.level, facts.read_size)
    if same_geometry and labels.coords_sha256 == facts.coords_sha256:
        return facts.tiles_from
    if same_geometry and not labels.inputs:
        raise _FaultyFileError("does not say whether --max-tiles cut it short")
    raise InputError(f"{other}; {_WAY_OUT}")


def _fell_back_to_level_0(labels: Labels, header: SlideHeader) -> bool:
    recipe = labels.recipe
    if recipe.get("--level") is not None or recipe.get("--coords") or labels.geometry[0]:
        return False
    spacing = labels.inputs.get("slide_mpp") or recipe.get("--slide-mpp") or stated_spacing(header)
    return spacing is None or not can_reach(spacing, recipe.get("--mpp"))


def _has_same_tile_inputs(labels: Labels, request: SlideRequest) -> bool:
    """Whether the coordinates or the mask are the very ones that were given then."""
    source, now = labels.inputs.get("tiles_from"), slide_inputs(request.path, request.settings)
    same_flags = labels.inputs.get("sources") == now["sources"]
    return bool(source and same_flags and file_stamp(source) == labels.inputs["tiles_from_stamp"])
