"""A timm ViT's blocks with little but their matrix products left, in 16 bits or in FP8.

Layer scales are folded into the weights. The products add to the stream as they end, and their
biases are summed beforehand into an offset, which the next layer norm applies.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from wsiprof.engine import kernels
from wsiprof.engine.encoders.pooling import Pooled

SOURCE = Path(kernels.__file__).with_name("vit.cu")
FP8 = torch.float8_e4m3fn
# Products are slower at widths that are no multiple of this, such as Virchow's 3,416.
_GOOD_MULTIPLE = 64
_LANES, _THREADS = 32, 128
FindKernel = Callable[..., Callable[..., None]]


class _Operand(NamedTuple):
    """In FP8, each row of `values` is to be multiplied by its row of `scales`."""

    values: torch.Tensor
    scales: torch.Tensor | None


class _Layer(NamedTuple):
    """A norm and the product that follows it, and the product that returns to the stream."""

    norm: torch.Tensor
    first: _Operand
    bias: torch.Tensor
    last: _Operand


def find_vit(module: nn.Module) -> Any:
    """The ViT within it, if its blocks are all of the plain kind that is fused here."""
    from timm.models.vision_transformer import VisionTransformer

    found = [part for part in module.modules() if type(part) is VisionTransformer]
    is_plain = len(found) == 1 and len(found[0].blocks) and all(map(_is_plain, found[0].blocks))
    return found[0] if is_plain and not found[0].embed_dim % 16 else None


def _is_plain(block: Any) -> bool:
    from timm.layers import GluMlp, Mlp
    from timm.models.vision_transformer import Attention, Block

    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    attention, mlp = block.attn, block.mlp
    extras = [getattr(attention, name, None) for name in ("q_norm", "k_norm", "norm", "gate")]
    norms = block.norm1, block.norm2
    activation = type(getattr(mlp, "act", None)).__name__
    is_gated = type(mlp) is GluMlp and activation == "SiLU" and not mlp.gate_last
    return (
        (is_gated or (type(mlp) is Mlp and activation == "GELU"))
        and all(each is None or type(each) is nn.Identity for each in (*extras, mlp.norm))
        and all(isinstance(each, nn.LayerNorm) and each.bias is not None for each in norms)
        and attention.proj.in_features == attention.proj.out_features
    )


def uses_only_class_token(module: nn.Module, vit: Any) -> bool:
    if isinstance(module, Pooled):
        return module.backbone is vit and module.pooling == "cls"
    return module is vit and vit.global_pool == "token" and vit.attn_pool is None


class FusedBlocks(nn.Module):
    """It takes the place of `blocks`, whose weights must still be in fp32.

    With `class_token_only`, only that token goes on after the last attention.
    """

    def __init__(
        self,
        blocks: Any,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool,
        class_token_only: bool,
        find_kernel: FindKernel,
    ) -> None:
        super().__init__()
        self._device, self._dtype, self._fp8 = device, dtype, fp8
        self._class_token_only, mlp = class_token_only, blocks[0].mlp
        self._heads, self._width = blocks[0].attn.num_heads, mlp.fc1.in_features
        self._is_gated = mlp.fc1.out_features != mlp.fc2.in_features
        self._hidden = -(-mlp.fc2.in_features // _GOOD_MULTIPLE) * _GOOD_MULTIPLE
        macros = {"WIDTH": self._width, "HIDDEN": self._hidden, "GATED": int(self._is_gated)}
        macros |= {"FP8": int(fp8), "BF16": int(dtype == torch.bfloat16)}
        names = "normalise", "activate", "quantise"
        self._kernels = {name: find_kernel(name, **macros) for name in names}
        self._offset = torch.zeros(self._width, device=device)
        self._layers: list[tuple[_Layer, _Layer]] = []
        for each in blocks:
            attention = self._fold(each.norm1, each.attn.qkv, each.attn.proj, each.ls1, 0)
            padding = self._hidden - each.mlp.fc2.in_features
            self._layers.append(
                (attention, self._fold(each.norm2, each.mlp.fc1, each.mlp.fc2, each.ls2, padding))
            )

    @torch.no_grad()
    def _fold(self, norm: Any, first: Any, last: Any, scale: Any, padding: int) -> _Layer:
        def here(tensor: torch.Tensor | None, size: int = 0, absent: float = 0) -> torch.Tensor:
            filled = torch.full((size,), absent) if tensor is None else tensor
            return filled.to(self._device, torch.float32)

        def padded(rows: torch.Tensor) -> torch.Tensor:
            parts = rows.chunk(1 + self._is_gated) if padding else ()
            zeros = rows.new_zeros((padding, *rows.shape[1:]))
            return torch.cat([each for part in parts for each in (part, zeros)]) if parts else rows

        constants = self._offset, here(norm.weight), here(norm.bias), here(None, 8, norm.eps)
        gamma = here(getattr(scale, "gamma", None), self._width, 1)
        self._offset = self._offset + gamma * here(last.bias, self._width)
        return _Layer(
            torch.cat(constants),
            self._stored(padded(here(first.weight))),
            padded(here(first.bias, first.out_features)).to(self._dtype),
            self._stored(functional.pad(here(last.weight) * gamma[:, None], (0, padding))),
        )

    def _stored(self, weight: torch.Tensor) -> _Operand:
        if not self._fp8:
            return _Operand(weight.to(self._dtype), None)
        scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
        return _Operand((weight / scales).to(FP8), scales)

    def flops(self, tokens: int) -> int:
        """For one tile."""
        sizes = [
            each.values.numel() for layer in self._layers[0] for each in (layer.first, layer.last)
        ]
        spared = (tokens - 1) * sum(sizes[1:]) * self._class_token_only
        a_block = tokens * (sum(sizes) + 2 * tokens * self._width)
        return int(2 * (len(self._layers) * a_block - spared))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """It changes `tokens`, which nothing else in a ViT holds."""
        batch, stream, update = len(tokens), tokens.contiguous().view(-1, self._width), None
        for number, (attention, mlp) in enumerate(self._layers, 1):
            normed = self._run("normalise", self._width, stream, update, attention.norm)
            parts = self._product(normed, attention.first, attention.bias)
            parts = parts.view(batch, -1, 3, self._heads, self._width // self._heads)
            mixed = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
            mixed = mixed.transpose(1, 2)
            if self._class_token_only and number == len(self._layers):
                mixed, stream = mixed[:, :1], stream.view(batch, -1, self._width)[:, 0].contiguous()
            rows = mixed.reshape(-1, self._width).contiguous()
            heads = self._run("quantise", self._width, rows) if self._fp8 else _Operand(rows, None)
            update = self._add(stream, heads, attention.last)
            normed = self._run("normalise", self._width, stream, update, mlp.norm)
            # cuBLAS could apply GELU as the product ends, but only in its tanh form.
            hidden = self._run("activate", self._hidden, self._product(normed, mlp.first, mlp.bias))
            update = self._add(stream, hidden, mlp.last)
            del hidden  # Or the GPU would hold it all through the next block.
        stream = stream if update is None else stream + update
        whole = torch.add(stream, self._offset, out=torch.empty_like(stream))
        return whole.view(batch, -1, self._width)

    def _add(self, stream: torch.Tensor, rows: _Operand, weight: _Operand) -> torch.Tensor | None:
        """A product in FP8 cannot add, so it is returned for the next layer norm to do that."""
        if self._fp8:
            return self._product(rows, weight, None)
        stream.addmm_(rows.values, weight.values.T)
        return None

    def _product(self, rows: _Operand, weight: _Operand, bias: torch.Tensor | None) -> torch.Tensor:
        if rows.scales is None or weight.scales is None:
            return functional.linear(rows.values, weight.values, bias)
        operands = rows.values, weight.values.T, rows.scales, weight.scales.T
        return torch._scaled_mm(*operands, bias=bias, out_dtype=self._dtype, use_fast_accum=True)

    def _run(
        self, kernel: str, width: int, rows: torch.Tensor, *more: torch.Tensor | None
    ) -> _Operand:
        count = len(rows)
        values = rows.new_empty((count, width), dtype=FP8 if self._fp8 else None)
        scales = rows.new_empty((count, 1), dtype=torch.float32) if self._fp8 else None
        arguments = (0 if each is None else each for each in (rows, *more, values, scales))
        self._kernels[kernel](count * _LANES, *arguments, count, threads=_THREADS)
        return _Operand(values, scales)
