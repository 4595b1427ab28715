"""Launching the JPEG 2000 kernels."""

from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsiprof.engine.kernels.codestreams import Decoded, FindKernel, kernels_beside
from wsiprof.engine.kernels.jpeg2000.header import Header
from wsiprof.engine.kernels.jpeg2000.layout import Layout
from wsiprof.engine.kernels.nvrtc import upload
from wsiprof.engine.slides.header import Ints

_THREADS = 64
_CODED_FIELDS = 5


class Jpeg2000Kernels:
    def __init__(self, header: Header, device: torch.device, find: FindKernel) -> None:
        stage = partial(kernels_beside, __file__, find)
        self._read_packets, self._gather = stage("packets", "read_packets", "gather")
        self._decode, self._dequantise = stage(
            "bitplanes", "decode_bitplanes", "dequantise", THREADS=_THREADS
        )
        (self._synthesise,) = stage("wavelet", "synthesise")
        (self._colour,) = stage("colour", "colour")
        self._header, self._layout = header, (layout := Layout(header))

        def table(rows: ArrayLike) -> torch.Tensor:
            return torch.from_numpy(np.array(rows, np.int32)).to(device)

        self._packets, self._groups = table(layout.packets), table(layout.groups)
        self._blocks, self._regions = table(layout.code_blocks), table(layout.resolutions)
        sizes = [block[2:4] for block in layout.code_blocks]
        work = [
            width * height * planes for _, _, width, height, _, planes, *_ in layout.code_blocks
        ]
        self._by_work = table(np.argsort(np.negative(work), kind="stable"))
        self._strips = table(
            [
                (number, left, top)
                for number, (width, height) in enumerate(sizes)
                for top in range(0, height, 4)
                for left in range(0, width, 8)
            ]
        )
        self._offsets: torch.Tensor | int = 0
        if header.ycbcr:
            self._offsets = torch.from_numpy(_ycbcr_offsets(header.sampling != (1, 1))).to(device)

    def __call__(self, data: torch.Tensor, spans: Ints) -> Decoded:
        header, images = self._header, len(spans)
        refused = data.new_empty(images)
        planes = self._read_coefficients(*self._read_words(data, spans, refused))
        self._undo_wavelet(planes)
        pixels = data.new_empty((images, *header.size[::-1], 3))
        halves = (step - 1 for step in header.sampling)
        kind = header.mixes_colours, header.reversible, self._offsets
        given = planes, self._layout.samples, images, self._regions[-1]
        self._colour(pixels.numel() // 3, *given, *halves, *kind, pixels)
        return Decoded(pixels, refused)

    def _read_words(
        self, data: torch.Tensor, spans: Ints, refused: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A `Coded` for each code-block and image, and the words that these point into."""
        header, images, blocks = self._header, len(spans), len(self._blocks)
        room = spans[:, 1] // 3 + blocks + 1
        streams = data, upload(np.column_stack([spans, room.cumsum() - room]), data.device), images
        coded = data.new_zeros((blocks, images, _CODED_FIELDS), dtype=torch.int32)
        parts = coded.new_zeros((blocks, images, header.layers, 2))
        nodes, words = data.new_zeros((images, self._layout.nodes)), coded.new_empty(room.sum())
        tables = self._packets, len(self._packets), self._groups, self._blocks, blocks
        style = header.layers, header.has_sop, header.has_eph
        outputs = nodes, self._layout.nodes, coded, parts, refused
        # Each image takes a path of its own, so few should share a warp.
        self._read_packets(images, *streams, *tables, *style, *outputs, threads=2)
        self._gather(blocks * images, *streams, blocks, header.layers, coded, parts, words, refused)
        return coded, words

    def _read_coefficients(self, coded: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        layout, (blocks, images, _) = self._layout, coded.shape
        passes, lengths = coded[..., 0], coded[..., 1]
        ranked = torch.add(lengths, passes, alpha=1 << 20).argsort(descending=True)
        states = coded.new_zeros(layout.columns * images)
        digits = coded.new_empty(layout.digits * images, dtype=torch.uint8)
        given = self._blocks, self._by_work, blocks, ranked, images, coded
        self._decode(blocks * images, *given, words, states, digits, threads=_THREADS)
        planes = coded.new_empty((images, layout.samples), dtype=torch.float32)
        given = self._blocks, self._strips, len(self._strips), ranked, images, coded
        outputs = self._header.reversible, planes, layout.samples
        self._dequantise(len(self._strips) * images, *given, states, digits, *outputs)
        return planes

    def _undo_wavelet(self, planes: torch.Tensor) -> None:
        between, (images, samples) = torch.empty_like(planes), planes.shape
        for number, ((_, _, width, height), *_) in enumerate(self._layout.resolutions[1:], 1):
            given = samples, images, self._regions[number]
            for is_vertical, buffers in enumerate([(planes, between), (between, planes)]):
                runs = width * -(-height // 8) if is_vertical else height * -(-width // 8)
                kind = runs, is_vertical, self._header.reversible
                self._synthesise(images * 3 * runs, *buffers, *given, *kind)


def _ycbcr_offsets(subsampled: bool) -> NDArray[np.int16]:
    """As on the CPU, where imagecodecs converts subsampled blocks and Pillow the others."""
    cb, cr = np.indices((256, 256))
    if subsampled:
        cb, cr = cb - 128, cr - 128
        offsets = np.dstack([1.402 * cr, -(0.344 * cb + 0.714 * cr), 1.772 * cb])
    else:
        # Black shows the offsets that are positive, and white those that are negative.
        ends = (np.dstack([np.full_like(cb, y), cb, cr]).astype(np.uint8) for y in (0, 255))
        images = (Image.frombytes("YCbCr", (256, 256), each.tobytes()) for each in ends)
        black, white = (np.asarray(image.convert("RGB"), np.float64) for image in images)
        offsets = black + white - 255
    return offsets.astype(np.int16)
