"""Reading a JPEG stream's header, and refusing every kind that the kernels do not decode."""

import struct
from dataclasses import dataclass
from functools import lru_cache

from wsiprof.engine.kernels.codestreams import Unsupported, segments
from wsiprof.engine.slides.jpeg import contradicts_tag

_START = b"\xff\xd8"
_FRAMES, _CODES, _SCAN, _STEPS, _RESTARTS, _COMMENT = (0xC0, 0xC1), 0xC4, 0xDA, 0xDB, 0xDD, 0xFE
_APPLICATION, _JFIF, _ADOBE = range(0xE0, 0xF0), 0xE0, 0xEE
_SAMPLINGS = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (2, 1), b"\x22\x11\x11": (2, 2)}
_LEAST_WIDTH = 5  # Below it, libjpeg does not interpolate.
_JFIF_BYTES = 14
LENGTHS = 16


@dataclass(frozen=True)
class Header:
    """Each component has its `steps`, and in `codes` its DC and its AC table, all as stored."""

    size: tuple[int, int]
    sampling: tuple[int, int]
    ycbcr: bool
    restart_mcus: int
    steps: tuple[bytes, ...]
    codes: tuple[bytes, ...]


def read_header(stream: memoryview, tables: bytes | None, ycbcr: bool) -> tuple[Header, int]:
    """With its length. `tables` is a stream of those that all the blocks share."""
    if stream[:2] != _START:
        raise Unsupported("it is not a JPEG stream")
    end = next(end for kind, _, end in segments(stream, 2) if kind == _SCAN)
    return _parse(_START + (tables or b"")[2:-2] + stream[2:end], ycbcr), end


@lru_cache(maxsize=64)
def _parse(header: bytes, ycbcr: bool) -> Header:
    steps: dict[int, bytes] = {}
    codes: dict[int, bytes] = {}
    frame, restart = b"", b"\0\0"
    for kind, start, end in segments(memoryview(header), 2):
        body = header[start:end]
        if kind == _SCAN:
            break
        if kind == _STEPS:
            steps |= _steps(body)
        elif kind == _CODES:
            codes |= _codes(body)
        elif kind == _RESTARTS and len(body) == 2:
            restart = body
        elif kind in _FRAMES and not frame:
            frame = body
        elif _is_odd_label(kind, body):
            raise Unsupported("its JFIF or Adobe marker is damaged")
        elif kind not in _APPLICATION and kind != _COMMENT:
            raise Unsupported("it is not baseline JPEG")
    names = frame[6::3]
    if len(frame) != 15 or (frame[0], frame[5], len(set(names))) != (8, 3, 3):
        raise Unsupported("it does not have three components of 8 bits")
    if (body[:1], body[1:7:2], body[7:]) != (b"\3", names, b"\0\x3f\0") or end != len(header):
        raise Unsupported("its components are not in one scan")
    height, width = struct.unpack_from(">2H", frame, 1)
    if frame[7::3] not in _SAMPLINGS or width < _LEAST_WIDTH:
        raise Unsupported("its components have unusual sampling factors")
    if contradicts_tag(header, ycbcr):
        if not ycbcr:
            raise Unsupported("its markers contradict its colour tag")
        ycbcr = False  # The CPU's decoder follows the markers too.
    try:
        own_steps = tuple(steps[number] for number in frame[8::3])
        own_codes = tuple(codes[n] for both in body[2:7:2] for n in (both >> 4, 16 + (both & 15)))
    except KeyError:
        raise Unsupported("it lacks a table") from None
    if any(both >= 0x40 for both in body[2:7:2]):
        raise Unsupported("it lacks a table")
    sampling = _SAMPLINGS[frame[7::3]]
    return Header((width, height), sampling, ycbcr, int.from_bytes(restart), own_steps, own_codes)


def _is_odd_label(kind: int, body: bytes) -> bool:
    """A version or a colour transform that libjpeg does not know fails the block on the CPU."""
    if kind == _JFIF and body.startswith(b"JFIF\0"):
        return body[5:6] != b"\1" or len(body) < _JFIF_BYTES
    return kind == _ADOBE and body.startswith(b"Adobe") and body[11:12] not in (b"\0", b"\1")


def _steps(body: bytes) -> dict[int, bytes]:
    if len(body) % 65 or max(body[::65], default=0) > 3:
        raise Unsupported("its quantisation steps do not have 8 bits")
    return {body[at]: body[at + 1 : at + 65] for at in range(0, len(body), 65)}


def _codes(body: bytes) -> dict[int, bytes]:
    found = {}
    while body:
        kind, counts = body[0], body[1 : 1 + LENGTHS]
        table, body = body[1 : 1 + LENGTHS + sum(counts)], body[1 + LENGTHS + sum(counts) :]
        # The code of all ones must stay free, or the padding before a marker could be taken for it.
        used = sum(count << LENGTHS - length for length, count in enumerate(counts, 1))
        is_whole = len(table) == LENGTHS + sum(counts) <= LENGTHS + 256
        largest = 255 if kind >= 16 else 15
        if (
            kind & ~0x13
            or not is_whole
            or used >> LENGTHS
            or max(table[LENGTHS:] + b"\0") > largest
        ):
            raise Unsupported("a Huffman table is damaged")
        found[kind] = table
    return found
