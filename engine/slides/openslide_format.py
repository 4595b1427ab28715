"""Any format that OpenSlide reads, as it describes it, but with padded levels put right."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import openslide
import tifffile

from wsiprof.engine.slides import padding
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError
from wsiprof.engine.slides.dicom.series import check_series_readable, level_spacings
from wsiprof.engine.slides.header import SIZED_VENDORS, SYNTHETIC_MARK, Level, SlideHeader
from wsiprof.engine.slides.openslide_handle import SlideHandle
from wsiprof.engine.slides.tiff import metadata
from wsiprof.engine.slides.tiff.index import pages_of_levels
from wsiprof.errors import InputError, first_line

_DICOM_POWER = "dicom.OpticalPathSequence[0].ObjectiveLensPower"


def describe(path: str, file_bytes: int, file: tifffile.TiffFile | None = None) -> SlideHeader:
    """`file` is the same slide, if it is a TIFF."""
    check_series_readable(path)
    try:
        with SlideHandle(path) as slide:
            properties = dict(slide.properties)
            header = _describe(path, slide, properties, file_bytes)
    except openslide.OpenSlideUnsupportedFormatError:
        _check_data_folder(path)
        raise InputError(
            f"{path} is not a slide that OpenSlide or tifffile reads; give an SVS, NDPI, MRXS, SCN,"
            " DICOM or TIFF file, or convert it to a tiled JPEG TIFF"
        ) from None
    except openslide.OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot open {path}: {first_line(error)}; if the file is whole, convert it"
            " to a tiled JPEG TIFF"
        ) from None
    levels = header.levels
    if header.vendor not in SIZED_VENDORS:
        return header
    stated: Sequence[float | None] = [None] * len(levels)
    if file is not None:
        with suppress(KeyError, TypeError):  # Damaged tags claim nothing.
            stated = metadata.stated_downsamples(pages_of_levels(file, levels))
    elif header.vendor == "dicom" and padding.sizes_leave_doubt(levels):
        spacings = level_spacings(slide.opened_path)
        stated = metadata.ratios([spacings.get(level.stored_size) for level in levels])
    # A level is known by its place, so those after one that cannot be trusted go with it.
    settled = tuple(filter(None, takewhile(bool, padding.settle(levels, stated))))
    return replace(header, levels=settled, corrected=settled != levels)


def block_index(header: SlideHeader, level: Level) -> BlockIndex:
    raise UnsupportedLayoutError(f"it cannot decode the {header.vendor} format")


def _check_data_folder(path: str) -> None:
    slide = Path(os.path.realpath(path))
    folder = slide.with_suffix("")
    if slide.suffix.lower() == ".mrxs" and not (folder / "Slidedat.ini").exists():
        lack = "has no Slidedat.ini" if folder.is_dir() else "is missing"
        raise InputError(
            f"{path} holds only a preview, and its data folder {folder} {lack}; copy that folder"
            " with it, or link to the .mrxs file that lies beside the folder"
        ) from None


def _describe(
    path: str, slide: SlideHandle, properties: Mapping[str, str], file_bytes: int
) -> SlideHeader:
    levels = []
    for index, (width, height) in enumerate(slide.level_dimensions):
        block_width, block_height = (
            int(properties.get(f"openslide.level[{index}].tile-{side}", 0))
            for side in ("width", "height")
        )
        block = (block_width, block_height) if block_width and block_height else None
        levels.append(Level(index, width, height, slide.level_downsamples[index], block))
    mpp, mpp_y = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
    bounds = [properties.get(f"openslide.bounds-{part}") for part in ("x", "y", "width", "height")]
    x, y, width, height = (int(value or 0) for value in bounds)
    power = properties.get("openslide.objective-power") or properties.get(_DICOM_POWER)
    return SlideHeader(
        path=path,
        vendor=properties["openslide.vendor"],
        levels=tuple(levels),
        stated_mpp=float(mpp) if mpp else None,
        synthetic=properties.get("openslide.comment", "").startswith(SYNTHETIC_MARK),
        file_bytes=file_bytes,
        stated_mpp_y=float(mpp_y) if mpp_y else None,
        objective_power=metadata.as_power(power),
        bounds=(x, y, width, height) if width and height else None,
        opened_path=slide.opened_path,
    )
