"""JPEG blocks: which colours a stream holds, and decoding that does not pass over damage."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray

_START = b"\xff\xd8"
_JFIF = b"JFIF\0"
_NOT_JFIF = b"none\0"  # JFIF would overrule the marker for RGB.
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_APP0, _APP14, _FRAMES = 0xE0, 0xEE, (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_PROGRESSIVE = 0xC2  # Where OpenSlide reads to the very end, and forgives nothing.
_BASELINE, _RESTART_INTERVAL, _SCAN = 0xC0, 0xDD, 0xDA
_END = b"\xff\xd9"
_PADDING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


def holds_ycbcr(stream: bytes, tagged: bool, aperio: bool = False) -> bool | None:
    """What the stream says of itself, or else what the TIFF's tag does. None if it is no JPEG.

    Aperio's RGB streams say nothing, and Bio-Formats tags its YCbCr streams as RGB. Some files
    in Aperio's format have a JFIF marker on RGB, so there that marker counts for nothing.
    """
    marked = None
    for kind, body in _segments(stream):
        if kind == _APP0 and body.startswith(_JFIF) and not aperio:
            marked = True
        elif kind == _APP14 and body.startswith(b"Adobe") and marked is None:
            marked = body[11:12] != b"\0"
        elif kind in _FRAMES:
            names, sampling = body[6::3], body[7::3]
            if names == b"RGB":
                return False
            return (tagged or len(set(sampling)) > 1) if marked is None else marked
    return None


def contradicts_tag(stream: bytes, ycbcr: bool) -> bool:
    """Whether `JpegDecoder` would follow the stream's markers, where OpenSlide follows a tag."""
    segments = list(takewhile(lambda segment: segment[0] != _SCAN, _segments(stream)))
    has_jfif = any(kind == _APP0 and body.startswith(_JFIF) for kind, body in segments)
    adobe = [body[11:12] for kind, body in segments if kind == _APP14 and body[:5] == b"Adobe"]
    if not ycbcr:
        return adobe[-1:] not in ([], [b"\0"]) or (has_jfif and _JFIF not in stream[:18])
    is_named_rgb = any(kind in _FRAMES and body[6::3] == b"RGB" for kind, body in segments)
    return not has_jfif and (adobe[-1] == b"\0" if adobe else is_named_rgb)


def false_colour_notice(path: str) -> str:
    return (
        f"{Path(path).name} has a colour tag that its JPEG streams contradict, and is read as"
        " they say; check its colours"
    )


def restart_interval(header: bytes) -> tuple[int, int] | None:
    """Its width and height, if these bytes are just the header of a baseline colour JPEG."""
    segments = list(_segments(header))
    frames = [(kind, body) for kind, body in segments if kind in _FRAMES]
    if len(frames) != 1 or len(header) != len(_START) + sum(4 + len(b) for _, b in segments):
        return None
    (kind, frame), (last, scan) = frames[0], segments[-1]
    if (kind, last, len(frame), frame[:1], scan[:1]) != (_BASELINE, _SCAN, 15, b"\x08", b"\x03"):
        return None
    units, sampling = int.from_bytes(dict(segments).get(_RESTART_INTERVAL, b"")), frame[7::3]
    return 8 * units * max(s >> 4 for s in sampling), 8 * max(s & 15 for s in sampling)


def with_size(header: bytes, width: int, height: int) -> bytes:
    """The same header, for an image of another size."""
    parts = [_START]
    for kind, body in _segments(header):
        if kind in _FRAMES:
            body = body[:1] + height.to_bytes(2) + width.to_bytes(2) + body[5:]
        parts += bytes([0xFF, kind]), (len(body) + 2).to_bytes(2), body
    return b"".join(parts)


def _segments(stream: bytes) -> Iterator[tuple[int, bytes]]:
    at = len(_START)
    while stream.startswith(_START) and at + 4 <= len(stream) and stream[at] == 0xFF:
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        yield stream[at + 1], stream[at + 4 : end]
        at = end


class JpegDecoder:
    """libjpeg only warns of a stream that is cut short or corrupt, and goes on to give grey or
    garbage. imagecodecs drops those warnings. simplejpeg, which is as fast, raises them.
    """

    def __init__(self, tables: bytes | None, ycbcr: bool) -> None:
        self._ycbcr = ycbcr
        # With no marker to say otherwise, libjpeg takes three components for YCbCr.
        marker = b"" if ycbcr else _ADOBE_RGB
        self._head = _START + marker + (tables or b"")[2:-2] if tables or marker else b""
        if not ycbcr:
            self._head = self._head.replace(_JFIF, _NOT_JFIF)

    def decode(
        self, stream: memoryview, out: NDArray[np.uint8], mode: str = "RGB"
    ) -> NDArray[np.uint8]:
        """The image, in the memory of `out`. It may be smaller than that, but no larger."""
        whole: bytes | memoryview = stream
        if self._head:
            whole = self._head + stream[2:]
            if not self._ycbcr and whole.find(_JFIF, 0, len(self._head) + 16) >= 0:
                whole = whole.replace(_JFIF, _NOT_JFIF, 1)
        while True:
            try:
                image: NDArray[np.uint8] = simplejpeg.decode_jpeg(
                    whole, mode, buffer=out, strict=True
                )
            except ValueError as error:
                whole = bytes(whole)
                # An unusual kind, which only libjpeg itself takes.
                if "subsampling" in str(error) and mode == "RGB":
                    return _decode_leniently(whole, out)
                padding, end = _PADDING.search(str(error)), whole.rfind(_END)
                if not padding or end <= int(padding[1]) or _PROGRESSIVE in dict(_segments(whole)):
                    raise
                # Some encoders pad their streams. Without the padding, a sound one decodes cleanly.
                whole = whole[: end - int(padding[1])] + _END
            else:
                return image


def _decode_leniently(whole: bytes, out: NDArray[np.uint8]) -> NDArray[np.uint8]:
    frame = next((body for kind, body in _segments(whole) if kind in _FRAMES), b"")
    height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    if not 0 < height * width * 3 <= out.size:
        raise ValueError(f"it holds {width} x {height} px")
    image = out.reshape(-1)[: height * width * 3].reshape(height, width, 3)
    imagecodecs.jpeg8_decode(whole, outcolorspace="RGB", out=image)
    return image
