"""What a file of embeddings says of how it was made, in any layout."""

import json
from dataclasses import dataclass
from typing import Any

from wsiprof import __version__
from wsiprof.engine.outputs.provenance import Provenance
from wsiprof.engine.outputs.recipe import PRECISION, WEIGHTS, WIDTH, Recipe, by_flag, tiling_recipe
from wsiprof.events.facts import Engine, Slide
from wsiprof.settings import Role, Settings

# Files that were saved before these flags existed were made without them.
_UNSET = dict.fromkeys(("--like", "--patch-size", "--output-key"))


@dataclass(frozen=True)
class Labels:
    """A file is `vouched` for if its release checked it for values, scale and staleness.

    `inputs` and `contents` are as in `Provenance`. `geometry` is the level and the size read.
    A `foreign` file is one of the tool that --like names, and says nothing of these. Finished or
    not, it `needs_check` if it has features that can be read.
    """

    recipe: Recipe
    vouched: bool
    complete: bool
    inputs: dict[str, Any]
    contents: str | None
    fingerprint: str | None
    coords_sha256: str | None
    geometry: tuple[int, int]
    mpp: float | None
    foreign: bool = False
    needs_check: bool = False


def foreign_labels(complete: bool, needs_check: bool) -> Labels:
    return Labels({}, False, complete, {}, None, None, None, (0, 0), None, True, needs_check)


def run_attributes(settings: Settings, engine: Engine, encoding: Recipe) -> dict[str, Any]:
    assert engine.weights is not None
    return {
        "wsiprof_version": __version__,
        "model": engine.model,
        "weights": engine.weights.kind,
        "weights_sha256": engine.weights.sha256,
        "precision": engine.precision,
        "tile_size": engine.tile_size,
        "compiled": engine.compiled,
        "tiling": json.dumps({**tiling_recipe(settings), **by_flag(settings, Role.SPACING)}),
        "encoding": json.dumps(encoding),
    }


def slide_attributes(slide: Slide, provenance: Provenance, complete: bool) -> dict[str, Any]:
    return {
        "decode": slide.decode,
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


def labels_from(
    stated: dict[str, Any], shape: tuple[int, int], geometry: tuple[int, int]
) -> Labels:
    """`stated` has the run's and the slide's attributes, and `shape` is that of the features."""
    tiles, width = shape
    if vouched := "encoding" in stated:
        encoding = json.loads(stated["encoding"])
    else:
        encoding = _encoding_of_first_release(stated) | {WIDTH: width}
    if not tiles:  # It was not measured on any tile, and binds no other file.
        del encoding[PRECISION]
    return Labels(
        recipe=_UNSET | json.loads(stated.get("tiling", "{}")) | encoding,
        vouched=vouched,
        complete=stated.get("complete", tiles == stated["tiles_planned"]),
        inputs=json.loads(stated.get("inputs", "{}")),
        contents=stated.get("slide_contents"),
        fingerprint=stated.get("slide_fingerprint"),
        coords_sha256=stated.get("coords_sha256"),
        geometry=geometry,
        mpp=stated.get("mpp"),
    )


def _encoding_of_first_release(stated: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 never cropped, and always resized bilinearly."""
    return {
        "--model": stated["model"],
        WEIGHTS: stated["weights_sha256"],
        PRECISION: stated["precision"],
        "--tile-size": stated["tile_size"],
        "--compile": stated.get("compiled", False),
        "--interpolation": "bilinear",
        "--crop": 1.0,
    }
