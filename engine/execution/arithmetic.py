"""How much arithmetic a model does for a tile, and how much its card can do in a second."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from wsiprof.engine.execution.fused_vit import FusedBlocks
from wsiprof.engine.execution.network import Network

_SIDE = 4096
_TIMED_MS = 100


def flops_per_tile(network: Network, inputs: torch.Tensor) -> int | None:
    """Of its matrix products and convolutions. Only timm's layers are known to show them all.

    Torch's own counter would take seconds to import.
    """
    if not network.encoder.from_timm:
        return None
    counts = []

    def count(part: Any, given: Any, output: Any) -> None:
        if isinstance(part, nn.Linear | nn.Conv2d):
            counts.append(2 * output.numel() * part.weight[0].numel())
        elif isinstance(part, FusedBlocks):
            counts.append(len(given[0]) * part.flops(given[0].shape[1]))
        elif hasattr(part, "qkv") and isinstance(output, torch.Tensor) and output.ndim == 3:
            counts.append(4 * output.numel() * output.shape[1])

    with ExitStack() as hooks:
        for part in network.module.modules():
            hooks.callback(part.register_forward_hook(count).remove)
        network(inputs)
    return sum(counts) // len(inputs)


def sustained_tflops(device: torch.device) -> float:
    """In fp16. It must follow the model's own timing, so that the clocks have settled."""
    matrix = torch.randn((_SIDE, _SIDE), dtype=torch.float16, device=device)
    out, repeats = matrix @ matrix, 4
    for _ in range(2):  # The first turn finds how many fill the time.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=out)
        end.record()
        end.synchronize()
        each_ms = start.elapsed_time(end) / repeats
        repeats = max(1, round(_TIMED_MS / each_ms))
    return float(2 * _SIDE**3 / each_ms / 1e9)
