"""Opening a slide, and what can be told about it from its header."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import openslide
import tifffile
from numpy.typing import NDArray
from PIL import Image

from wsiprof.engine.readers import tiff
from wsiprof.engine.readers.layout import Layout, UnsupportedLayoutError, orientation_of
from wsiprof.engine.readers.pyramid import Pyramid, read_pyramid
from wsiprof.engine.slide_limits import check_level
from wsiprof.errors import InputError, first_line

Pixels = NDArray[np.uint8]
Ints = NDArray[np.int64]

WHITE = 255
TIFFFILE_VENDOR = "tifffile"
# Other vendors' TIFFs overlap, offset or pad their blocks in ways that only OpenSlide knows.
PLAIN_TIFF_VENDORS = ("generic-tiff", "aperio")
SYNTHETIC_MARK = "wsiprof synthetic slide"
_FINGERPRINT_SPANS = 16
_FINGERPRINT_SPAN_BYTES = 1 << 16


@dataclass(frozen=True)
class Level:
    """One pyramid level. `block` is the size of its stored blocks, where the format says.

    OpenSlide cannot read a level that `needs_blocks`.
    """

    index: int
    width: int
    height: int
    downsample: float
    block: tuple[int, int] | None
    needs_blocks: bool = False

    def snap(self, coords: NDArray[np.number]) -> Ints:
        """Level-0 positions as the nearest whole pixels of this level; halves round up."""
        return np.asarray(np.floor(coords / self.downsample + 0.5), np.int64)

    def to_level0(self, origins: Ints) -> Ints:
        return np.floor(origins * self.downsample + 0.5).astype(np.int64)


@dataclass(frozen=True)
class SlideHeader:
    """`stated_mpp` is the level-0 spacing that the file claims, true or not.

    `notices` say where the picture that is read may not be the one that the user expects.
    """

    path: str
    vendor: str
    levels: tuple[Level, ...]
    stated_mpp: float | None
    synthetic: bool
    file_bytes: int
    notices: tuple[str, ...] = ()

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
    """Check that `path` is a whole slide that a reader can serve, and describe it."""
    try:
        file_bytes = Path(path).stat().st_size
        with tiff.open_tiff(path) as file:
            header = _read_tiff(path, file) if file else _read_with_openslide(path, file_bytes)
    except EOFError:
        raise InputError(
            f"{path} is truncated at {file_bytes:,} bytes; copy the slide again"
        ) from None
    except OSError as error:
        raise InputError(f"cannot open slide {path}: {first_line(error)}; check the path") from None
    for level in header.levels:
        check_level(path, (level.width, level.height), level.block)
    return header


def _read_with_openslide(path: str, file_bytes: int) -> SlideHeader:
    try:
        with openslide.OpenSlide(path) as slide:
            return _describe(path, slide, file_bytes)
    except openslide.OpenSlideUnsupportedFormatError:
        raise InputError(
            f"{path} is not a slide that OpenSlide or tifffile reads; give an SVS, NDPI, MRXS, SCN,"
            " DICOM or TIFF file, or convert it to a tiled JPEG TIFF"
        ) from None
    except openslide.OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot open {path}: {first_line(error)}; if the file is whole, convert it"
            " to a tiled JPEG TIFF"
        ) from None


def _read_tiff(path: str, file: tifffile.TiffFile) -> SlideHeader:
    """As OpenSlide describes it, where OpenSlide reads it rightly."""
    vendor, file_bytes = openslide.OpenSlide.detect_format(path), file.filehandle.size
    if vendor and vendor not in PLAIN_TIFF_VENDORS:
        return _read_with_openslide(path, file_bytes)
    try:
        pyramid = read_pyramid(file)
        base = pyramid.levels[0]
        for layout in pyramid.levels:
            # Before anything is sized by them. An empty image has no blocks to measure.
            check_level(path, layout.size, layout.block if min(layout.size) else None)
            layout.check_index()
        theirs = None
        if vendor and not _openslide_misreads(file, base):
            with suppress(InputError):
                theirs = _read_with_openslide(path, file_bytes)
        if theirs:
            return _amend(theirs, file, pyramid)
        base.check()
    except InputError:
        raise
    except UnsupportedLayoutError as refusal:
        raise InputError(
            f"cannot read {path}, as {refusal}; convert it to a tiled 8-bit RGB TIFF"
        ) from None
    except Exception as error:  # tifffile passes on whatever types a damaged tag holds.
        if vendor:
            return _read_with_openslide(path, file_bytes)
        raise InputError(
            f"{path} has a damaged header ({first_line(error)}); copy the slide again"
        ) from None
    synthetic = base.page.description.startswith(SYNTHETIC_MARK)
    levels, notices = _levels(pyramid), _notices(path, pyramid)
    return SlideHeader(path, TIFFFILE_VENDOR, levels, pyramid.mpp, synthetic, file_bytes, notices)


def _openslide_misreads(file: tifffile.TiffFile, base: Layout) -> bool:
    """It would show a label or one channel, take a false colour tag's word, overflow grey, or
    open the file and then fail on every block.
    """
    page, kinds = base.page, tifffile.PHOTOMETRIC
    if page.offset != file.pages.first.offset or page.bitspersample not in (2, 4, 8, 16):
        return True
    if page.photometric == kinds.MINISBLACK:
        return base.channels > 1
    return page.compression == tiff.JPEG and tiff.is_ycbcr(page) != (
        page.photometric == kinds.YCBCR
    )


def _amend(header: SlideHeader, file: tifffile.TiffFile, pyramid: Pyramid) -> SlideHeader:
    """Add what OpenSlide overlooks: OME's spacing, and levels that are kept in SubIFDs."""
    page, notices = pyramid.levels[0].page, _notices(header.path, pyramid)
    if pyramid.mpp is not None and (file.is_ome or header.stated_mpp is None) and not file.is_svs:
        header = replace(header, stated_mpp=pyramid.mpp)
    if (orientation := orientation_of(page)) != 1:
        effect = "the tag is ignored"
        if tiff.openslide_mirroring(page) != 1:
            effect = "each block is mirrored where it lies, which breaks the picture at its edges"
        notices += (
            f"{header.name} has orientation {orientation}, and as in OpenSlide {effect};"
            " save it upright to change that",
        )
    elif page.subifds and len(header.levels) == 1:
        header = replace(header, levels=(*header.levels, *_levels(pyramid)[1:]))
    return replace(header, notices=notices)


