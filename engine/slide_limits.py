"""The largest slide that is accepted. A header can claim any size, and memory would follow it."""

import math

from wsiprof.errors import InputError

MAX_SLIDE_SIDE = 1 << 20
MAX_BLOCK_PIXELS = 1 << 28
MAX_BLOCKS = 1 << 23


def check_level(path: str, size: tuple[int, int], block: tuple[int, int] | None) -> None:
    if not 0 < min(size) <= max(size) <= MAX_SLIDE_SIDE:
        raise InputError(
            f"{path} claims to be {_pixels(size)}, and a side must be from 1 to"
            f" {MAX_SLIDE_SIDE:,}; if the file is whole, split it"
        )
    if block is None:
        return
    remedy = "if the file is whole, convert it to a TIFF with 512 px blocks"
    if not 0 < math.prod(block) <= MAX_BLOCK_PIXELS:
        raise InputError(
            f"{path} claims blocks of {_pixels(block)}, and the limit is"
            f" {MAX_BLOCK_PIXELS:,} pixels in one; {remedy}"
        )
    count = math.prod(-(-side // step) for side, step in zip(size, block, strict=True))
    if count > MAX_BLOCKS:
        raise InputError(
            f"{path} claims {count:,} blocks, over the limit of {MAX_BLOCKS:,}; {remedy}"
        )


def _pixels(size: tuple[int, int]) -> str:
    return f"{size[0]:,} x {size[1]:,} px"
