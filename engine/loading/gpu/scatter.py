"""Copies many rectangles in one launch. A launch for each would cost more than decoding them."""

import torch
import triton
import triton.language as tl

from wsiprof.engine.slides.header import Ints

_ROWS, _BYTES = 16, 256


def scatter(
    table: Ints, source_stride: int, target_stride: int, device: torch.device, fill: int
) -> None:
    """A row of `table` is a rectangle's source and target address, then its width in bytes and
    its height, then the width and height of the part that is copied. The rest gets the `fill`.
    """
    if len(table):
        grid = (len(table), triton.cdiv(int(table[:, 3].max()), _ROWS))
        rectangles = torch.from_numpy(table).to(device, non_blocking=True)
        _copy[grid](rectangles, source_stride, target_stride, fill, _ROWS, _BYTES)


@triton.jit(do_not_specialize=["source_stride", "target_stride"])  # type: ignore[untyped-decorator]
def _copy(
    table: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    FILL: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    entry = table + tl.program_id(0) * 6
    source = tl.load(entry).to(tl.pointer_type(tl.uint8))
    target = tl.load(entry + 1).to(tl.pointer_type(tl.uint8))
    width, height = tl.load(entry + 2), tl.load(entry + 3)
    copied_width, copied_height = tl.load(entry + 4), tl.load(entry + 5)
    y = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    left = 0
    while left < width:
        x = left + tl.arange(0, BYTES)[None, :]
        copied = (x < copied_width) & (y < copied_height)
        values = tl.load(source + y * source_stride + x, mask=copied, other=FILL)
        tl.store(target + y * target_stride + x, values, mask=(x < width) & (y < height))
        left += BYTES
