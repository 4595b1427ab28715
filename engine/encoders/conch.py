"""CONCH v1.5: a ViT whose tokens one learned query pools. The parts have the checkpoint's names."""

import math
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import nn
from torch.nn import functional

from wsiprof.engine.encoders.checkpoints import State, strip_prefixes

_HEADS = 8
_POSITIONS = "trunk.pos_embed"
# DINO's guard against rounding. It shifts where the grid is sampled, and so is part of the model.
_GRID_MARGIN = 0.1


class _QueryPooler(nn.Module):
    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, width))
        self.ln_q = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, width, bias=False)
        self.ln_k = nn.LayerNorm(token_width)
        self.to_kv = nn.Linear(token_width, 2 * width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)

    def forward(self, tokens: torch.Tensor) -> Any:
        """(B, N, token_width) to (B, 1, width)."""
        batch, count, _ = tokens.shape
        query = self.to_q(self.ln_q(self.query)).view(1, _HEADS, 1, -1)
        pairs = self.to_kv(self.ln_k(tokens)).view(batch, count, 2, _HEADS, -1)
        keys, values = pairs.permute(2, 0, 3, 1, 4).unbind()
        # Spelt out, since with torch's fused attention this model gave no CUDA graph.
        scores = query * query.shape[-1] ** -0.5 @ keys.mT
        heads = scores.softmax(-1, torch.float32).to(values.dtype) @ values
        return self.to_out(heads.reshape(batch, 1, -1))


class Conch(nn.Module):
    """It has those parts of a timm ViT's interface that a preset needs."""

    def __init__(self, trunk: Any, width: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.attn_pool_contrast = _QueryPooler(trunk.embed_dim, width)
        self.ln_contrast = nn.LayerNorm(width)

    @property
    def patch_embed(self) -> Any:
        return self.trunk.patch_embed

    def forward_features(self, images: torch.Tensor) -> Any:
        """The pooler's one token."""
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(images)))

    def set_input_size(self, img_size: tuple[int, int]) -> None:
        """Resample the position embeddings once, as the makers do at each call, and unlike timm."""
        before, stored = self.patch_embed.grid_size, self.trunk.pos_embed.detach()
        self.trunk.set_input_size(img_size=img_size)
        after = self.patch_embed.grid_size
        if after == before:
            return
        scale = [(new + _GRID_MARGIN) / old for new, old in zip(after, before, strict=True)]
        grid = stored[:, 1:].mT.unflatten(2, before)
        grid = functional.interpolate(grid, scale_factor=scale, mode="bicubic")
        self.trunk.pos_embed.data = torch.cat([stored[:, :1], grid.flatten(2).mT], dim=1)


def adapt(model: Conch, state: State) -> State:
    """`state` with its position embeddings on the trunk's own grid, as the makers load it."""
    state = strip_prefixes(state, [_POSITIONS])
    stored = state.get(_POSITIONS)
    if stored is None or stored.ndim != 3:
        return state
    patches = stored.shape[1] - 1
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        return state
    grid = list(model.patch_embed.grid_size)
    fitted = resample_abs_pos_embed(stored, grid, interpolation="bilinear", antialias=False)
    return state | {_POSITIONS: fitted}
