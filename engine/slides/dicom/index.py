"""Where a DICOM level keeps its frames.

pydicom reads the header. What follows has an entry for each frame, which pydicom would turn into
objects at half a millisecond each, so those bytes are searched here. They are explicit VR little
endian in every transfer syntax that is served.
"""

import math
import os
import re
import struct
from array import array

import numpy as np

from wsiprof.engine.slides.blocks import BlockFormat, BlockIndex, Codec, UnsupportedLayoutError
from wsiprof.engine.slides.dicom.frames import ITEM, ITEM_TAG, Frames, codestream_size, unwrapped
from wsiprof.engine.slides.dicom.instance import Instance
from wsiprof.engine.slides.header import Ints
from wsiprof.engine.slides.jpeg import contradicts_tag
from wsiprof.engine.slides.storage import SteadyFile

#: Each transfer syntax's codec, and the photometric interpretations that it may have.
_SYNTAXES: dict[str, tuple[Codec, tuple[str, ...]]] = {
    "1.2.840.10008.1.2.1": ("other", ("RGB",)),
    "1.2.840.10008.1.2.4.50": ("jpeg", ("RGB", "YBR_FULL_422", "YBR_FULL")),
    "1.2.840.10008.1.2.4.90": ("jpeg2000", ("RGB", "YBR_RCT")),
    "1.2.840.10008.1.2.4.91": ("jpeg2000", ("RGB", "YBR_RCT", "YBR_ICT")),
}
_LONG_ELEMENT = struct.Struct("<4s4xI")
_EXTENDED_TABLE, _PIXEL_DATA = b"\xe0\x7f\x01\x00", b"\xe0\x7f\x10\x00"
_PIXEL_GROUP = re.compile(rb"\xe0\x7f(?:\x01\x00OV|\x10\x00O[BW])\0\0")
_COLUMN, _ROW = (re.compile(rb"\x48\0%b\x02SL\x04\0(.{4})" % n, re.S) for n in (b"\x1e", b"\x1f"))
_POSITION_BYTES = 12
_CHUNK_BYTES, _HEADER_BYTES, _HEADER_TRIES = 1 << 20, 1 << 16, 8
_MOST_FRAGMENTS = 1 << 16


def index_of(instance: Instance) -> BlockIndex:
    """Raises `UnsupportedLayoutError`. The level's size must have passed `check_level`."""
    codec = _codec(instance)
    with SteadyFile(instance.path) as file:
        at, positions = _read_positions(file, instance)
        places = _places(instance, positions)
        if codec == "other":
            bounds = _raw_bounds(file, instance, at)
        else:
            bounds = _item_bounds(file, instance, at)
    ycbcr = codec == "jpeg" and instance.photometric != "RGB"
    offsets, counts = np.zeros((2, *instance.grid), np.int64)
    offsets.flat[places], counts.flat[places] = bounds[:-1], np.diff(bounds)
    frames = Frames(codec, ycbcr)
    stored = BlockFormat(
        codec, ycbcr, None, segments=frames, file=instance.path, stream_of=unwrapped
    )
    index = BlockIndex(stored, offsets, counts)
    if codec == "jpeg2000" and instance.block not in map(codestream_size, _heads(index)):
        raise UnsupportedLayoutError("its frames are not plain JPEG 2000 codestreams of RGB")
    return index


def has_false_colour_tag(index: BlockIndex) -> bool:
    stored = index.format
    return stored.codec == "jpeg" and any(
        contradicts_tag(bytes(head), stored.ycbcr) for head in _heads(index)
    )


def _codec(instance: Instance) -> Codec:
    if instance.is_concatenated:
        raise UnsupportedLayoutError("its level is a concatenation of several files")
    if instance.planes != 1:
        raise UnsupportedLayoutError("it has several optical paths or focal planes")
    if instance.syntax not in _SYNTAXES:
        raise UnsupportedLayoutError(f"its transfer syntax is {instance.syntax[:64]!r}")
    codec, photometrics = _SYNTAXES[instance.syntax]
    if instance.photometric not in photometrics or not instance.is_8_bit_colour:
        raise UnsupportedLayoutError("its pixels are not 8-bit RGB or YCbCr")
    needed = math.prod(instance.grid)
    least = needed if instance.organisation == "TILED_FULL" else 1
    if not least <= instance.frames <= needed:
        raise UnsupportedLayoutError(
            f"its count of frames is {instance.frames:,} where its size needs {needed:,}"
        )
    return codec


