"""Decoding one frame of a DICOM level."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import imagecodecs
import numpy as np

from wsiprof.engine.slides.block_file import Stream
from wsiprof.engine.slides.blocks import Codec
from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.engine.slides.jpeg import JpegDecoder

ITEM, ITEM_TAG = struct.Struct("<4sI"), b"\xfe\xff\x00\xe0"
# A codestream's start, its size and origin, and its components: three of 8 bits, not subsampled.
_CODESTREAM_HEAD = struct.Struct(">4s4x4I16x11s")
_CODESTREAM, _FULL_RGB = b"\xff\x4f\xff\x51", b"\0\3" + b"\7\1\1" * 3


@dataclass(frozen=True)
class Frames:
    """A codec of "other" is uncompressed."""

    codec: Codec
    ycbcr: bool

    def open(self, path: str) -> "FrameDecoder":
        return FrameDecoder(self)


class FrameDecoder:
    """A frame's range has its items' headers, since only they tell whether it is in fragments."""

    one_a_block = True

    def __init__(self, stored: Frames) -> None:
        self._codec, self._jpeg = stored.codec, JpegDecoder(None, stored.ycbcr)

    def close(self) -> None:
        pass

    def ranges(self, column: int, row: int) -> Ints:
        raise NotImplementedError("the index has each frame's range")

    def decode(
        self, streams: Sequence[Stream | None], column: int, row: int, out: Pixels, fill: int
    ) -> None:
        (stream,) = streams
        assert isinstance(stream, memoryview)
        if self._codec == "other":
            out[:] = np.frombuffer(stream, np.uint8).reshape(out.shape)
        elif self._codec == "jpeg":
            if (shape := self._jpeg.decode(unwrapped(stream), out).shape) != out.shape:
                raise ValueError(f"it holds {shape[1]} x {shape[0]} px")
        else:
            codestream = unwrapped(stream)
            # Checked first, as the decoder takes whatever memory the stream asks for.
            if codestream_size(codestream) != (out.shape[1], out.shape[0]):
                raise ValueError("it is not an RGB codestream of a frame's size")
            imagecodecs.jpeg2k_decode(bytes(codestream), out=out)


def unwrapped(items: bytes | memoryview, partial: bool = False) -> memoryview:
    """A frame's fragments, joined. Unless `partial`, they must fill `items` exactly."""
    view, at, fragments = memoryview(items), 0, []
    while at + ITEM.size <= len(view):
        tag, length = ITEM.unpack_from(view, at)
        if tag != ITEM_TAG:
            break
        at += ITEM.size + length
        fragments.append(view[at - length : at])
    if at != len(view) and not partial:
        raise ValueError("its item's header is damaged")
    return fragments[0] if len(fragments) == 1 else memoryview(b"".join(fragments))


def codestream_size(stream: memoryview) -> tuple[int, int] | None:
    """None unless it is a bare JPEG 2000 codestream of three full channels."""
    if len(stream) < _CODESTREAM_HEAD.size:
        return None
    start, right, bottom, left, top, components = _CODESTREAM_HEAD.unpack_from(stream)
    return (right - left, bottom - top) if (start, components) == (_CODESTREAM, _FULL_RGB) else None
