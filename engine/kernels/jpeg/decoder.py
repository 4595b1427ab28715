"""Launching the JPEG kernels."""

import numpy as np
import torch
from numpy.typing import NDArray

from wsiprof.engine.kernels.codestreams import Decoded, FindKernel, kernels_beside
from wsiprof.engine.kernels.jpeg.header import LENGTHS, Header
from wsiprof.engine.kernels.nvrtc import upload
from wsiprof.engine.slides.header import Ints

# Long enough for the codes to fall into step, and short enough to keep the whole GPU at work.
_PIECE_BYTES = 256
_ROUNDS = 8
_QUICK_BITS = 10
# Places in a unit, by diagonal. The diagonals are walked up and down in turn.
_ZIGZAG = sorted(range(64), key=lambda n: (d := n // 8 + n % 8, n // 8 if d % 2 else n % 8))


class JpegKernels:
    def __init__(self, header: Header, device: torch.device, find: FindKernel) -> None:
        self._guess, self._mend, self._write = kernels_beside(
            __file__,
            find,
            "huffman",
            "guess",
            "mend",
            "write_coefficients",
            PIECE_BYTES=_PIECE_BYTES,
        )
        self._transform, self._colour = kernels_beside(
            __file__, find, "pixels", "transform", "colour"
        )
        self._size, (across, down) = header.size, header.sampling
        mcus = -(-header.size[0] // (8 * across)), -(-header.size[1] // (8 * down))
        in_mcu = across * down + 2
        self._units = mcus[0] * mcus[1] * in_mcu
        self._plane_bytes = mcus[0] * mcus[1] * across * down * 64
        period = 1 if header.codes == header.codes[:2] * 3 else in_mcu
        steps = np.array([list(each) for each in header.steps])[:, np.argsort(_ZIGZAG)]
        frame = [*header.size, across, down, header.ycbcr, *mcus, in_mcu, self._units]
        frame += header.restart_mcus * in_mcu, period, *_ZIGZAG, *steps.ravel()
        self._frame = torch.from_numpy(np.array(frame, np.int32)).to(device)
        self._codes = torch.from_numpy(np.stack([_lookup(c) for c in header.codes])).to(device)

    def __call__(self, data: torch.Tensor, spans: Ints) -> Decoded:
        images, (width, height) = len(spans), self._size
        units = images * self._units
        refused = data.new_zeros(images)
        coefficients, differences = self._read_coefficients(data, spans, refused)
        planes = data.new_empty(images * 3 * self._plane_bytes)
        totals = differences.cumsum(0)
        self._transform(
            units, self._frame, coefficients, totals, images, planes, refused, threads=128
        )
        del coefficients
        pixels = data.new_empty((images, height, width, 3))
        self._colour(images * height * width, self._frame, planes, images, pixels)
        return Decoded(pixels, refused)

    def _read_coefficients(
        self, data: torch.Tensor, spans: Ints, refused: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The AC coefficients by unit, and the DC differences after a leading 0."""
        images, pieces = len(spans), int(spans[:, 1].max()) // _PIECE_BYTES + 1
        given = self._frame, self._codes, data, upload(spans, data.device), images, pieces
        starts, ended, ends, counts = data.new_empty((4, images, pieces), dtype=torch.int32)
        for turn in range(_ROUNDS):
            self._guess(images * pieces, *given, turn, starts, ended, ends, counts, threads=128)
            ended, ends = ends, ended
        self._mend(images, *given, starts, ended, counts, refused, threads=8)
        totals = counts.cumsum(1, dtype=torch.int32)
        coefficients = data.new_zeros((images * self._units, 64), dtype=torch.int16)
        differences = data.new_zeros(1 + images * self._units, dtype=torch.int32)
        outputs = coefficients, differences[1:], refused
        self._write(images * pieces, *given, starts, totals, *outputs, threads=128)
        return coefficients, differences


def _lookup(table: bytes) -> NDArray[np.int16]:
    """A Huffman table as `Codes` in huffman.cu. Codes count upwards, from the shortest."""
    stored = np.frombuffer(table, np.uint8).astype(np.int32)
    lengths = np.repeat(np.arange(1, LENGTHS + 1), stored[:LENGTHS])
    entries = np.repeat(lengths << 8 | stored[LENGTHS:], 1 << LENGTHS - lengths)
    entries = np.pad(entries, (0, (1 << LENGTHS) - len(entries))).astype(np.int16)
    quick = entries[:: 1 << LENGTHS - _QUICK_BITS]
    return np.concatenate([quick * (quick >> 8 <= _QUICK_BITS), entries])
