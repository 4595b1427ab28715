"""The DICOM format. OpenSlide describes the series that it opens, and pydicom those in YBR_FULL."""

from itertools import takewhile
from pathlib import Path

from wsiprof.engine.slides import openslide_format, padding
from wsiprof.engine.slides.blocks import BlockIndex, UnsupportedLayoutError, check_not_resampled
from wsiprof.engine.slides.dicom.index import has_false_colour_tag, index_of
from wsiprof.engine.slides.dicom.instance import Instance
from wsiprof.engine.slides.dicom.series import instances_beside, is_dicom
from wsiprof.engine.slides.header import Level, SlideHeader, check_level
from wsiprof.engine.slides.jpeg import false_colour_notice
from wsiprof.engine.slides.openslide_handle import detect_vendor
from wsiprof.engine.slides.storage import StorageError
from wsiprof.engine.slides.tiff import format as tiff_format
from wsiprof.engine.slides.tiff import metadata
from wsiprof.errors import InputError
from wsiprof.inputs.dicom_series import series_of

_VENDOR = "dicom"
_MICRONS_IN_MM = 1000


def describe(path: str, file_bytes: int) -> SlideHeader | None:
    if not is_dicom(Path(path)) or detect_vendor(path) != _VENDOR:
        return None
    instances = instances_beside(series.files[0] if (series := series_of(path)) else path)
    for each in instances:
        # OpenSlide 4.0.1 would crash.
        if each.flavour == "VOLUME" and each.is_sparse and not each.describes_frames:
            raise InputError(
                f"{each.path} is sparse, and does not say where its frames lie; copy or export the"
                " slide again"
            )
    try:
        # A DICOM file's preamble may make it a TIFF too.
        return tiff_format.describe(path, file_bytes) or openslide_format.describe(path, file_bytes)
    except StorageError:
        raise
    except InputError:
        # One label of this kind is enough for OpenSlide to refuse the series.
        if not any(each.photometric == "YBR_FULL" for each in instances):
            raise
    try:
        return _describe_alone(path, file_bytes, instances)
    except UnsupportedLayoutError as refusal:
        raise InputError(
            f"cannot read {path}, as OpenSlide refuses its YBR_FULL colours and {refusal}; if the"
            " series is whole, convert it to a tiled JPEG TIFF"
        ) from None


def block_index(header: SlideHeader, level: Level) -> BlockIndex:
    check_not_resampled(level)
    instances = instances_beside(header.opened_path or header.path)
    index = index_of(_file_of(instances, level.stored_size))
    if not level.needs_blocks and has_false_colour_tag(index):
        raise UnsupportedLayoutError("its JPEG streams contradict its colour tag")
    return index


def _file_of(instances: list[Instance], size: tuple[int, int]) -> Instance:
    found = [each for each in instances if each.flavour == "VOLUME" and each.size == size]
    if not found:
        raise UnsupportedLayoutError("pydicom finds no file for the level")
    if len({each.uid for each in found}) > 1 and not found[0].is_concatenated:
        raise UnsupportedLayoutError("it has several images of one size")
    # The rest are copies. OpenSlide takes the one that it was given, and a partial one is smaller.
    return found[0] if found[0] is instances[0] else max(found, key=lambda each: each.file_bytes)


def _describe_alone(path: str, file_bytes: int, instances: list[Instance]) -> SlideHeader:
    """With the levels that OpenSlide would find."""
    sizes = sorted({each.size for each in instances if each.flavour == "VOLUME"}, reverse=True)
    if not sizes:
        raise UnsupportedLayoutError("it has no levels")
    files, levels = [_file_of(instances, size) for size in sizes], []
    base, is_mistagged = files[0], False
    for number, file in enumerate(files):
        check_level(path, file.size, file.block)
        index = index_of(file)
        if (index.offsets + index.counts).max() > file.file_bytes:
            raise InputError(
                f"{file.path} is truncated at {file.file_bytes:,} bytes; copy the slide again"
            )
        is_mistagged |= has_false_colour_tag(index)
        downsample = (base.size[0] / file.size[0] + base.size[1] / file.size[1]) / 2
        levels.append(Level(number, *file.size, downsample, file.block, needs_blocks=True))
    stated = metadata.ratios([file.spacing[0] if file.spacing else None for file in files])
    mpp, mpp_y = (_MICRONS_IN_MM * each for each in base.spacing) if base.spacing else (None, None)
    return SlideHeader(
        path=path,
        vendor=_VENDOR,
        levels=tuple(filter(None, takewhile(bool, padding.settle(levels, stated)))),
        stated_mpp=mpp,
        synthetic=False,
        file_bytes=file_bytes,
        notices=(false_colour_notice(path),) if is_mistagged else (),
        stated_mpp_y=mpp_y,
        objective_power=metadata.as_power(base.power),
        opened_path=instances[0].path,
    )