def _read_positions(file: SteadyFile, instance: Instance) -> tuple[int, Ints]:
    """Where the pixels' elements begin, and the x and y of each frame that is placed."""
    found = bytearray(), bytearray()
    for start in range(instance.rest, file.size, _CHUNK_BYTES):
        # Chunks overlap by a byte less than a match, so that each match is whole in just one.
        chunk = file.read_at(start, _CHUNK_BYTES + _POSITION_BYTES - 1)
        pixels = _PIXEL_GROUP.search(chunk)
        for values, pattern in zip(found, (_COLUMN, _ROW), strict=True):
            values += b"".join(pattern.findall(chunk, 0, pixels.start() if pixels else len(chunk)))
        lengths = {len(values) // 4 for values in found}
        if max(lengths) > instance.frames or (pixels and lengths not in ({0}, {instance.frames})):
            raise UnsupportedLayoutError("its frames do not have one position each")
        if pixels:
            positions = np.stack([np.frombuffer(values, "<i4") for values in found], axis=1)
            return start + pixels.start(), positions.astype(np.int64) - 1
    raise UnsupportedLayoutError("it has no pixel data")


def _places(instance: Instance, positions: Ints) -> Ints:
    """Each frame's number in the grid. As in OpenSlide, positions overrule TILED_FULL."""
    if not len(positions):
        if instance.is_sparse or instance.frames < math.prod(instance.grid):
            raise UnsupportedLayoutError("it does not say where its frames lie")
        return np.arange(instance.frames, dtype=np.int64)
    cells, off_grid = np.divmod(positions, instance.block)
    if off_grid.any() or (cells < 0).any() or (cells >= instance.grid[::-1]).any():
        raise UnsupportedLayoutError("its frames do not lie on a grid")
    places: Ints = cells[:, 1] * instance.grid[1] + cells[:, 0]
    if np.bincount(places).max() > 1:
        raise UnsupportedLayoutError("its frames overlap")
    return places


def _unpack(file: SteadyFile, layout: struct.Struct, at: int) -> tuple[bytes, int]:
    """A tag and a length. Past the file's end there is no tag."""
    data = file.read_at(at, layout.size)
    return layout.unpack(data) if len(data) == layout.size else (b"", 0)


def _raw_bounds(file: SteadyFile, instance: Instance, at: int) -> Ints:
    tag, length = _unpack(file, _LONG_ELEMENT, at)
    frame_bytes = 3 * math.prod(instance.block)
    if tag != _PIXEL_DATA or not 0 <= length - instance.frames * frame_bytes <= 1:
        raise UnsupportedLayoutError("its pixel data is not as long as its frames")
    return at + _LONG_ELEMENT.size + frame_bytes * np.arange(instance.frames + 1, dtype=np.int64)


def _item_bounds(file: SteadyFile, instance: Instance, at: int) -> Ints:
    """Where each frame's first item begins, and where the last frame ends."""
    table = None
    tag, length = _unpack(file, _LONG_ELEMENT, at)
    if tag == _EXTENDED_TABLE:
        table = _read_table(file, at + _LONG_ELEMENT.size, length, "<i8", instance.frames)
    while tag and tag < _PIXEL_DATA and tag.startswith(_PIXEL_DATA[:2]):
        at += _LONG_ELEMENT.size + length
        tag, length = _unpack(file, _LONG_ELEMENT, at)
    at += _LONG_ELEMENT.size
    item, length = _unpack(file, ITEM, at)
    if (tag, item) != (_PIXEL_DATA, ITEM_TAG) or (length and table is not None):
        raise UnsupportedLayoutError("its pixel data is damaged")
    if length:
        table = _read_table(file, at + ITEM.size, length, "<u4", instance.frames)
    first = at + ITEM.size + length
    if table is None:
        bounds = _walk(file, first, instance.frames + _MOST_FRAGMENTS)
        if instance.frames == 1:
            bounds = bounds[[0, -1]]
        if len(bounds) != instance.frames + 1:
            raise UnsupportedLayoutError("it has no offset table, and not one item for each frame")
    else:
        # In a file that is cut short, the last frame still gets a byte, on which it fails.
        last = first + int(table[-1])
        bounds = np.append(first + table, max(last + 1, _walk(file, last, _MOST_FRAGMENTS)[-1]))
    # No codec doubles its pixels, so this keeps a damaged entry from causing a huge read.
    counts, most = np.diff(bounds), 6 * math.prod(instance.block) + _CHUNK_BYTES
    if counts.min() < 1 or counts.max() > most:
        raise UnsupportedLayoutError("its frames' offsets are damaged")
    return bounds


def _read_table(file: SteadyFile, at: int, length: int, dtype: str, frames: int) -> Ints:
    if length == frames * np.dtype(dtype).itemsize and at + length <= file.size:
        table = np.frombuffer(file.read_at(at, length), dtype).astype(np.int64)
        if 0 <= table.min() <= table.max() < 1 << 48:
            return table
    raise UnsupportedLayoutError("its offset table is damaged")


def _walk(file: SteadyFile, at: int, most: int) -> Ints:
    """Where each of a run of items begins, and where the run ends."""
    bounds = array("q", [at])
    for _ in range(most):
        try:  # Three times faster than a read that is ready to try again.
            tag, length = ITEM.unpack(os.pread(file.fileno(), ITEM.size, at))
        except (OSError, struct.error):
            tag, length = _unpack(file, ITEM, at)
        if tag != ITEM_TAG:
            break
        at += ITEM.size + length
        bounds.append(at)
    return np.array(bounds, np.int64)


def _heads(index: BlockIndex) -> list[memoryview]:
    """How the streams of the first few frames begin."""
    assert index.format.file
    places = np.flatnonzero(index.counts)[:_HEADER_TRIES]
    ranges = zip(
        index.offsets.take(places).tolist(), index.counts.take(places).tolist(), strict=True
    )
    with SteadyFile(index.format.file) as file:
        heads = (file.read_at(offset, min(count, _HEADER_BYTES)) for offset, count in ranges)
        return [unwrapped(head, partial=True) for head in heads]
