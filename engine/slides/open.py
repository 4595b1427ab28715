"""Opening a slide: its header, its fingerprint, and its pixels as OpenSlide gives them."""

import hashlib
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.slides.header import (
    Ints,
    Level,
    SlideHeader,
    check_level,
)
from wsiprof.engine.slides.storage import SteadyFile, persist
from wsiprof.engine.slides.tiff.describe import describe_slide
from wsiprof.errors import InputError, first_line
from wsiprof.inputs.folder_search import is_zarr_image
from wsiprof.inputs.slide_names import unread_format

_FINGERPRINT_SPANS = 16
_FINGERPRINT_SPAN_BYTES = 1 << 16


def read_header(path: str) -> SlideHeader:
    """Check that `path` is a whole slide that a reader can serve, and describe it."""
    if problem := unread_format(".ome.zarr" if is_zarr_image(path) else path):
        raise InputError(f"{path} is {problem}")
    try:
        file_bytes = persist(path, Path(path).stat).st_size
        header = describe_slide(path, file_bytes)
    except EOFError:
        raise InputError(
            f"{path} is truncated at {file_bytes:,} bytes; copy the slide again"
        ) from None
    except OSError as error:
        raise InputError(f"cannot open slide {path}: {first_line(error)}; check the path") from None
    for level in header.levels:
        check_level(path, (level.width, level.height), level.block)
    return header


def read_rgb(
    slide: openslide.OpenSlide, level: Level, origin: Ints, width: int, height: int
) -> Image.Image:
    """A region at `origin`, in pixels of `level`, with unscanned areas white."""
    if level.openslide_downsample is None:
        x, y = level.to_level0(origin).tolist()
        return on_white(slide.read_region((x, y), level.index, (width, height)))
    # OpenSlide divides a position by its own downsample, and would show the padding.
    region, start = Image.new("RGB", (width, height), "white"), np.maximum(origin, 0)
    end = np.minimum(np.add(origin, (width, height)), (level.width, level.height))
    across, down = (end - start).tolist()
    if min(across, down) > 0:
        x, y = np.rint(start * level.openslide_downsample).astype(int).tolist()
        part = on_white(slide.read_region((x, y), level.index, (across, down)))
        region.paste(part, tuple((start - origin).tolist()))
    return region


def on_white(rgba: Image.Image) -> Image.Image:
    if rgba.getchannel("A").getextrema()[0] != 255:
        rgba = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba)
    return rgba.convert("RGB")


def fingerprint(header: SlideHeader) -> str:
    return file_fingerprint(header.path, header.file_bytes)


def file_fingerprint(path: str, file_bytes: int) -> str:
    """SHA-256 of the size and of evenly spaced spans: hashing gigabytes would warm the cache."""
    digest = hashlib.sha256(str(file_bytes).encode())
    last = max(0, file_bytes - _FINGERPRINT_SPAN_BYTES)
    with SteadyFile(path) as file:
        for span in range(_FINGERPRINT_SPANS):
            offset = last * span // (_FINGERPRINT_SPANS - 1)
            digest.update(file.read_at(offset, _FINGERPRINT_SPAN_BYTES))
    return digest.hexdigest()
