"""Cutting decoded blocks into tiles on a GPU."""

from pathlib import Path

import torch

from wsiprof.engine.kernels.codestreams import FindKernel

SOURCE = Path(__file__).with_suffix(".cu")
_LANES = 32


def scatter(
    find: FindKernel,
    table: torch.Tensor,
    most_rows: int,
    source_stride: int,
    target_stride: int,
    fill: int,
) -> None:
    """A row of `table` is a rectangle's source and target address, then its width in bytes and
    its height, then the width and height of the part that is copied. The rest gets the `fill`.
    """
    sizes = len(table), most_rows, source_stride, target_stride, fill
    find(SOURCE, "scatter")(len(table) * most_rows * _LANES, table, *sizes)
