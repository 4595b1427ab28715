"""Slides that are kept in several files: DICOM series and MRXS."""

import struct
from pathlib import Path

import numpy as np
from pydicom import Dataset, encaps, uid
from tiff_kinds import jpeg_of

BLOCK = 64


def padded(pixels, unit=BLOCK, fill=0):
    rest = [(0, -side % unit) for side in pixels.shape[:2]]
    return np.pad(pixels, [*rest, (0, 0)], constant_values=fill)


def _blocks(pixels):
    whole = padded(pixels)
    corners = np.mgrid[: len(whole) : BLOCK, : whole.shape[1] : BLOCK].reshape(2, -1).T
    return [jpeg_of(whole[y : y + BLOCK, x : x + BLOCK], subsampling="422") for y, x in corners]


def _dataset(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def write_series(folder, levels, series="2.25.5"):
    """`levels` has each one's pixels and µm/px. The paths come back in that order."""
    paths = [Path(folder, f"{series}-{number}.dcm") for number in range(len(levels))]
    Path(folder).mkdir(exist_ok=True)
    for number, (pixels, mpp) in enumerate(levels):
        blocks, measures = _blocks(pixels), _dataset(PixelSpacing=[mpp / 1000] * 2)
        file = _dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=f"{series}.{number}",
            SeriesInstanceUID=series,
            ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
            DimensionOrganizationType="TILED_FULL",
            PhotometricInterpretation="YBR_FULL_422",
            **{"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PixelRepresentation": 0},
            **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
            **{"Rows": BLOCK, "Columns": BLOCK, "NumberOfFrames": len(blocks)},
            TotalPixelMatrixColumns=pixels.shape[1],
            TotalPixelMatrixRows=len(pixels),
            TotalPixelMatrixFocalPlanes=1,
            SharedFunctionalGroupsSequence=[_dataset(PixelMeasuresSequence=[measures])],
            PixelData=encaps.encapsulate(blocks),
        )
        file.ensure_file_meta()
        file.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        file.save_as(paths[number], enforce_file_format=True)
    return paths


def write_mrxs(path, pixels):
    """With one level."""
    folder, blocks, name = Path(path).with_suffix(""), _blocks(pixels), "a" * 32
    folder.mkdir(parents=True)
    Path(path).write_bytes(blocks[0])
    (folder / "pixels.dat").write_bytes(b"".join(blocks))
    starts = np.cumsum([0, *map(len, blocks)])
    entries = [n for at, block in enumerate(blocks) for n in (at, starts[at], len(block), 0)]
    # Two roots, which point to one level's empty first page, which points to its entries.
    numbers = [45, 45, 49, 0, 57, len(blocks), 0, *entries]
    index = f"01.02{name}".encode() + struct.pack(f"<{len(numbers)}i", *numbers)
    (folder / "Index.dat").write_bytes(index)
    rows, columns = (-(-side // BLOCK) for side in pixels.shape[:2])
    sections = {
        "GENERAL": f"SLIDE_ID={name} IMAGENUMBER_X={columns} IMAGENUMBER_Y={rows}"
        " SLIDE_VERSION=01.03 OBJECTIVE_MAGNIFICATION=20",
        "HIERARCHICAL": "INDEXFILE=Index.dat HIER_COUNT=1 HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=FULL"
        " HIER_0_NAME=Slide~zoom~level NONHIER_COUNT=1 NONHIER_0_NAME=none NONHIER_0_COUNT=1"
        " NONHIER_0_VAL_0=none",
        "DATAFILE": "FILE_COUNT=1 FILE_0=pixels.dat",
        "FULL": f"DIGITIZER_WIDTH={BLOCK} DIGITIZER_HEIGHT={BLOCK} IMAGE_FORMAT=JPEG OVERLAP_X=0"
        " OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=0.5 MICROMETER_PER_PIXEL_Y=0.5"
        " IMAGE_CONCAT_FACTOR=0 IMAGE_FILL_COLOR_BGR=0",
    }
    words = " ".join(f"[{section}] {keys}" for section, keys in sections.items())
    (folder / "Slidedat.ini").write_text(words.replace(" ", "\n").replace("~", " "))
    return Path(path)
