"""Reading a slide with OpenSlide: through links, and through a few seconds of storage errors."""

import ctypes
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.slides.dicom.series import check_series_readable
from wsiprof.engine.slides.header import WHITE, Ints, Level
from wsiprof.engine.slides.storage import PASSING_ERRORS, persist, read_whole
from wsiprof.inputs.slide_files import MANY_FILES

_PROBE_BYTES = 4096
_errno_address = ctypes.CDLL(None)["__errno_location"]
_errno_address.restype = ctypes.POINTER(ctypes.c_int)

Result = TypeVar("Result")


class SlideHandle(openslide.OpenSlide):
    """Raises `StorageError` for lasting storage errors, and `OpenSlideError` for the file's own.

    One error disables OpenSlide's handle, so this one opens again for the next read. OpenSlide
    leaves out levels that it fails to read, which a `level` that must be there guards against.
    """

    def __init__(self, path: str, level: Level | None = None) -> None:
        self._path, self._level = path, level
        self._cache: openslide.OpenSlideCache | None = None
        self._is_open = False
        self.opened_path = persist(path, partial(_whole_slide, path))
        persist(path, self._open)

    def read_region(
        self, location: tuple[int, int], level: int, size: tuple[int, int]
    ) -> Image.Image:
        read = partial(super().read_region, location, level, size)

        def attempt() -> Image.Image:
            if not self._is_open:
                self._open()
            try:
                return _watched(self.opened_path, read)
            except (OSError, openslide.OpenSlideError):
                self.close()
                raise

        return persist(self._path, attempt)

    def set_cache(self, cache: Any) -> None:
        self._cache = cache
        super().set_cache(cache)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            super().close()

    def _open(self) -> None:
        _watched(self.opened_path, partial(super().__init__, self.opened_path))
        self._is_open = True
        if self._cache is not None:
            super().set_cache(self._cache)
        level, sizes = self._level, dict(enumerate(self.level_dimensions))
        if level and sizes.get(level.index) != level.stored_size:
            self.close()
            check_series_readable(self.opened_path)
            raise OSError(errno.EIO, f"OpenSlide no longer finds its level {level.index}")


def read_rgb(
    slide: openslide.OpenSlide,
    level: Level,
    origin: Ints,
    width: int,
    height: int,
    fill: int = WHITE,
) -> Image.Image:
    """A region at `origin`, in pixels of `level`."""
    if level.openslide_downsample is None:
        x, y = level.to_level0(origin).tolist()
        return filled(slide.read_region((x, y), level.index, (width, height)), fill)
    # OpenSlide divides a position by its own downsample, and would show the padding.
    region, start = Image.new("RGB", (width, height), (fill,) * 3), np.maximum(origin, 0)
    end = np.minimum(np.add(origin, (width, height)), (level.width, level.height))
    across, down = (end - start).tolist()
    if min(across, down) > 0:
        x, y = np.rint(start * level.openslide_downsample).astype(int).tolist()
        part = filled(slide.read_region((x, y), level.index, (across, down)), fill)
        region.paste(part, tuple((start - origin).tolist()))
    return region


def filled(rgba: Image.Image, fill: int = WHITE) -> Image.Image:
    """Black is what other tools get by dropping the alpha, with no blending."""
    if fill == WHITE and rgba.getchannel("A").getextrema()[0] != 255:
        rgba = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba)
    return rgba.convert("RGB")


def detect_vendor(path: str) -> str | None:
    def attempt() -> str | None:
        vendor = _watched(path, partial(openslide.OpenSlide.detect_format, path))
        if vendor is None:
            _probe(path)
        return vendor

    return persist(path, attempt)


def _watched(path: str, call: Callable[[], Result]) -> Result:
    """Raises the `OSError` that OpenSlide met, which it would word as damage or pass over.

    Only C's errno tells. It is each thread's own, and a call that succeeds leaves it alone.
    """
    number = _errno_address()
    number[0] = 0
    try:
        result = call()
    except openslide.OpenSlideError:
        _raise_passing(number[0])
        _probe(path)
        raise
    _raise_passing(number[0])
    return result


def _raise_passing(number: int) -> None:
    if number in PASSING_ERRORS:
        raise OSError(number, os.strerror(number))


def _probe(path: str) -> None:
    """Raises where the file is gone, or its storage returns too little without an error."""
    with Path(path).open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        for offset in (0, status.st_size // 2, max(0, status.st_size - _PROBE_BYTES)):
            read_whole(file.fileno(), _PROBE_BYTES, offset, status)


def _whole_slide(path: str) -> str:
    """OpenSlide looks for a slide's other files beside the name that it is given.

    They usually lie beside a link's target. Stores such as git-annex scatter the targets, and
    keep the links together.
    """
    if not Path(path).is_symlink():
        return path
    target = os.path.realpath(path)
    if not any(name.lower().endswith(MANY_FILES) for name in (path, target)):
        return path
    levels = _count_levels(target)
    return target if levels > 1 or levels >= _count_levels(path) else path


def _count_levels(path: str) -> int:
    with (
        suppress(openslide.OpenSlideError),
        _watched(path, partial(openslide.OpenSlide, path)) as slide,
    ):
        return slide.level_count
    return 0
