"""How embeddings were made. Two files may share a folder only if their recipes agree."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wsiprof.errors import InputError
from wsiprof.events.facts import Engine
from wsiprof.settings import DEFAULT_MPP, Role, Settings, flag_of, settings_with

#: Values by flag, or by name where no flag sets them. What a file did not record is absent.
Recipe = Mapping[str, Any]
WIDTH, PRECISION, WEIGHTS = "the output's width", "--precision", "--weights"
# Given coordinates take the place of the grid.
_GRID_FLAGS = ("--overlap", "--min-tissue")
_PATCH_SIZE = "--patch-size"
_LISTED_FILES = 10


def tiling_recipe(settings: Settings) -> Recipe:
    """The part that is known before the model is loaded."""
    target = settings.target_mpp or (DEFAULT_MPP if settings.level is None else None)
    recipe = by_flag(replace(settings, mpp=target), Role.TILES)
    return {flag: value for flag, value in recipe.items() if flag not in ("--mag", _PATCH_SIZE)}


def encoding_recipe(settings: Settings, engine: Engine, width: int) -> Recipe:
    """With the values in force, so that a default equals the same value typed out."""
    weights, transform = engine.weights, engine.transform
    assert weights and transform
    chosen: dict[str, Any] = {
        "tile_size": engine.tile_size,
        "precision": engine.precision,
        "weights": weights.sha256,
        "interpolation": transform.interpolation,
        "crop": transform.crop,
    }
    # Coordinates give their own size, which is then a step on the way only for some tools.
    resized = (
        None if settings.coords or settings.patch_size == engine.tile_size else settings.patch_size
    )
    return {
        **by_flag(replace(settings, **chosen), Role.MODEL),
        _PATCH_SIZE: transform.via or resized,
        "the normalisation": [list(transform.mean), list(transform.std)],
        "the pooling": transform.pooling,
        WIDTH: width,
    }


def by_flag(settings: Settings, role: Role) -> Recipe:
    """Of a path, only whether one was given counts, since folders get moved."""
    places, values = settings_with(Role.PLACE), vars(settings)
    return {
        flag_of(name): values[name] is not None if name in places else values[name]
        for name in settings_with(role)
    }


def differing(saved: Recipe, wanted: Recipe) -> list[str]:
    ignored = _GRID_FLAGS if saved.get("--coords") and wanted.get("--coords") else ()
    return [n for n, value in wanted.items() if saved.get(n, value) != value and n not in ignored]


def refuse_unlike(
    saved: Mapping[Path, Recipe],
    wanted: Recipe,
    differences: Callable[[Recipe], list[str]],
    forced: bool = False,
) -> None:
    """`saved` are files that are to stay, although the run may be `forced` to replace others."""
    unlike = {path: names for path, recipe in saved.items() if (names := differences(recipe))}
    if not unlike:
        return
    path, names = next(iter(unlike.items()))
    problem = f"{path} was made differently ({describe_difference(saved[path], wanted, names)})"
    continuing = f"continue the folder {how_to_continue(saved[path], names)}"
    if len(unlike) < len(saved):
        listed = ", ".join(each.name for each in list(unlike)[:_LISTED_FILES])
        way_out = (
            f"the folder is a mixture, so move away the {len(unlike):,} of the {len(saved):,}"
            f" files checked that are unlike this run ({listed})"
        )
    elif forced:
        way_out = f"--force cannot replace it, as its slide is not in this run; {continuing}"
    else:
        way_out = f"{continuing}, replace every file in it with --force and no --resume"
    raise InputError(f"{problem}; {way_out}, or choose another --embeddings folder")


def describe_difference(saved: Recipe, wanted: Recipe, names: Iterable[str]) -> str:
    def shown(value: object) -> str:
        if value is None or isinstance(value, bool):
            return "given" if value else "not given"
        return str(value)[:80]

    return ", ".join(
        "the weights differ"
        if name == WEIGHTS
        else f"{name} was {shown(saved[name])} and is now {shown(wanted[name])}"
        for name in names
    )


def how_to_continue(saved: Recipe, names: list[str]) -> str:
    """The flags that would make more files of the `saved` kind."""
    flags = [name for name in names if name.startswith("--") and name != WEIGHTS]
    if not flags or (flags != names and "--model" not in flags):
        return "with the model and the weights that made it"
    dropped = [flag for flag in flags if saved[flag] is None or saved[flag] is False]
    given = [
        flag if saved[flag] is True else f"{flag} {str(saved[flag]).removesuffix('.0')}"
        for flag in flags
        if flag not in dropped
    ]
    parts = {"with": " ".join(given), "without": " or ".join(dropped)}
    return " and ".join(f"{word} {text}" for word, text in parts.items() if text)
