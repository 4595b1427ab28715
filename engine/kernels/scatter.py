"""Cutting decoded blocks into tiles on a GPU."""

from functools import cache
from pathlib import Path

import torch

from wsiprof.engine.kernels.nvrtc import Kernel
from wsiprof.engine.slides.header import Ints

SOURCE = Path(__file__).with_suffix(".cu")
_LANES = 32


def scatter(
    table: Ints, source_stride: int, target_stride: int, device: torch.device, fill: int
) -> None:
    """A row of `table` is a rectangle's source and target address, then its width in bytes and
    its height, then the width and height of the part that is copied. The rest gets the `fill`.
    """
    if count := len(table):
        rows = int(table[:, 3].max())
        rectangles = torch.from_numpy(table).contiguous().to(device, non_blocking=True)
        sizes = count, rows, source_stride, target_stride, fill
        _kernel(device)(count * rows * _LANES, rectangles, *sizes)


@cache
def _kernel(device: torch.device) -> Kernel:
    return Kernel(SOURCE, "scatter", device)
