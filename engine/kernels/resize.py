"""Resizing and normalising tiles on a GPU in one kernel, to the very levels that Pillow gives."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

SOURCE = Path(__file__).with_suffix(".cu")
_BITS = 22


class Resizer:
    """To `size`, of which the `centre` is kept. `levels` is (3, 256): what each value becomes.

    Unless it `rounds` after the pass along the rows, it may be one level from Pillow.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        size: int,
        centre: slice,
        interpolation: str,
        rounds: bool,
        levels: torch.Tensor,
    ) -> None:
        self._kernel, self._rounds, self._levels = kernel, rounds, levels.contiguous()
        self._size, self._centre, self._interpolation = size, centre, interpolation
        self._filters: dict[int, torch.Tensor] = {}

    def __call__(self, tiles: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """From uint8 (B, H, W, 3) into (B, 3, H, W), which may have either layout."""
        count, edge, tiles = len(tiles), tiles.shape[1], tiles.contiguous()
        if edge not in self._filters:
            table = pillows_filter(edge, self._size, self._interpolation)[self._centre]
            # Not waiting for the GPU, which may have batches queued when a new slide begins.
            self._filters[edge] = torch.from_numpy(table).to(tiles.device, non_blocking=True)
        to, columns = (table_there := self._filters[edge]).shape
        plane, step = (to * to, 1) if out.is_contiguous() else (1, 3)
        sizes = count, edge, to, columns - 2, int(self._rounds), plane, step
        self._kernel(count * to * to, tiles, out, table_there, self._levels, *sizes)
        return out


def pillows_filter(source: int, size: int, interpolation: str) -> NDArray[np.int32]:
    """For each output pixel: its first input pixel, how many it takes, and their weights."""
    if source == size:
        return np.array([(first, 1, 1 << _BITS) for first in range(size)], np.int32)
    scale = source / size
    stretch = max(1.0, scale)
    reach = stretch * (2 if interpolation == "bicubic" else 1)
    centres = (np.arange(size) + 0.5) * scale
    firsts = np.maximum(0, (centres - reach + 0.5).astype(int))
    counts = np.minimum(source, (centres + reach + 0.5).astype(int)) - firsts
    taps = np.arange(2 * math.ceil(reach) + 1)
    away = np.abs((taps + firsts[:, None] - centres[:, None] + 0.5) * (1 / stretch))
    if interpolation == "bicubic":  # Keys' cubic, with a = -0.5.
        near, far = (1.5 * away - 2.5) * away * away + 1, (((away - 5) * away + 8) * away - 4) / -2
        weights = np.select([away < 1, away < 2], [near, far])
    else:
        weights = np.maximum(0, 1 - away)
    weights *= taps < counts[:, None]
    weights /= weights.cumsum(axis=1)[:, -1:]
    whole = np.trunc(weights * (1 << _BITS) + np.copysign(0.5, weights))
    return np.column_stack([firsts, counts, whole]).astype(np.int32)
