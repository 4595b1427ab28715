"""From a backbone's tokens or feature maps to one vector a tile."""

from typing import Any

import torch

from wsiprof.presets import Pooling


class Pooled(torch.nn.Module):
    """A timm backbone, pooled. It holds no state of its own, so it can be captured in a graph.

    `prefix_tokens` counts the class token and the registers, which come before the patches.
    """

    def __init__(self, backbone: Any, pooling: Pooling, prefix_tokens: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling
        self._prefix_tokens = prefix_tokens

    def _features(self, images: torch.Tensor) -> Any:
        if hasattr(self.backbone, "forward_features"):
            return self.backbone.forward_features(images)
        return self.backbone(images)[-1]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self._features(images)
        if features.ndim == 4:
            return features.mean((2, 3))
        if self.pooling in ("cls", "attention"):  # A backbone's own pooler leaves one token.
            return features[:, 0]
        mean = features[:, self._prefix_tokens :].mean(1)
        return mean if self.pooling == "mean" else torch.cat([features[:, 0], mean], dim=1)
