"""One slide's HDF5 file: what it holds, and what it says of how it was made."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from wsiprof import __version__
from wsiprof.engine.outputs.provenance import Provenance
from wsiprof.engine.outputs.recipe import PRECISION, WEIGHTS, WIDTH, Recipe, by_flag, tiling_recipe
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Engine, Slide
from wsiprof.settings import Role, Settings

_ROWS_AT_ONCE = 2048


class ForeignFileError(InputError):
    """Another program wrote the file, or it is damaged. It may hold no features at all."""

    def __init__(self, path: Path, reason: str, has_features: bool) -> None:
        super().__init__(
            f"cannot add to {path}: {reason}; move it away, or choose another --embeddings folder"
        )
        self.has_features = has_features


@dataclass(frozen=True)
class Labels:
    """A file is `vouched` for if its release checked it for values, scale and staleness.

    `inputs` and `contents` are as in `Provenance`. `geometry` is the level and the size read.
    """

    recipe: Recipe
    vouched: bool
    complete: bool
    inputs: dict[str, Any]
    contents: str | None
    fingerprint: str | None
    coords_sha256: str | None
    geometry: tuple[int, int]


def write_file(
    path: Path,
    rows: NDArray[np.float32],
    order: NDArray[np.intp],
    coords: NDArray[np.int64],
    slide: Slide,
    attributes: dict[str, Any],
) -> None:
    """`rows[order]` are the features of the tiles at `coords`."""
    with path.open("w+b") as raw:
        with h5py.File(raw, "w") as file:
            features = file.create_dataset("features", rows.shape, np.float32)
            for start in range(0, len(order), _ROWS_AT_ONCE):
                chunk = order[start : start + _ROWS_AT_ONCE]
                features[start : start + len(chunk)] = rows[chunk]
            file.create_dataset("coords", data=coords).attrs.update(
                patch_level=slide.level,
                patch_size=slide.read_size,
                patch_size_level0=round(slide.read_size * slide.downsample),
                level0_width=slide.width,
                level0_height=slide.height,
            )
            file.attrs.update({k: value for k, value in attributes.items() if value is not None})
        raw.flush()
        os.fsync(raw.fileno())


def run_attributes(settings: Settings, engine: Engine, encoding: Recipe) -> dict[str, Any]:
    assert engine.weights is not None
    return {
        "wsiprof_version": __version__,
        "model": engine.model,
        "weights": engine.weights.kind,
        "weights_sha256": engine.weights.sha256,
        "precision": engine.precision,
        "tile_size": engine.tile_size,
        "decode": engine.decode,
        "compiled": engine.compiled,
        "tiling": json.dumps({**tiling_recipe(settings), **by_flag(settings, Role.SPACING)}),
        "encoding": json.dumps(encoding),
    }


def slide_attributes(slide: Slide, provenance: Provenance, complete: bool) -> dict[str, Any]:
    return {
        "mpp": slide.tile_mpp,
        "slide_mpp": slide.slide_mpp,
        "slide_mpp_source": slide.mpp_source,
        "inputs": json.dumps(provenance.inputs),
        "complete": complete,
        "tiles_planned": slide.tiles,
        "slide_fingerprint": slide.fingerprint,
        "slide_contents": provenance.contents,
        "coords_sha256": slide.coords_sha256,
    }


def read_labels(path: Path) -> Labels:
    """Raises `ForeignFileError`, or `FileNotFoundError` for one that has just been moved."""
    has_features = True
    try:
        with _open(path) as file:
            has_features = not {"features", "feats", "patch_embeddings"}.isdisjoint(file)
            if "wsiprof_version" not in file.attrs:
                raise ValueError("another program wrote it")
            return _labels(file)
    except FileNotFoundError:
        raise
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise ForeignFileError(path, first_line(error), has_features) from None


def is_finite(path: Path) -> bool:
    with _open(path) as file:
        features = file["features"]
        starts = range(0, len(features), _ROWS_AT_ONCE)
        return all(np.isfinite(features[at : at + _ROWS_AT_ONCE]).all() for at in starts)


def _open(path: Path) -> h5py.File:
    # Some cluster file systems have no locks, and these files are never changed in place.
    return h5py.File(path, "r", locking=False)


def _labels(file: h5py.File) -> Labels:
    stated = {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}
    (tiles, width), coords = file["features"].shape, file["coords"].attrs
    if vouched := "encoding" in stated:
        encoding = json.loads(stated["encoding"])
    else:
        encoding = _encoding_of_first_release(stated) | {WIDTH: width}
    return Labels(
        recipe=json.loads(stated.get("tiling", "{}")) | encoding,
        vouched=vouched,
        complete=stated.get("complete", tiles == stated["tiles_planned"]),
        inputs=json.loads(stated.get("inputs", "{}")),
        contents=stated.get("slide_contents"),
        fingerprint=stated.get("slide_fingerprint"),
        coords_sha256=stated.get("coords_sha256"),
        geometry=(int(coords["patch_level"]), int(coords["patch_size"])),
    )


def _encoding_of_first_release(stated: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 never cropped, and always resized bilinearly."""
    return {
        "--model": stated["model"],
        WEIGHTS: stated["weights_sha256"],
        PRECISION: stated["precision"],
        "--tile-size": stated["tile_size"],
        "--decode": stated.get("decode", "cpu"),
        "--compile": stated.get("compiled", False),
        "--interpolation": "bilinear",
        "--crop": 1.0,
    }
