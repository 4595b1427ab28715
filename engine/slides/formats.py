"""The slide formats that there are, and what each must do."""

from typing import Protocol

from wsiprof.engine.slides import openslide_format
from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.dicom import format as dicom_format
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.slides.ndpi import format as ndpi_format
from wsiprof.engine.slides.tiff import format as tiff_format


class SlideFormat(Protocol):
    """A module with these functions. It reads through `storage.py`, which outlasts errors."""

    def describe(self, path: str, file_bytes: int) -> SlideHeader | None:
        """None if the file is of another format. Raises `InputError`, or `EOFError` if cut."""

    def block_index(self, header: SlideHeader, level: Level) -> BlockIndex:
        """Raises `UnsupportedLayoutError` for a level that is to be read by OpenSlide."""


#: Each is asked in turn. OpenSlide comes last, since it takes or refuses whatever is left.
FORMATS: dict[str, SlideFormat] = {
    "dicom": dicom_format,
    "ndpi": ndpi_format,
    "tiff": tiff_format,
    "openslide": openslide_format,
}
