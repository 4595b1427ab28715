"""Which of the GPU's decoders a block is for. Torch is imported only to build one."""

from typing import TYPE_CHECKING, NamedTuple

from wsiprof.engine.kernels.codestreams import Decoder, FindKernel, Unsupported
from wsiprof.engine.kernels.jpeg import header as jpeg
from wsiprof.engine.kernels.jpeg2000 import header as jpeg2000
from wsiprof.engine.slides.blocks import BlockFormat

if TYPE_CHECKING:
    import torch

Header = jpeg.Header | jpeg2000.Header
# The kernels count pixels and bytes in 32 bits.
MOST_PIXELS = 1 << 26
# No encoder writes more, and a stream's length decides how much scratch memory it gets.
_MOST_BYTES_A_PIXEL, _HEADER_ROOM = 6, 1 << 14


class Opened(NamedTuple):
    """`body` is what follows the header."""

    header: Header
    body: memoryview


class HeaderReader:
    """For one level's blocks, of this `size`."""

    def __init__(self, stored: BlockFormat, size: tuple[int, int]) -> None:
        self._stored, self._size = stored, size
        self._last: tuple[bytes, Header] | None = None

    def __call__(self, block: memoryview) -> Opened:
        """Raises `Unsupported`."""
        stored, (width, height) = self._stored, self._size
        if stored.codec == "other":
            raise Unsupported("it is neither JPEG nor JPEG 2000")
        if stored.stream_of is None:
            raise Unsupported("it is NDPI, or its blocks are not upright tiles of interleaved RGB")
        if width * height > MOST_PIXELS:
            raise Unsupported("its blocks are too large")
        try:
            stream = stored.stream_of(block)
        except ValueError as error:
            raise Unsupported(str(error)) from None
        if len(stream) > _MOST_BYTES_A_PIXEL * width * height + _HEADER_ROOM:
            raise Unsupported("it is longer than its pixels could need")
        if not (self._last and bytes(stream[: len(self._last[0])]) == self._last[0]):
            header, length = (
                jpeg.read_header(stream, stored.jpeg_tables, stored.ycbcr)
                if stored.codec == "jpeg"
                else jpeg2000.read_header(stream, stored.ycbcr)
            )
            if header.size != self._size:
                raise Unsupported("it does not have a block's size")
            self._last = bytes(stream[:length]), header
        return Opened(self._last[1], stream[len(self._last[0]) :])


def build_decoder(header: Header, device: "torch.device", find: FindKernel) -> Decoder:
    from wsiprof.engine.kernels.jpeg.decoder import JpegKernels
    from wsiprof.engine.kernels.jpeg2000.decoder import Jpeg2000Kernels

    if isinstance(header, jpeg.Header):
        return JpegKernels(header, device, find)
    return Jpeg2000Kernels(header, device, find)
