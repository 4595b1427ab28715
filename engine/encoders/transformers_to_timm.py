"""A transformers ViT or DINOv2 checkpoint, loaded into the timm model of the same shapes."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed

from wsiprof.engine.encoders.checkpoints import State, strip_prefixes

_CLASS_TOKEN = "embeddings.cls_token"
_RENAMES = (
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^layernorm\.", "norm."),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"attention\.(attention\.query|q_proj)", "attn.q"),
    (r"attention\.(attention\.key|k_proj)", "attn.k"),
    (r"attention\.(attention\.value|v_proj)", "attn.v"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"mlp\.down_proj", "mlp.fc2"),
)
# timm keeps in one matrix what transformers keeps in several.
_FUSED = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj")}


def adapt(model: Any, state: State, epsilon: float | None) -> State:
    """`state` under timm's names. One that is not in transformers' layout comes back as it is."""
    bare = {re.sub(r"^(vit|dinov2)\.", "", name): tensor for name, tensor in state.items()}
    bare = strip_prefixes(bare, [_CLASS_TOKEN])
    if _CLASS_TOKEN not in bare:
        return state
    converted = {_rename(name): tensor for name, tensor in bare.items()}
    for fused, parts in _FUSED.items():
        for first in [name for name in converted if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in converted for name in names):
                whole = torch.cat([converted.pop(name) for name in names])
                converted[first.replace(parts[0], fused)] = whole
    if "pos_embed" in converted:
        converted["pos_embed"] = _at_grid(converted["pos_embed"], model.patch_embed.grid_size)
    if epsilon:
        for layer in model.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.eps = epsilon
    return converted


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _at_grid(positions: torch.Tensor, grid: tuple[int, int]) -> torch.Tensor:
    """Resampled once, as transformers does at each call for a model trained on larger images."""
    patches = positions.shape[1] - 1
    if math.isqrt(patches) ** 2 != patches:
        return positions
    return resample_abs_pos_embed(positions.float(), list(grid), antialias=False)  # type: ignore[no-any-return]


def epsilon_beside(path: str) -> float | None:
    """The one setting that changes the result and does not show in the tensors."""
    try:
        config = json.loads(Path(path).with_name("config.json").read_bytes())
        return float(config["layer_norm_eps"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
