"""`--resume`: which slides are finished, as far as their files tell without opening the slide."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wsiprof.engine.outputs.layouts import layout_for
from wsiprof.engine.outputs.provenance import slide_inputs, tile_inputs
from wsiprof.engine.outputs.recipe import Recipe, differing, refuse_unlike, tiling_recipe
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.inputs.slide_stamps import file_stamp
from wsiprof.protocol import settings_for
from wsiprof.settings import Settings
from wsiprof.system.presence import NOTES, write_note


@dataclass
class Findings:
    """Slides' ids. A `doubtful` one has a file, but must be opened to tell whether that will do.

    `examples` has a file for each recipe, since the model's part can be checked only later.
    """

    finished: set[str] = field(default_factory=set)
    doubtful: set[str] = field(default_factory=set)
    examples: dict[str, str] = field(default_factory=dict)


def find_finished(folder: Path, slides: list[SlideEntry], settings: Settings) -> Findings:
    """Raises `InputError` if their files were tiled differently."""
    found, tiling, layout = Findings(), tiling_recipe(settings), layout_for(settings)
    recipes: dict[Path, Recipe] = {}
    for slide in slides:
        path = layout.path(folder, slide.id)
        try:
            labels = layout.read_labels(path)
        except FileNotFoundError:
            continue
        recipes[path] = labels.recipe
        found.examples.setdefault(json.dumps(labels.recipe), str(path))
        now = slide_inputs(slide.path, settings_for(slide, settings))
        known = (_reviewed(path), labels.inputs if labels.vouched and labels.complete else {})
        is_current = any(then == now | tile_inputs(then.get("tiles_from")) for then in known)
        (found.finished if is_current else found.doubtful).add(slide.id)
    refuse_unlike(recipes, tiling, lambda saved: differing(saved, tiling))
    return found


def note_reviewed(path: Path, inputs: dict[str, Any]) -> None:
    """So that a file which was found sound, and is never changed, need not be reviewed again."""
    with suppress(OSError):
        write_note(_note(path), json.dumps([file_stamp(path), inputs]).encode())


def _reviewed(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        stamp, inputs = json.loads(_note(path).read_bytes())
        if stamp == file_stamp(path):
            return dict(inputs)
    return {}


def _note(path: Path) -> Path:
    return path.parent / NOTES / "reviewed" / path.stem
