"""Writes ready-made blocks as Philips TIFF, DICOM or NDPI, so that OpenSlide takes them for that.

The tests use these writers too.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pydicom
import tifffile

ITEM, ITEM_END, SEQUENCE_END = (b"\xfe\xff" + tag + b"\xe0" for tag in (b"\0", b"\r", b"\xdd"))
UNDEFINED = 0xFFFFFFFF
Size = tuple[int, int]


def write_philips(
    path: Path,
    levels: Iterable[tuple[int, Size, Iterable[bytes]]],
    block: Size,
    mpp: float = 0.5,
    rgb: bool = False,
    tables: bytes | None = None,
) -> Path:
    """A level is its downsample, its padded size and its JPEG blocks. An empty one is blank."""
    levels = list(levels)
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample, (width, height), streams in levels:
            xml = _philips_xml([mpp * level[0] for level in levels])
            writer.write(
                iter(streams),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=block[::-1],
                photometric="rgb",
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"} if rgb else None,
                jpegtables=tables,
                subfiletype=int(downsample > 1),
                software="Philips DP v1.0",
                description=xml if downsample == 1 else None,
                metadata=None,
            )
    return path


def _philips_xml(mpps: Sequence[float]) -> str:
    def spacing(mpp: float) -> str:
        return f'<Attribute Name="DICOM_PIXEL_SPACING">"{mpp / 1e3}" "{mpp / 1e3}"</Attribute>'

    def listed(name: str, kind: str, members: Iterable[str]) -> str:
        objects = "".join(f'<DataObject ObjectType="{kind}">{m}</DataObject>' for m in members)
        return f'<Attribute Name="{name}"><Array>{objects}</Array></Attribute>'

    levels = listed(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", map(spacing, mpps)
    )
    image = f'<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacing(mpps[0])}{levels}'
    images = listed("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [image])
    return f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'


def write_dicom_level(
    path: Path,
    size: Size,
    block: Size,
    frames: Sequence[bytes],
    *,
    mpp: float = 0.5,
    corners: Iterable[Size] | None = None,
    table: str | None = "basic",
    fragments: int = 1,
    syntax: str = pydicom.uid.JPEGBaseline8Bit,
    **tags: object,
) -> Path:
    """With the frames' `corners` it is sparse. `table` is "basic", "extended" or None."""
    measures, shared, header = (pydicom.Dataset() for _ in range(3))
    measures.PixelSpacing = [f"{mpp / 1000:g}"] * 2
    shared.PixelMeasuresSequence = [measures]
    header.update(
        {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            **{"SeriesInstanceUID": "2.25.7", "SOPInstanceUID": f"2.25.7.{size[0]}"},
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "DimensionOrganizationType": "TILED_FULL" if corners is None else "TILED_SPARSE",
            **{"PhotometricInterpretation": "YBR_FULL_422", "SamplesPerPixel": 3},
            **{"PlanarConfiguration": 0, "PixelRepresentation": 0},
            **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
            **{"Columns": block[0], "Rows": block[1], "NumberOfFrames": len(frames)},
            **{"TotalPixelMatrixColumns": size[0], "TotalPixelMatrixRows": size[1]},
            "SharedFunctionalGroupsSequence": [shared],
            **tags,
        }
    )
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax
    with Path(path).open("wb") as file:
        header.save_as(file, enforce_file_format=True)
        if corners is not None:
            file.write(_sequence(0x5200_9230, map(_frame_description, corners)))
        _write_frames(file, frames, table, fragments)
    return path


def _element(tag: int, kind: bytes, value: bytes, length: int | None = None) -> bytes:
    layout = "<HH2s2xI" if kind in (b"SQ", b"OB", b"OV") else "<HH2sH"
    return struct.pack(layout, *divmod(tag, 1 << 16), kind, length or len(value)) + value


def _sequence(tag: int, members: Iterable[bytes]) -> bytes:
    """Of undefined lengths, which no reader can skip."""
    items = b"".join(ITEM + b"\xff" * 4 + member + ITEM_END + bytes(4) for member in members)
    return _element(tag, b"SQ", items + SEQUENCE_END + bytes(4), UNDEFINED)


def _frame_description(corner: Size) -> bytes:
    """What a scanner says of each frame: its place in the grid, on the glass and in the picture."""
    content = _element(0x0020_9157, b"UL", struct.pack("<2I", *(at % (1 << 32) for at in corner)))
    place = [_element(0x0040_072A + 16 * axis, b"DS", b"12.345678 ") for axis in range(3)]
    place += [_element(0x0048_021E + n, b"SL", struct.pack("<i", corner[n] + 1)) for n in (0, 1)]
    return _sequence(0x0020_9111, [content]) + _sequence(0x0048_021A, [b"".join(place)])


