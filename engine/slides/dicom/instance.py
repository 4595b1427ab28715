"""One DICOM file's header, as far as the descriptions of its frames."""

import io
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from wsiprof.engine.slides.storage import SteadyFile, StorageError

# Every frame's own description follows this, and takes pydicom minutes on a large level.
_SHARED_GROUPS = 0x5200_9229
_PER_FRAME_GROUPS = b"\x00\x52\x30\x92"
_LARGEST_VALUE = 1 << 26
_EIGHT_BIT_COLOUR = {
    **{"SamplesPerPixel": 3, "PlanarConfiguration": 0, "PixelRepresentation": 0},
    **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7},
}
_TAGS = (
    *("ImageType", "SOPInstanceUID", "SeriesInstanceUID", "ConcatenationUID", "NumberOfFrames"),
    *("TotalPixelMatrixColumns", "TotalPixelMatrixRows", "Columns", "Rows"),
    *("DimensionOrganizationType", "PhotometricInterpretation", *_EIGHT_BIT_COLOUR),
    *("NumberOfOpticalPaths", "OpticalPathSequence", "TotalPixelMatrixFocalPlanes"),
    "SharedFunctionalGroupsSequence",
)
# Two threads that both catch warnings would leave them silenced for good.
_CATCHING = threading.Lock()


@dataclass(frozen=True)
class Instance:
    """`flavour` is VOLUME for a level. `spacing` is in mm, along x and y.

    `planes` counts focal planes times optical paths. The header ends at `rest`.
    """

    path: str
    file_bytes: int
    series: str
    uid: str
    flavour: str
    size: tuple[int, int]
    block: tuple[int, int]
    frames: int
    planes: int
    syntax: str
    photometric: str
    is_8_bit_colour: bool
    organisation: str | None
    describes_frames: bool
    is_concatenated: bool
    spacing: tuple[float, float] | None
    power: str | None
    rest: int

    @property
    def is_sparse(self) -> bool:
        """A level that says nothing is full, as in OpenSlide, unless its frames have positions."""
        return self.organisation not in (None, "TILED_FULL")

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of frames."""
        return -(-self.size[1] // self.block[1]), -(-self.size[0] // self.block[0])


class _BoundedReader(io.BufferedReader):
    """pydicom reads as much as an element claims to hold, and inflates a deflated file whole."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LARGEST_VALUE:
            raise ValueError("an element is too large")
        return super().read(size)


def parse_instance(path: str) -> Instance | None:
    """None for another kind of DICOM, or a damaged header. Raises `StorageError`."""
    from pydicom.filereader import read_partial  # Slow to import, and seldom needed.
    from pydicom.tag import Tag

    try:
        with (
            _BoundedReader(raw := SteadyFile(path)) as file,
            _CATCHING,
            warnings.catch_warnings(action="ignore"),
        ):
            tags: list[int] = list(map(Tag, _TAGS))
            found = read_partial(file, lambda tag, *_: tag > _SHARED_GROUPS, specific_tags=tags)
            return _instance(raw, found, file.tell())
    except StorageError:
        raise
    except Exception:  # pydicom may raise anything at a damaged file.
        return None


def _instance(file: SteadyFile, found: Any, rest: int) -> Instance:
    paths = found.get("OpticalPathSequence") or ()
    lights = max(len(paths), int(found.get("NumberOfOpticalPaths") or 1))
    power = paths[0].get("ObjectiveLensPower") if paths else None
    return Instance(
        path=file.name,
        file_bytes=file.size,
        series=str(found.SeriesInstanceUID),
        uid=str(found.get("SOPInstanceUID")),
        flavour=str(found.ImageType[2]),
        size=(int(found.TotalPixelMatrixColumns), int(found.TotalPixelMatrixRows)),
        block=(int(found.Columns), int(found.Rows)),
        frames=int(found.get("NumberOfFrames") or 1),
        planes=lights * int(found.get("TotalPixelMatrixFocalPlanes") or 1),
        syntax=str(found.file_meta.TransferSyntaxUID),
        photometric=str(found.get("PhotometricInterpretation")),
        is_8_bit_colour=all(found.get(tag) == value for tag, value in _EIGHT_BIT_COLOUR.items()),
        organisation=found.get("DimensionOrganizationType") or None,
        describes_frames=file.read_at(rest, len(_PER_FRAME_GROUPS)) == _PER_FRAME_GROUPS,
        is_concatenated="ConcatenationUID" in found,
        spacing=_spacing(found),
        power=None if power is None else str(power),
        rest=rest,
    )


def _spacing(found: Any) -> tuple[float, float] | None:
    try:
        down, across = found.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        return float(across), float(down)
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
