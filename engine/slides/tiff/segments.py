"""Decoding every kind of block but the plain JPEG tile, and making its pixels RGB."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from wsiprof.engine.slides.block_file import Stream
from wsiprof.engine.slides.header import WHITE, Ints, Pixels
from wsiprof.engine.slides.jpeg import JpegDecoder
from wsiprof.engine.slides.openslide_handle import filled
from wsiprof.engine.slides.tiff.layout import (
    JPEG,
    JPEG2000,
    RAW,
    Layout,
    as_stored,
    displayed,
    palette_of,
)
from wsiprof.engine.slides.tiff.pages import page_at, steady_tiff

_CODESTREAM = b"\xff\x4f\xff\x51"
_SECOND_COMPONENT_STEP = 46  # Its place in a JPEG 2000 codestream's header.


@dataclass(frozen=True)
class TiffSegments:
    """A level's pages, by their places in the file, from which a worker learns the rest."""

    page_offsets: tuple[int, ...]
    orientation: int
    ycbcr: bool

    def open(self, path: str) -> "SegmentDecoder":
        return SegmentDecoder(path, self)


class SegmentDecoder:
    def __init__(self, path: str, stored: TiffSegments) -> None:
        self._ycbcr = stored.ycbcr
        with ExitStack() as stack:
            file = stack.enter_context(steady_tiff(path))
            pages = [page_at(file, offset) for offset in stored.page_offsets]
            self._layout = layout = Layout(pages, stored.orientation)
            self._palette = _palette(layout)
            self._closing = stack.pop_all()
        self._samples = layout.channels // layout.planes
        self._jpegs = [
            JpegDecoder(page.jpegtables, stored.ycbcr or self._samples == 1) for page in pages
        ]
        rows, columns = -(-layout.grid[0] // layout.stacked), layout.grid[1]
        places = np.broadcast_arrays(np.arange(rows)[:, None], np.arange(columns))
        self._rows, self._columns = (displayed(each, layout.orientation) for each in places)
        self.one_a_block = layout.planes == layout.stacked == 1

    def close(self) -> None:
        self._closing.close()

    def ranges(self, column: int, row: int) -> Ints:
        """The offset and byte count of each of a block's segments, strip by strip."""
        first = self._rows[row, column] * self._layout.stacked
        strips = slice(first, first + self._layout.stacked)
        return self._layout.ranges[:, :, strips, self._columns[row, column]].T.reshape(-1, 2)

    def decode(
        self, streams: Sequence[Stream | None], column: int, row: int, out: Pixels, fill: int
    ) -> None:
        """`streams` are in the order of `ranges`, with None for a segment that has no data."""
        layout, planes = self._layout, self._layout.planes
        column, row = int(self._columns[row, column]), int(self._rows[row, column])
        (width, height), first = layout.segment, row * layout.stacked
        block = as_stored(out, layout.orientation)
        right = min(width, layout.page.imagewidth - column * width)
        bottom = min(len(block), layout.page.imagelength - first * height)
        block[bottom:], block[:, right:] = fill, fill
        visible = block[:bottom, :right]
        for strip in range(len(streams) // planes):
            target = visible[strip * height : (strip + 1) * height]
            number = (first + strip) * layout.grid[1] + column
            own = streams[strip * planes : (strip + 1) * planes]
            if not any(own):
                target[:] = fill
                continue
            parts = [self._segment(s, plane, number, target) for plane, s in enumerate(own)]
            samples = parts[0] if planes == 1 else np.concatenate(parts, axis=2)
            target[:] = self._to_rgb(samples, fill)

    def _segment(self, stream: Stream | None, plane: int, number: int, target: Pixels) -> Pixels:
        """Rows, columns and samples, cut to the size of `target`."""
        if isinstance(stream, OSError):
            raise stream
        if stream is None:
            raise ValueError("one of its channels has no data")
        layout, (width, height) = self._layout, self._layout.segment
        own_page = plane if len(layout.pages) > 1 else 0
        page = layout.pages[own_page]
        samples: Any
        if page.compression == JPEG and self._samples in (1, 3):
            scratch = np.empty((height, width, 3), np.uint8)
            samples = self._jpegs[own_page].decode(stream, scratch)[..., : self._samples]
        elif page.compression == RAW and page.bitspersample == 8 and not page.is_tiled:
            samples = np.frombuffer(stream, np.uint8, len(target) * width * self._samples)
            samples = samples.reshape(-1, width, self._samples)
        else:
            samples = page.decode(bytes(stream), number, jpegtables=page.jpegtables)[0]
            samples = samples[0].view(np.uint8)
            if page.compression in JPEG2000 and self._ycbcr and _left_as_ycbcr(stream):
                samples = np.asarray(_image("YCbCr", samples).convert("RGB"))
        cut: Pixels = samples[: len(target), : target.shape[1]]
        if cut.shape != (*target.shape[:2], self._samples):
            raise ValueError("it holds too few pixels")
        return cut

    def _to_rgb(self, samples: Pixels, fill: int) -> Pixels:
        if self._palette is not None:
            return self._palette.take(samples[..., 0], axis=0)
        if not self._layout.has_alpha:
            return samples
        if self._layout.has_unspecified_sample or samples[..., -1].min() == WHITE:
            return samples[..., :-1]
        rgba = samples if samples.shape[2] == 4 else samples[..., [0, 0, 0, 1]]
        straight = self._layout.page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
        # OpenSlide multiplies by alpha and divides again, and this rounds as that does.
        image = _image("RGBA", rgba).convert("RGBa") if straight else _image("RGBa", rgba)
        return np.asarray(filled(image.convert("RGBA"), fill))


def _image(mode: str, samples: Pixels) -> Image.Image:
    return Image.frombytes(mode, (samples.shape[1], samples.shape[0]), samples.tobytes())


def _left_as_ycbcr(stream: memoryview) -> bool:
    """imagecodecs makes RGB only of a JP2 file, or where the chroma is subsampled."""
    return stream[:4] == _CODESTREAM and stream[_SECOND_COMPONENT_STEP] == 1


def _palette(layout: Layout) -> NDArray[np.uint8] | None:
    """The colour of each value of a single channel."""
    page = layout.page
    if layout.channels > 1:
        return None
    if (colours := palette_of(page)) is not None:
        return colours
    greys = np.linspace(0, WHITE, 1 << page.bitspersample).round().astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        greys = greys[::-1]
    return np.stack([greys] * 3, axis=1)
