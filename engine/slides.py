"""Opening a slide, and what can be told about it from its header."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openslide
from numpy.typing import NDArray
from PIL import Image

from wsiprof.engine.readers import tiff
from wsiprof.errors import InputError, first_line

Pixels = NDArray[np.uint8]
Ints = NDArray[np.int64]

WHITE = 255
TIFFFILE_VENDOR = "tifffile"
SYNTHETIC_MARK = "wsiprof synthetic slide"
_FINGERPRINT_SPANS = 16
_FINGERPRINT_SPAN_BYTES = 1 << 16


@dataclass(frozen=True)
class Level:
    """One pyramid level. `block` is the size of its stored blocks, where the format says."""

    index: int
    width: int
    height: int
    downsample: float
    block: tuple[int, int] | None

    def snap(self, coords: NDArray[np.number]) -> Ints:
        """Level-0 positions as the nearest whole pixels of this level; halves round up."""
        return np.asarray(np.floor(coords / self.downsample + 0.5), np.int64)

    def to_level0(self, origins: Ints) -> Ints:
        return np.floor(origins * self.downsample + 0.5).astype(np.int64)


@dataclass(frozen=True)
class SlideHeader:
    """`stated_mpp` is the level-0 spacing that the file claims, true or not."""

    path: str
    vendor: str
    levels: tuple[Level, ...]
    stated_mpp: float | None
    synthetic: bool
    file_bytes: int

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def needs_blocks(self) -> bool:
        """Whether only the blocks reader can read the file, as OpenSlide cannot."""
        return self.vendor == TIFFFILE_VENDOR

    def level(self, index: int) -> Level:
        if not 0 <= index < len(self.levels):
            raise InputError(
                f"{self.name} has no level {index}; choose one from 0 to {len(self.levels) - 1}"
            )
        return self.levels[index]


def read_header(path: str) -> SlideHeader:
    """Check that `path` is a whole slide that OpenSlide reads, and describe it."""
    try:
        with Path(path).open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise InputError(f"cannot open slide {path}: {first_line(error)}; check the path") from None
    if tiff.is_truncated(path, file_bytes):
        raise InputError(f"{path} is truncated at {file_bytes:,} bytes; copy the slide again")
    try:
        with openslide.OpenSlide(path) as slide:
            return _describe(path, slide, file_bytes)
    except openslide.OpenSlideUnsupportedFormatError:
        raise InputError(
            f"{path} is not a slide that OpenSlide reads; give an SVS, NDPI, MRXS, SCN or DICOM"
            " file, or convert it to a tiled JPEG TIFF"
        ) from None
    except openslide.OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot open {path}: {first_line(error)}; if the file is whole, convert it"
            " to a tiled JPEG TIFF"
        ) from None


def _describe(path: str, slide: openslide.OpenSlide, file_bytes: int) -> SlideHeader:
    properties = slide.properties
    levels = []
    for index, (width, height) in enumerate(slide.level_dimensions):
        block_width, block_height = (
            int(properties.get(f"openslide.level[{index}].tile-{side}", 0))
            for side in ("width", "height")
        )
        block = (block_width, block_height) if block_width and block_height else None
        levels.append(Level(index, width, height, slide.level_downsamples[index], block))
    mpp = properties.get("openslide.mpp-x")
    return SlideHeader(
        path=path,
        vendor=properties["openslide.vendor"],
        levels=tuple(levels),
        stated_mpp=float(mpp) if mpp else None,
        synthetic=properties.get("openslide.comment", "").startswith(SYNTHETIC_MARK),
        file_bytes=file_bytes,
    )


def read_rgb(
    slide: openslide.OpenSlide, level: Level, origin: Ints, width: int, height: int
) -> Image.Image:
    """A region at `origin`, in pixels of `level`, with unscanned areas white."""
    x, y = level.to_level0(origin).tolist()
    region = slide.read_region((x, y), level.index, (width, height))
    if region.getchannel("A").getextrema()[0] != 255:
        region = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region)
    return region.convert("RGB")


def fingerprint(header: SlideHeader) -> str:
    """SHA-256 of the size and of evenly spaced spans: hashing gigabytes would warm the cache."""
    digest = hashlib.sha256(str(header.file_bytes).encode())
    last = max(0, header.file_bytes - _FINGERPRINT_SPAN_BYTES)
    with Path(header.path).open("rb", buffering=0) as file:
        for span in range(_FINGERPRINT_SPANS):
            offset = last * span // (_FINGERPRINT_SPANS - 1)
            digest.update(os.pread(file.fileno(), _FINGERPRINT_SPAN_BYTES, offset))
    return digest.hexdigest()
