"""Reading a codestream's main header (A.5, A.6), and refusing what the kernels do not decode."""

import struct
from dataclasses import dataclass
from functools import lru_cache

from wsiprof.engine.kernels.codestreams import Unsupported, segments

_START = b"\xff\x4f\xff\x51"
_SIZ, _COD, _QCD, _QCC, _SOT = 0x51, 0x52, 0x5C, 0x5D, 0x90
_IGNORED = (0x55, 0x57, 0x63, 0x64)  # Lengths of tile-parts and of packets, offsets, comments.
_SIZES, _CODING = struct.Struct(">H8IH9s"), struct.Struct(">BBH6B")
# Each component's precision, and its steps across and down.
_SAMPLINGS = {b"\7\1\1" + bytes([7, *steps]) * 2: steps for steps in ((1, 1), (2, 1), (2, 2))}
_LATER_PARTS = 0xC000
_MOST_LEVELS = 12
# Coefficients are kept as floats, in which sums of whole numbers are exact up to 24 bits.
_MOST_PLANES = 21
# So that a header cannot ask for tables far larger than its picture.
_MOST_PACKETS, _MOST_LAYERS = 1 << 16, 64


@dataclass(frozen=True)
class Header:
    """Sizes of code-blocks and of each resolution's precincts are exponents of 2.

    `bands` has, for each component and subband, the number of bit-planes and the step. The step
    leaves out the subband's gain, which the inverse wavelet supplies. `ycbcr` is whether the
    components hold it once the codestream's own colour transform, if any, is undone.
    """

    size: tuple[int, int]
    sampling: tuple[int, int]
    ycbcr: bool
    order: int
    layers: int
    has_sop: bool
    has_eph: bool
    mixes_colours: bool
    reversible: bool
    code_block: tuple[int, int]
    precincts: tuple[tuple[int, int], ...]
    bands: tuple[tuple[tuple[int, float], ...], ...]


def read_header(stream: memoryview, ycbcr: bool) -> tuple[Header, int]:
    """With its length."""
    if stream[:4] != _START:
        raise Unsupported("it is not a bare JPEG 2000 codestream")
    kept = []
    for kind, start, end in segments(stream, 2):
        if kind == _SOT:
            break
        if kind not in _IGNORED:
            kept.append((kind, bytes(stream[start:end])))
    return _parse(tuple(kept), ycbcr), start - 4


@lru_cache(maxsize=64)
def _parse(kept: tuple[tuple[int, bytes], ...], ycbcr: bool) -> Header:
    own_steps = [body for kind, body in kept if kind == _QCC]
    if sorted(kind for kind, _ in kept if kind != _QCC) != [_SIZ, _COD, _QCD]:
        raise Unsupported("it is HTJ2K, or has a rare marker such as COC, POC, PPM or RGN")
    bodies = dict(kept)
    if len(bodies[_SIZ]) != _SIZES.size or len(bodies[_COD]) < _CODING.size:
        raise Unsupported("it does not have three components")
    parts, width, height, left, top, *tile, count, components = _SIZES.unpack(bodies[_SIZ])
    if count != 3 or components not in _SAMPLINGS or parts & _LATER_PARTS:
        raise Unsupported("it is not Part 1, with three 8-bit components in 4:4:4, 4:2:2 or 4:2:0")
    is_one_tile = 0 < width <= tile[0] < 1 << 31 and 0 < height <= tile[1] < 1 << 31
    if left or top or any(tile[2:]) or not is_one_tile:
        raise Unsupported("it has several tiles, or an offset")

    sampling, stated = _SAMPLINGS[components], bodies[_COD][_CODING.size :]
    style, order, layers, mixes, levels, *block, switches, wavelet = _CODING.unpack_from(
        bodies[_COD]
    )
    if switches:
        raise Unsupported("its code-blocks use a mode such as bypass or termination")
    precincts = [(n & 15, n >> 4) for n in stated] if style & 1 else [(15, 15)] * (levels + 1)
    in_range = style < 8 and order < 5 and max(mixes, wavelet) < 2 and sum(block) <= 8
    is_whole = len(stated) == (levels + 1) * (style & 1) and all(map(all, precincts[1:]))
    if not (in_range and is_whole and layers) or (mixes and sampling != (1, 1)):
        raise Unsupported("its coding style is damaged")
    packets = (
        3
        * layers
        * sum(
            (1 + (width >> levels - r + across)) * (1 + (height >> levels - r + down))
            for r, (across, down) in enumerate(precincts)
        )
    )
    parts_stored = layers * (width * height >> sum(block) + 4)
    if (
        levels > _MOST_LEVELS
        or layers > _MOST_LAYERS
        or packets > _MOST_PACKETS
        or parts_stored > max(_MOST_PACKETS, width * height // 64)
    ):
        raise Unsupported("it has too many levels, layers or precincts")

    steps = {body[:1]: body[1:] for body in own_steps}
    if len(steps) < len(own_steps) or not steps.keys() <= {b"\0", b"\1", b"\2"}:
        raise Unsupported("its quantisation is damaged")
    bands = (_bands(steps.get(bytes([n]), bodies[_QCD]), levels, wavelet == 1) for n in range(3))
    return Header(
        size=(width, height),
        sampling=sampling,
        ycbcr=ycbcr or sampling != (1, 1),
        order=order,
        layers=layers,
        has_sop=bool(style & 2),
        has_eph=bool(style & 4),
        mixes_colours=mixes == 1,
        reversible=wavelet == 1,
        code_block=(block[0] + 2, block[1] + 2),
        precincts=tuple(precincts),
        bands=tuple(bands),
    )


def _bands(body: bytes, levels: int, reversible: bool) -> tuple[tuple[int, float], ...]:
    """From one component's quantisation (A.6.4, E.1)."""
    (guard, style), count = divmod(body[0] if body else 31, 32), 3 * levels + 1
    if reversible and (style, len(body)) == (0, 1 + count):
        words = [byte >> 3 << 11 for byte in body[1:]]
    elif not reversible and (style, len(body)) == (1, 3):
        words = [int.from_bytes(body[1:]) - (max(0, n - 1) // 3 << 11) for n in range(count)]
    elif not reversible and (style, len(body)) == (2, 1 + 2 * count):
        words = list(struct.unpack_from(f">{count}H", body, 1))
    else:
        raise Unsupported("its quantisation does not suit its wavelet")
    bands = tuple(
        (guard + exponent - 1, 1.0 if reversible else (1 + mantissa / 2048) * 2.0 ** (8 - exponent))
        for exponent, mantissa in (divmod(word, 2048) for word in words)
    )
    if min(words) < 0 or not all(0 <= planes <= _MOST_PLANES for planes, _ in bands):
        raise Unsupported("it has too many bit-planes")
    return bands
