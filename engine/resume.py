"""`--resume`: the marks that an embeddings file carries, and whether they fit this run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from wsiprof.config import DEFAULT_MPP, Settings
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Engine, Resume, Slide
from wsiprof.orders import embeddings_name
from wsiprof.slide_files import SlideEntry

Marks = Mapping[str, Any]
_WAY_OUT = "use the same settings, or another --embeddings folder"
_MODEL_MARKS = (
    "model",
    "weights",
    "weights_sha256",
    "precision",
    "tile_size",
    "decode",
    "compiled",
)


def model_marks(engine: Engine) -> Marks:
    assert engine.weights is not None
    values = {"weights": engine.weights.kind, "weights_sha256": engine.weights.sha256}
    return {name: values.get(name, getattr(engine, name, None)) for name in _MODEL_MARKS}


def tiling_marks(settings: Settings) -> Marks:
    """What decides the tiles of every slide alike."""
    return {
        "--level": settings.level,
        "--mpp": settings.mpp or (DEFAULT_MPP if settings.level is None else None),
        "--slide-mpp": settings.slide_mpp,
        "--overlap": float(settings.overlap),
        "--min-tissue": float(settings.min_tissue),
        "--coords": settings.coords is not None,
        "--mask": settings.mask is not None,
    }


def input_marks(slide: SlideEntry, settings: Settings, tiles_from: str | None) -> Marks:
    """While these are unchanged, so are the slide's tiles, and it need not be opened to tell."""
    sources = [settings.coords, slide.mask or settings.mask]
    return {
        "slide": _stamp(slide.path),
        "slide_mpp": slide.slide_mpp,
        "sources": [source and str(Path(source).absolute()) for source in sources],
        "tiles_from": tiles_from,
        "tiles_from_stamp": tiles_from and _stamp(tiles_from),
    }


def _stamp(path: str) -> list[int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _read_marks(path: Path) -> Marks:
    try:
        # Some cluster file systems have no locks, and these files are never changed in place.
        with h5py.File(path, "r", locking=False) as file:
            marks = {name: getattr(v, "item", lambda v=v: v)() for name, v in file.attrs.items()}
            if "wsiprof_version" not in marks:
                raise ValueError("another program wrote it")
            marks |= {name: json.loads(marks[name]) for name in {"tiling", "inputs"} & set(marks)}
            marks.setdefault("complete", len(file["features"]) == marks["tiles_planned"])
            geometry = [int(file["coords"].attrs[name]) for name in ("patch_level", "patch_size")]
            return {"decode": "cpu", "compiled": False, **marks, "geometry": geometry}
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot resume from {path}: {first_line(error)}; move it away, or choose another"
            " --embeddings folder"
        ) from None


def _refuse_different(path: Path | str, saved: Marks, wanted: Marks) -> None:
    def shown(value: object) -> str:
        return "not given" if value is None else str(value)[:64]

    differences = [
        f"{name} was {shown(saved.get(name))} and is now {shown(value)}"
        for name, value in wanted.items()
        if saved.get(name) != value
    ]
    if differences:
        raise InputError(f"{path} was made differently ({differences[0]}); {_WAY_OUT}")


def find_finished(
    folder: str, slides: list[SlideEntry], settings: Settings
) -> tuple[list[SlideEntry], Resume]:
    """The slides still to do. Raises `InputError` if the folder's files were tiled differently."""
    to_do: list[SlideEntry] = []
    doubtful: list[SlideEntry] = []
    models: dict[tuple[object, ...], str] = {}
    tiling = tiling_marks(settings)

    def check(path: Path, marks: Marks) -> None:
        _refuse_different(path, marks.get("tiling", tiling), tiling)
        models.setdefault(tuple(marks.get(name) for name in _MODEL_MARKS), str(path))

    for slide in slides:
        if (path := Path(folder, embeddings_name(slide.id))).exists():
            check(path, marks := _read_marks(path))
            if marks["complete"]:
                saved = marks.get("inputs", {})
                if saved != input_marks(slide, settings, saved.get("tiles_from")):
                    doubtful.append(slide)
                continue
        to_do.append(slide)
    # Other slides' files must not be mixed with either, and any one of them stands for the rest.
    unmarked = None
    for path in [] if models else Path(folder).glob("*.h5"):
        try:
            marks = _read_marks(path)
        except InputError:
            continue
        check(path, marks)
        unmarked = None if "tiling" in marks else str(path)
        break
    # Those in doubt go first, as they may yet show that the settings differ.
    return doubtful + to_do, Resume(
        skipped=len(slides) - len(doubtful) - len(to_do),
        doubtful=len(doubtful),
        examples=list(models.values()),
        unmarked=unmarked,
    )


def check_model(resume: Resume, engine: Engine) -> None:
    """Only now are the weights known, and what the defaults came to."""
    for path in resume.examples:
        _refuse_different(path, _read_marks(Path(path)), model_marks(engine))


class OutdatedError(Exception):
    """A slide's embeddings are not of the slide as it now is, and must not be replaced unasked."""


def is_finished(folder: str, slide: Slide, coords: NDArray[np.int64]) -> bool:
    """For a slide whose inputs may have changed, or whose file does not say what they were."""
    marks = _read_marks(path := Path(folder, embeddings_name(slide.id)))
    way_out = "move it away to redo it"
    if marks.get("slide_fingerprint") != slide.fingerprint:
        raise OutdatedError(f"{path} was made from another file than {slide.path}; {way_out}")
    name, geometry = "the level and the size read", [slide.level, slide.read_size]
    if "tiling" not in marks:
        _refuse_different(path, {name: marks["geometry"]}, {name: geometry})
    if marks["geometry"] == geometry:
        if marks.get("coords_sha256") == slide.coords_sha256:
            return True
        if "tiling" not in marks:  # Such a file does not say whether --max-tiles cut it short.
            with h5py.File(path, "r", locking=False) as file:
                saved = set(map(tuple, file["coords"][:].tolist()))
            if saved < set(map(tuple, coords.tolist())):
                return False
    raise OutdatedError(f"{path} holds other tiles than {slide.path} now gives; {way_out}")
