"""What a file of coordinates says, whichever tool wrote it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Ints
from wsiprof.errors import InputError, first_line

MAX_TILES = 5_000_000
MAX_POSITION = 2**31 - 1

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_POSITION)]
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=MAX_POSITION)]
_Fields = TypeVar("_Fields", bound=msgspec.Struct)


@dataclass(frozen=True)
class Geometry:
    """A tile is `read_size` pixels of `level`, which its tool then resized to `tile_size`.

    With no `level`, any may be read, and `read_size` is in pixels of level 0.
    """

    level: int | None
    read_size: int
    tile_size: int


@dataclass(frozen=True)
class SlideClaims:
    """What the file says about its slide. `level_size` and `downsample` are the read level's."""

    names: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    level_size: tuple[int, int] | None = None
    downsample: float | None = None
    mpp: float | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Coordinates:
    """`points` are level-0 origins. `lacking` names what should have given the geometry.

    `stated` has the attributes of the `coords` in an HDF5 file. TRIDENT's have `magnifications`,
    which are the slide's and the tiles'.
    """

    path: str
    points: Ints
    geometry: Geometry | None = None
    claims: SlideClaims = SlideClaims()
    lacking: str | None = None
    stated: dict[str, Any] = field(default_factory=dict)
    magnifications: tuple[float, float] | None = None

    @property
    def tool(self) -> str | None:
        """The one of `--like` that wrote the file."""
        return "trident" if self.magnifications else "clam" if "save_path" in self.stated else None


@contextmanager
def reading(path: str, kind: str) -> Iterator[None]:
    """For calls into a file format's library, which may raise anything at a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {path} as {kind}: {first_line(error)}; check the file, or write it again"
        ) from None


def parse_fields(path: str, values: Mapping[str, Any], fields: type[_Fields]) -> _Fields:
    try:
        return msgspec.convert(values, fields, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = first_line(error).replace("`", "").replace("- at $.", "for ")
        raise InputError(f"{path} has a bad attribute: {problem}; write it again") from None


def check_array(path: str, shape: tuple[int, ...], dtype: np.dtype[Any], axes: int = 2) -> None:
    """Before the array is read: a few bytes can declare one that no memory holds."""
    row = (2,) * (axes - 1)
    if dtype.kind not in "iuf" or not shape or (shape != (0,) and shape[1:] != row):
        raise InputError(
            f"{path} holds an array of shape {shape} and type {dtype.name};"
            " coordinates are numbers, an x and a y for each tile"
        )
    if not 0 <= shape[0] <= MAX_TILES:
        raise InputError(
            f"{path} has {shape[0]:,} tiles, over the limit of {MAX_TILES:,}; split it"
        )


def whole_points(path: str, values: NDArray[Any]) -> Ints:
    with np.errstate(all="ignore"):
        points = values.reshape(-1, 2).astype(np.float64)
        good = ((np.abs(points) <= MAX_POSITION) & (points == np.rint(points))).all(axis=1)
    if not good.all():
        x, y = points[row := int(good.argmin())]
        raise InputError(
            f"tile {row + 1:,} of {path} is at ({x:.10g}, {y:.10g}); give whole pixels of level 0"
        )
    return points.astype(np.int64)
