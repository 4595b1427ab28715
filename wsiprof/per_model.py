"""A run's settings as each of its models has them, with its own weights and folder."""

import re
from dataclasses import replace
from pathlib import Path

from wsiprof.presets import find_preset
from wsiprof.settings import Settings
from wsiprof.tool_presets import TOOL_PRESETS, ToolPreset

#: TRIDENT's folders of features are called this, and then by its name for the encoder.
TRIDENT_PREFIX = "features_"


def per_model(settings: Settings) -> list[Settings]:
    """The main model's come first. Only it takes --tile-size, --crop and --interpolation."""
    alone = replace(settings, also_model=())
    plain = replace(alone, tile_size=None, crop=None, interpolation=None)
    further = (replace(plain, model=name, weights=file) for name, file in settings.further_models)
    return [replace(each, embeddings=_folder(settings, each)) for each in (alone, *further)]


def tool_preset(settings: Settings) -> ToolPreset | None:
    """How the tool of --like builds the model, if it offers it."""
    preset = find_preset(settings.model)
    if not (preset and (found := TOOL_PRESETS.get(settings.like or "", {}).get(preset.name))):
        return None
    return replace(found, preset=replace(found.preset, hub_id=preset.hub_id))


def encoder_name(settings: Settings) -> str:
    """The tool's own name for the model, or else ours in a form that suits a folder."""
    return found.name if (found := tool_preset(settings)) else folder_name(settings.model)


def folder_name(model: str) -> str:
    return re.sub(r"[^\w.-]+|^\.", "_", model)


def _folder(run: Settings, own: Settings) -> str | None:
    if run.embeddings is None:
        return None
    if run.like == "trident":
        return str(Path(run.embeddings, TRIDENT_PREFIX + encoder_name(own)))
    return str(Path(run.embeddings, folder_name(own.model))) if run.also_model else run.embeddings