def _write_frames(
    file: BinaryIO, frames: Sequence[bytes], table: str | None, fragments: int
) -> None:
    items = {
        frame: b"".join(pydicom.encaps.itemize_frame(frame, fragments)) for frame in set(frames)
    }
    lengths = [len(items[frame]) for frame in frames]
    starts = np.array([0, *accumulate(lengths[:-1])], "<u8")
    if table == "extended":
        file.write(_element(0x7FE0_0001, b"OV", starts.tobytes()))
        file.write(_element(0x7FE0_0002, b"OV", (np.array(lengths, "<u8") - 8).tobytes()))
    basic = starts.astype("<u4").tobytes() if table == "basic" else b""
    file.write(
        _element(0x7FE0_0010, b"OB", ITEM + struct.pack("<I", len(basic)) + basic, UNDEFINED)
    )
    file.writelines(items[frame] for frame in frames)
    file.write(SEQUENCE_END + bytes(4))


class NdpiLevel(NamedTuple):
    """Each of `strips` is a JPEG with the same header, and becomes one restart interval."""

    size: Size
    strips: Sequence[bytes]
    focal_plane: int = 0


def write_ndpi(path: Path, levels: Sequence[NdpiLevel], mpp: float = 0.5, gap: int = 0) -> Path:
    """A `gap` of that many bytes before the levels costs no disk space."""
    with Path(path).open("wb") as file:
        file.write(b"II*\0")
        link = file.tell()
        file.seek(link + 8 + gap)
        for level in levels:
            downsample = levels[0].size[0] / level.size[0]
            tags = _write_ndpi_jpeg(file, level)
            resolution = _append(file, struct.pack("<II", round(1e4 / mpp / downsample), 1))
            lens = struct.unpack("<I", struct.pack("<f", 10 / mpp / downsample))[0]
            tags |= {
                **{256: (4, 1, level.size[0]), 257: (4, 1, level.size[1]), 259: (3, 1, 7)},
                **{258: (3, 3, _append(file, b"\x08\0" * 3)), 262: (3, 1, 6), 277: (3, 1, 3)},
                **{271: (2, 10, _append(file, b"Hamamatsu\0")), 278: (4, 1, level.size[1])},
                **{282: (5, 1, resolution), 283: (5, 1, resolution), 296: (3, 1, 3)},
                **{65420: (3, 1, 1), 65421: (11, 1, lens), 65424: (9, 1, level.focal_plane)},
            }
            link = _write_ndpi_page(file, link, sorted(tags.items()))
    return path


def _append(file: BinaryIO, data: bytes) -> int:
    file.write(data)
    return file.tell() - len(data)


def _write_ndpi_jpeg(file: BinaryIO, level: NdpiLevel) -> dict[int, tuple[int, int, int]]:
    """Gives the type, count and value of the tags that say where it lies."""
    first = level.strips[0]
    frame, scan = first.index(b"\xff\xc0\x00\x11"), first.index(b"\xff\xda\x00\x0c")
    header = bytearray(first[: scan + 14])
    if len(level.strips) > 1:
        units = int.from_bytes(first[frame + 7 : frame + 9]) // (8 * (first[frame + 11] >> 4))
        header[scan:scan] = b"\xff\xdd\x00\x04" + units.to_bytes(2)
        sides = [side if side <= 65500 else 0 for side in level.size[::-1]]
        header[frame + 5 : frame + 9] = struct.pack(">HH", *sides)
    start, starts = _append(file, header), []
    for number, strip in enumerate(level.strips):
        marker = 0xD9 if number == len(level.strips) - 1 else 0xD0 + number % 8
        starts.append(_append(file, strip[scan + 14 : -1] + bytes([marker])) - start)
    tags = {273: (4, 1, start), 279: (4, 1, file.tell() - start)}
    file.write(bytes(file.tell() % 2))
    high, low = np.divmod(starts, 1 << 32)
    for code, words in ((65426, low), (65432, high)):
        if len(starts) > 1 and words.any():
            tags[code] = (4, len(words), _append(file, words.astype("<u4").tobytes()))
    return tags


def _write_ndpi_page(file: BinaryIO, link: int, tags: list[tuple[int, tuple[int, ...]]]) -> int:
    """A classic TIFF's page, but with a link of 64 bits and then each value's high 32 bits."""
    page = _append(file, struct.pack("<H", len(tags)))
    for code, (kind, count, value) in tags:
        file.write(struct.pack("<HHII", code, kind, count, value % (1 << 32)))
    own_link = _append(file, bytes(8))
    file.writelines(struct.pack("<I", value >> 32) for _, (_, _, value) in tags)
    file.seek(link)
    file.write(struct.pack("<Q", page))
    file.seek(0, 2)
    return own_link