def _levels(pyramid: Pyramid) -> tuple[Level, ...]:
    """Down to the first that cannot be decoded. Downsamples are worked out as OpenSlide's are."""
    full_width, full_height = pyramid.levels[0].size
    levels = []
    with suppress(UnsupportedLayoutError):
        for index, layout in enumerate(pyramid.levels):
            layout.check()
            width, height = layout.size
            downsample = (full_width / width + full_height / height) / 2
            levels.append(Level(index, width, height, downsample, layout.block, needs_blocks=True))
    return tuple(levels)


def _notices(path: str, pyramid: Pyramid) -> tuple[str, ...]:
    name, base, notices = Path(path).name, pyramid.levels[0], []
    if base.channels == 3 and base.page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        notices.append(f"{name} has three grey channels, which are read as red, green and blue")
    if pyramid.planes > 1:
        notices.append(f"{name} has {pyramid.planes} planes, of which the first is read")
    return tuple(notices)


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
    return on_white(slide.read_region((x, y), level.index, (width, height)))


def on_white(rgba: Image.Image) -> Image.Image:
    if rgba.getchannel("A").getextrema()[0] != 255:
        rgba = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba)
    return rgba.convert("RGB")


def fingerprint(header: SlideHeader) -> str:
    """SHA-256 of the size and of evenly spaced spans: hashing gigabytes would warm the cache."""
    digest = hashlib.sha256(str(header.file_bytes).encode())
    last = max(0, header.file_bytes - _FINGERPRINT_SPAN_BYTES)
    with Path(header.path).open("rb", buffering=0) as file:
        for span in range(_FINGERPRINT_SPANS):
            offset = last * span // (_FINGERPRINT_SPANS - 1)
            digest.update(os.pread(file.fileno(), _FINGERPRINT_SPAN_BYTES, offset))
    return digest.hexdigest()
