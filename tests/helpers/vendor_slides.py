"""Small slides of many files, laid out so that OpenSlide takes them for their vendors'."""

import configparser
import io
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

from tiff_kinds import jpeg_of

#: The edge of an MRXS slide's stored images, and of a DICOM slide's frames.
BLOCK = 128
SMALL_BLOCK = 64
_MRXS_LEVELS = 4
_MRXS_ID = "a" * 32
_WHOLE_SLIDE = pydicom.uid.VLWholeSlideMicroscopyImageStorage


def write_mrxs(path, pixels, offset=(0, 0), mpp=0.5):
    """`pixels` lie at `offset`, in whole blocks' worth of level-0 pixels, in a larger empty frame.

    Blocks that an alpha channel leaves wholly transparent are not scanned. Level 0 is lossless.
    """
    assert not any(side % BLOCK for side in offset)
    picture, top = Image.fromarray(pixels).convert("RGBA"), 2 ** (_MRXS_LEVELS - 1)
    columns, rows = (
        ((at + side) // (BLOCK * top) + 1) * top
        for at, side in zip(offset, picture.size, strict=True)
    )
    frame = Image.new("RGBA", (columns * BLOCK, rows * BLOCK), (255, 255, 255, 0))
    frame.paste(picture, offset)
    data, levels = io.BytesIO(), []
    for level in range(_MRXS_LEVELS):
        levels.append(records := [])
        for row, column in np.ndindex(rows >> level, columns >> level):
            box = np.array([column, row, column + 1, row + 1]) * (BLOCK << level)
            if (block := frame.crop(box.tolist())).getbbox():
                start = data.tell()
                block.convert("RGB").reduce(1 << level).save(data, "PNG", compress_level=1)
                records += [(row * columns + column) << level, start, data.tell() - start, 0]
    folder = Path(path).with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "Data0000.dat").write_bytes(data.getvalue())
    (folder / "Index.dat").write_bytes(_mrxs_index(levels))
    with (folder / "Slidedat.ini").open("w") as file:
        _mrxs_description(columns, rows, mpp).write(file, space_around_delimiters=False)
    picture.convert("RGB").reduce(top).save(path, "JPEG")
    return path


def _mrxs_index(levels):
    """A pointer for each level, to an empty page that leads to the page of its records."""
    head = f"01.02{_MRXS_ID}".encode()
    words = [len(head) + 8] * 2 + [0] * len(levels)
    for level, records in enumerate(levels):
        words[2 + level] = here = len(head) + 4 * len(words)
        words += [0, here + 8, len(records) // 4, 0, *records]
    return head + np.array(words, "<i4").tobytes()


def _mrxs_description(columns, rows, mpp):
    ini = configparser.ConfigParser()
    ini.optionxform = str
    ini["GENERAL"] = {"SLIDE_ID": _MRXS_ID, "IMAGENUMBER_X": columns, "IMAGENUMBER_Y": rows}
    ini["GENERAL"]["OBJECTIVE_MAGNIFICATION"] = "20"
    ini["DATAFILE"] = {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"}
    ini["HIERARCHICAL"] = {
        "INDEXFILE": "Index.dat",
        "HIER_COUNT": 1,
        "HIER_0_NAME": "Slide zoom level",
        "HIER_0_COUNT": _MRXS_LEVELS,
        "NONHIER_COUNT": 1,
        "NONHIER_0_NAME": "Unused",
        "NONHIER_0_COUNT": 1,
        "NONHIER_0_VAL_0": "Unused",
    }
    for level in range(_MRXS_LEVELS):
        ini["HIERARCHICAL"][f"HIER_0_VAL_{level}_SECTION"] = section = f"LEVEL_{level}"
        ini[section] = {
            "IMAGE_FORMAT": "PNG",
            "IMAGE_CONCAT_FACTOR": min(level, 1),
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
            **{f"DIGITIZER_{side}": BLOCK for side in ("WIDTH", "HEIGHT")},
            **{f"OVERLAP_{axis}": 0 for axis in "XY"},
            **{f"MICROMETER_PER_PIXEL_{axis}": mpp * 2**level for axis in "XY"},
        }
    return ini


def padded(pixels, unit=SMALL_BLOCK, fill=0):
    rest = [(0, -side % unit) for side in pixels.shape[:2]]
    return np.pad(pixels, [*rest, (0, 0)], constant_values=fill)


def write_dicom(folder, pixels, series="2.25.1", mpp=0.5, name="{}.dcm"):
    """The paths of level 0, of a level at a quarter of that, and of the label. All are lossless."""
    parts = {
        "full": ("VOLUME", pixels, mpp),
        "coarse": ("VOLUME", np.asarray(Image.fromarray(pixels).reduce(4)), 4 * mpp),
        "label": ("LABEL", np.full((BLOCK, BLOCK, 3), 60, np.uint8), 100),
    }
    files = {name.format(part): _dicom_instance(*parts[part]) for part in parts}
    return _save_series(folder, series, files)


def write_series(folder, levels, series="2.25.5"):
    """In small JPEG frames. `levels` has each one's pixels and µm/px, in the paths' order."""
    files = {
        f"{series}-{number}.dcm": _dicom_instance("VOLUME", *level, SMALL_BLOCK, jpeg=True)
        for number, level in enumerate(levels)
    }
    return _save_series(folder, series, files)


def _save_series(folder, series, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (name, instance) in enumerate(files.items()):
        instance.SeriesInstanceUID, instance.SOPInstanceUID = series, f"{series}.{number}"
        instance.save_as(Path(folder, name), enforce_file_format=True)
    return [Path(folder, name) for name in files]


def _dicom_instance(flavour, pixels, mpp, block=BLOCK, jpeg=False):
    height, width, _ = pixels.shape
    whole = padded(pixels, block)
    frames = whole.reshape(len(whole) // block, block, -1, block, 3).swapaxes(1, 2)
    measures, shared, instance = (pydicom.Dataset() for _ in range(3))
    measures.PixelSpacing = [f"{mpp / 1000:g}"] * 2
    shared.PixelMeasuresSequence = [measures]
    instance.update(
        {
            "SOPClassUID": _WHOLE_SLIDE,
            "ImageType": ["ORIGINAL", "PRIMARY", flavour, "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "PhotometricInterpretation": "RGB",
            "SamplesPerPixel": 3,
            "PlanarConfiguration": 0,
            "PixelRepresentation": 0,
            "BitsAllocated": 8,
            "BitsStored": 8,
            "HighBit": 7,
            "Rows": block,
            "Columns": block,
            "NumberOfFrames": frames.shape[0] * frames.shape[1],
            "TotalPixelMatrixColumns": width,
            "TotalPixelMatrixRows": height,
            "SharedFunctionalGroupsSequence": [shared],
            "PixelData": frames.tobytes(),
        }
    )
    instance.file_meta = pydicom.dataset.FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    if jpeg:
        streams = [jpeg_of(np.ascontiguousarray(f), subsampling="422") for r in frames for f in r]
        instance.PixelData = pydicom.encaps.encapsulate(streams)
        instance.PhotometricInterpretation = "YBR_FULL_422"
        instance.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    return instance


def blocks_of(pixels, block, encode=jpeg_of):
    """Each block's stream by its corner, row by row. Those at the edges are padded with black."""
    width, height = block
    whole = np.pad(pixels, [(0, height), (0, width), (0, 0)])
    return {
        (x, y): bytes(encode(whole[y : y + height, x : x + width].copy()))
        for y in range(0, pixels.shape[0], height)
        for x in range(0, pixels.shape[1], width)
    }
