"""How a tile becomes a model's input: the user's choices, or else the model's own."""

import torch

from wsiprof.errors import InputError
from wsiprof.events.facts import Transform
from wsiprof.per_model import tool_preset
from wsiprof.presets import Normalisation, Preset, default_tile_size, find_preset
from wsiprof.settings import Settings

# Smaller strides are those of convolutional stems, and of models that pad their input.
_LEAST_PATCH = 8
# Patches of 14 px leave 1.6% of a 256 px edge, which is less than any maker crops.
_HARMLESS_REMAINDER = 0.02


def choose_transform(
    settings: Settings, input_size: int, normalisation: Normalisation, preset: Preset | None = None
) -> Transform:
    """`input_size` is the one that the model was trained on."""
    crop = float(settings.crop or (preset.crop if preset else 1))
    interpolation = settings.interpolation or (preset.interpolation if preset else "bilinear")
    return Transform(
        size=settings.tile_size or default_tile_size(input_size, crop),
        mean=tuple(map(float, normalisation.mean)),
        std=tuple(map(float, normalisation.std)),
        resize=f"antialiased {interpolation}",
        crop=crop,
    )


def known_tile_size(settings: Settings) -> int | None:
    """The size of the model's tiles, where that can be told without loading it."""
    theirs = tool_preset(settings)
    if preset := theirs.preset if theirs else find_preset(settings.model):
        return choose_transform(settings, preset.size, preset.normalisation, preset).size
    return settings.tile_size


def check_patches(
    module: torch.nn.Module, transform: Transform, settings: Settings, strict: bool
) -> str | None:
    """A notice if a ViT's patches do not fill its input. If `strict`, much left over is refused."""
    patch, size = _patch_size(module), transform.input_size
    if not (settings.tile_size and patch and size % patch):
        return None
    problem = (
        f"{settings.model} reads patches of {patch} px, so it ignores {size % patch} px at the"
        f" right and bottom of its {size} px input"
    )
    if transform.crop < 1:
        problem += f", which is {transform.crop:g} of the tile"
    fitting = default_tile_size(max(1, round(size / patch)) * patch, transform.crop)
    message = f"{problem}; drop --tile-size, or make it {fitting}"
    if strict and size % patch > _HARMLESS_REMAINDER * size:
        raise InputError(message)
    return message


def _patch_size(module: torch.nn.Module) -> int | None:
    first = next((part for part in module.modules() if isinstance(part, torch.nn.Conv2d)), None)
    pads = any(getattr(part, "dynamic_img_pad", False) for part in module.modules())
    if first is None or pads or first.kernel_size != first.stride or first.padding != (0, 0):
        return None
    return first.stride[0] if first.stride[0] >= _LEAST_PATCH else None
