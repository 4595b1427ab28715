"""Opening a slide: its header, its blocks and its fingerprint, whatever its format."""

import hashlib
from dataclasses import replace
from pathlib import Path

from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.formats import FORMATS
from wsiprof.engine.slides.header import (
    Level,
    SlideHeader,
    check_level,
)
from wsiprof.engine.slides.scale import is_stretched
from wsiprof.engine.slides.storage import SteadyFile, persist
from wsiprof.errors import InputError, first_line
from wsiprof.inputs.folder_search import is_zarr_image
from wsiprof.inputs.slide_names import unread_format

# Scanners' two spacings differ by a fraction of a percent.
_SQUARE_TOLERANCE = 0.02
_FINGERPRINT_SPANS = 16
_FINGERPRINT_SPAN_BYTES = 1 << 16


def read_header(path: str) -> SlideHeader:
    """Check that `path` is a whole slide that a reader can serve, and describe it."""
    if problem := unread_format(".ome.zarr" if is_zarr_image(path) else path):
        raise InputError(f"{path} is {problem}")
    try:
        file_bytes = persist(path, Path(path).stat).st_size
        header = _describe(path, file_bytes)
    except EOFError:
        raise InputError(
            f"{path} is truncated at {file_bytes:,} bytes; copy the slide again"
        ) from None
    except OSError as error:
        raise InputError(f"cannot open slide {path}: {first_line(error)}; check the path") from None
    for level in header.levels:
        check_level(path, (level.width, level.height), level.block)
    return header


def block_index(header: SlideHeader, level: Level) -> BlockIndex:
    """Raises `UnsupportedLayoutError` for a level that only OpenSlide reads."""
    return FORMATS[header.format].block_index(header, level)


def _describe(path: str, file_bytes: int) -> SlideHeader:
    name, header = next(
        (name, header)
        for name, each in FORMATS.items()
        if (header := each.describe(path, file_bytes))
    )
    notices = header.notices
    if is_stretched(header, _SQUARE_TOLERANCE):
        notices += (
            f"{header.name} has {header.stated_mpp:.4g} µm/px along x and {header.stated_mpp_y:.4g}"
            " along y; its pixels are taken as square, so its tiles are stretched; resample it to"
            " change that",
        )
    return replace(header, format=name, notices=notices)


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
