"""Building a preset's timm model, with each kind of weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import timm
import torch

from wsiprof.engine.encoders import (
    checkpoints,
    conch,
    dinov2_to_timm,
    huggingface,
    transformers_to_timm,
)
from wsiprof.engine.encoders.pooling import Pooled
from wsiprof.errors import InputError
from wsiprof.presets import Preset

_RANDOM_STD = 0.02


def _create(preset: Preset, name: str) -> Any:
    arguments = dict(preset.arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    model = timm.create_model(name, pretrained=False, num_classes=0, **arguments)
    return conch.Conch(model, preset.features) if preset.pooling == "attention" else model


def skeleton(preset: Preset, name: str | None = None) -> Any:
    """The model with no memory behind its tensors, and so no time spent on filling them."""
    with torch.device("meta"):
        return _create(preset, name or preset.architecture)


def with_random_weights(preset: Preset) -> Any:
    if not preset.architecture.startswith("vit_"):
        return _create(preset, preset.architecture)
    # timm draws each weight twice, on one core. Its layer scales of 1e-5 would also give every
    # tile nearly the same class token.
    model = skeleton(preset).to_empty(device="cpu").requires_grad_(False)
    parameters = dict(model.named_parameters())
    seeds = torch.randint(2**31, (len(parameters),)).tolist()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(_draw, parameters, parameters.values(), seeds))
    return model


def _draw(name: str, parameter: torch.Tensor, seed: int) -> None:
    if parameter.ndim > 1:
        parameter.normal_(std=_RANDOM_STD, generator=torch.Generator().manual_seed(seed))
    else:
        parameter.fill_(0 if name.endswith("bias") else 1)


def hub_files(preset: Preset) -> tuple[str, ...]:
    """The names that its weights may have on the hub."""
    if preset.hub_file:
        return (preset.hub_file,)
    if preset.library == "transformers":
        return huggingface.ANY_WEIGHTS
    return huggingface.WHOLE_WEIGHTS


def with_hub_weights(preset: Preset) -> Any:
    if preset.hub_file:
        config = None
    elif huggingface.cached_weights(preset.hub_id, hub_files(preset)):
        # The recipe is enough for weights that were downloaded without their config.
        config = huggingface.cached_config(preset.hub_id)
    else:
        config = huggingface.fetch_config(preset.hub_id)
    model = skeleton(preset, f"local-dir:{config.parent}" if config else None)
    # Not `pretrained=True`, which only logs the tensors that it could not place or find.
    return _filled(model, preset, str(huggingface.fetch_weights(preset.hub_id, hub_files(preset))))


def with_file_weights(preset: Preset, path: str) -> Any:
    return _filled(skeleton(preset), preset, path)


def from_transformers(preset: Preset, loaded: Any) -> Any:
    """The timm model of the same weights, which gets a CUDA graph and can be fused, or None."""
    model, config = skeleton(preset), loaded.config
    heads = model.blocks[0].attn.num_heads
    if (config.hidden_act, config.num_attention_heads) != ("gelu", heads):
        return None
    state = transformers_to_timm.adapt(model, loaded.state_dict(), config.layer_norm_eps)
    try:
        checkpoints.fit(model, state, preset.cut)
    except checkpoints.Misfit:
        return None
    return model


def _filled(model: Any, preset: Preset, path: str) -> Any:
    state = checkpoints.read_state(path)
    if preset.library == "transformers":
        state = transformers_to_timm.adapt(model, state, transformers_to_timm.epsilon_beside(path))
    elif isinstance(model, conch.Conch):
        state = conch.adapt(model, state)
    else:
        state = dinov2_to_timm.adapt(state)
    checkpoints.fit(model, state, preset.cut)
    return model


def pooled(model: Any, preset: Preset, size: int) -> Pooled:
    """The encoder for inputs of `size`."""
    if hasattr(model, "patch_embed") and size != model.patch_embed.img_size[0]:
        patch = model.patch_embed.patch_size[0]
        if size < patch:
            raise InputError(f"{preset.name} reads patches of {patch} px; raise --tile-size")
        model.set_input_size(img_size=(size, size))
    return Pooled(model, preset.pooling, getattr(model, "num_prefix_tokens", 0))
