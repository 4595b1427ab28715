"""What can be told about a slide from its header."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsiprof.errors import InputError

Ints = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Features = NDArray[np.float32]

BLACK, WHITE = 0, 255

TIFFFILE_VENDOR = "tifffile"
# Other vendors' TIFFs overlap, offset or pad their blocks in ways that only OpenSlide knows.
PLAIN_TIFF_VENDORS = ("generic-tiff", "aperio")
# Those whose downsamples come from their levels' sizes, and so are wrong where those are padded.
SIZED_VENDORS = (*PLAIN_TIFF_VENDORS, TIFFFILE_VENDOR, "dicom", "argos", "huron")
SYNTHETIC_MARK = "wsiprof synthetic slide"


@dataclass(frozen=True)
class Level:
    """One pyramid level. `block` is the size of its stored blocks, where the format says.

    OpenSlide cannot read a level that `needs_blocks`. A level that is stored with padding at its
    right and bottom has a `padded_size`, from which OpenSlide gets its `openslide_downsample`.
    Where a block is a stack of thin parts that OpenSlide decodes singly, each is an `interval`.
    """

    index: int
    width: int
    height: int
    downsample: float
    block: tuple[int, int] | None
    needs_blocks: bool = False
    padded_size: tuple[int, int] | None = None
    openslide_downsample: float | None = None
    interval: tuple[int, int] | None = None

    @property
    def openslide_block(self) -> tuple[int, int] | None:
        return self.interval or self.block

    @property
    def is_resampled(self) -> bool:
        """Whether OpenSlide blends its pixels, as no position at level 0 falls just on them."""
        return not (self.openslide_downsample or self.downsample).is_integer()

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.padded_size or (self.width, self.height)

    def snap(self, coords: NDArray[np.number]) -> Ints:
        """Level-0 positions as the nearest whole pixels of this level; halves round up."""
        return np.asarray(np.floor(coords / self.downsample + 0.5), np.int64)

    def to_level0(self, origins: Ints) -> Ints:
        return np.floor(origins * self.downsample + 0.5).astype(np.int64)


@dataclass(frozen=True)
class SlideHeader:
    """`stated_mpp` is the level-0 spacing along x that the file claims, true or not.

    `notices` say where the picture that is read may not be the one that the user expects.
    `bounds` is the scanned area's level-0 x, y, width and height, where the format gives one.
    A slide is `corrected` where OpenSlide's own downsamples or pixels would be wrong.
    `format` is its key in `formats.FORMATS`, and `vendor` is what users are shown.
    The slide's other files lie beside `opened_path`, which may be the target of a link.
    """

    path: str
    vendor: str
    levels: tuple[Level, ...]
    stated_mpp: float | None
    synthetic: bool
    file_bytes: int
    notices: tuple[str, ...] = ()
    stated_mpp_y: float | None = None
    objective_power: float | None = None
    bounds: tuple[int, int, int, int] | None = None
    corrected: bool = False
    format: str = "openslide"
    opened_path: str | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def needs_blocks(self) -> bool:
        """Whether only the blocks reader can read the file, as OpenSlide cannot."""
        return self.levels[0].needs_blocks

    def level(self, index: int) -> Level:
        if not 0 <= index < len(self.levels):
            raise InputError(
                f"{self.name} has no level {index}; choose one from 0 to {len(self.levels) - 1}"
            )
        return self.levels[index]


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
