"""`--apply reader=blocks`: a script's `OpenSlide.read_region`, from a cache of decoded blocks.

It gives OpenSlide's very bytes or nothing. That holds for plain JPEG tiles at whole pixels, as
long as both use the same kind of libjpeg, so each process compares its first reads.
"""

import operator
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openslide
from PIL import Image

from wsiprof.engine.readers.blocks import decode_buffer
from wsiprof.engine.slides.blocks import UnsupportedLayoutError
from wsiprof.engine.slides.header import PLAIN_TIFF_VENDORS, Pixels
from wsiprof.engine.slides.jpeg import JpegDecoder
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.engine.slides.storage import SteadyFile
from wsiprof.errors import InputError

# OpenSlide paints a larger region in pieces, whose corners it rounds.
_MOST_PIXELS_A_SIDE = 4096
# Any two decoders agree on bare glass, so reads are compared until one has this much contrast.
_DETAIL, _MOST_COMPARED = 8.0, 64
_OPEN_LEVELS = 64
Original = Callable[..., Image.Image]


class LeftToOpenSlide(Exception):
    """With the reason, if the user should hear of it."""


class _Blocks:
    """Those that were used last, of all the slides of a process."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[object, Pixels] = OrderedDict()
        self._bytes = 0
        self._unlock()
        os.register_at_fork(after_in_child=self._unlock)

    def _unlock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: object) -> Pixels | None:
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
            return self._blocks.get(key)

    def put(self, key: object, block: Pixels, capacity: int) -> None:
        with self._lock:
            self._bytes += 0 if key in self._blocks else block.nbytes
            self._blocks[key] = block
            while self._bytes > capacity and len(self._blocks) > 1:
                self._bytes -= self._blocks.popitem(last=False)[1].nbytes


_BLOCKS = _Blocks()


class _Level:
    """`refusal` is why it is not served, once that is known."""

    def __init__(self, path: str, number: int) -> None:
        self.refusal: str | None = None
        self._compared, self._key = 0, object()
        try:
            self._open(path, number)
        except UnsupportedLayoutError as error:
            self.refusal = str(error)
        except (InputError, OSError):
            self.refusal = "wsiprof cannot read the slide"

    def _open(self, path: str, number: int) -> None:
        header = read_header(path)
        if header.vendor not in PLAIN_TIFF_VENDORS or header.corrected:
            raise UnsupportedLayoutError("the slide is not an SVS or a plain tiled TIFF")
        level = header.level(number)
        self._index = block_index(header, level)
        stored = self._index.format
        if not stored.is_plain_jpeg or level.block is None:
            raise UnsupportedLayoutError("the slide's blocks are not plain JPEG")
        self._size, self._block = (level.width, level.height), level.block
        self._jpeg, self._path = JpegDecoder(stored.jpeg_tables, stored.ycbcr), path

    def read(self, left: int, top: int, width: int, height: int, capacity: int) -> Pixels:
        """RGBA, and transparent past the slide's edges."""
        right, bottom = min(left + width, self._size[0]), min(top + height, self._size[1])
        is_inside = (right, bottom) == (left + width, top + height)
        region = (np.empty if is_inside else np.zeros)((height, width, 4), np.uint8)
        across, down = self._block
        for y in range(top // down * down, bottom if top < bottom else 0, down):
            for x in range(left // across * across, right if left < right else 0, across):
                x0, y0 = max(x, left), max(y, top)
                x1, y1 = min(x + across, right), min(y + down, bottom)
                block = self._decoded(x // across, y // down, capacity)
                part = block[y0 - y : y1 - y, x0 - x : x1 - x]
                region[y0 - top : y1 - top, x0 - left : x1 - left] = part
        return region

    def _decoded(self, column: int, row: int, capacity: int) -> Pixels:
        if (block := _BLOCKS.get(key := (self._key, column, row))) is not None:
            return block
        offset, count = self._index.offsets[row, column], self._index.counts[row, column]
        if not count:
            raise LeftToOpenSlide("the slide has blocks with no data")
        block = decode_buffer((*self._block[::-1], 4))
        try:
            # As in OpenSlide, so that a slide that the script deletes gives its room back.
            with SteadyFile(self._path) as file:
                stream = memoryview(file.read_at(int(offset), int(count)))
            is_whole = self._jpeg.decode(stream, block, "RGBA").shape == block.shape
        except (ValueError, OSError, InputError):
            is_whole = False
        if not is_whole:
            raise LeftToOpenSlide("wsiprof cannot decode some blocks")
        _BLOCKS.put(key, block, capacity)
        return block

    def check(self, region: Pixels, theirs: Callable[[], Image.Image]) -> None:
        if self._compared >= _MOST_COMPARED:
            return
        if theirs().tobytes() != region.tobytes():
            self.refusal = "the job's OpenSlide decodes this slide a little differently"
            raise LeftToOpenSlide(self.refusal)
        has_detail = region[..., 3].all() and region[..., 1].std() >= _DETAIL
        self._compared += _MOST_COMPARED if has_detail else 1


@lru_cache(_OPEN_LEVELS)
def _level(path: str, stamp: tuple[int, int], number: int) -> _Level:
    """Shared between handles, since some scripts open the slide for each tile."""
    return _Level(path, number)


class ServedSlide:
    """One of the script's handles. Its blocks are kept in up to `capacity` bytes."""

    def __init__(self, slide: openslide.OpenSlide, path: str, capacity: int) -> None:
        status = Path(path).stat()
        self._slide = weakref.proxy(slide)
        self._file = str(Path(path).absolute()), (status.st_size, status.st_mtime_ns)
        self._downsamples, self.capacity = slide.level_downsamples, capacity

    def read(self, original: Original, *args: Any, **kwargs: Any) -> Image.Image:
        """It takes `read_region`'s arguments. Any error in them is OpenSlide's to raise."""
        try:
            x, y, number, width, height = _whole_numbers(*args, **kwargs)
            downsample = self._downsamples[number]
            _ = self._slide.level_count  # Which fails once the handle is closed or spoilt.
        except Exception:
            raise LeftToOpenSlide from None
        if min(x, y, number, width - 1, height - 1) < 0 or max(width, height) > _MOST_PIXELS_A_SIDE:
            raise LeftToOpenSlide
        if not downsample.is_integer() or x % downsample or y % downsample:
            raise LeftToOpenSlide("they lie between the pixels of their level, and are resampled")
        if (level := _level(*self._file, number)).refusal:
            raise LeftToOpenSlide(level.refusal)
        step = int(downsample)
        region = level.read(x // step, y // step, width, height, self.capacity)
        try:
            level.check(region, lambda: original(*args, **kwargs))
        except openslide.OpenSlideError:
            raise LeftToOpenSlide from None
        image = Image.frombuffer("RGBA", (width, height), region, "raw", "RGBA", 0, 1)
        if (profile := getattr(self._slide, "_profile", None)) is not None:
            image.info["icc_profile"] = profile
        return image


def _whole_numbers(location: Sequence[int], level: int, size: Sequence[int]) -> list[int]:
    return [*map(operator.index, (location[0], location[1], level, size[0], size[1]))]
