"""The polygons in a GeoJSON file, as TRIDENT and QuPath write them."""

import re
from collections.abc import Iterator
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from wsiprof.errors import InputError, first_line
from wsiprof.inputs.tables import open_text
from wsiprof.units import MIB

MAX_BYTES = 128 * MIB
MAX_POINTS = 4_000_000
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
# JSON has no such numbers, yet a measurement among the properties may be one.
_NOT_FINITE = re.compile(r":\s*-?(NaN|Infinity)\b")
_MEMBERS = {"FeatureCollection": "features", "GeometryCollection": "geometries"}

#: Its outline and then its holes, each as (N, 2) x and y.
Polygon = list[NDArray[np.float64]]


class _Point(msgspec.Struct, array_like=True, gc=False):
    """A third number is passed over."""

    x: float
    y: float


class _Object(msgspec.Struct):
    """Coordinates stay text until their turn, since as lists they take ten times the memory."""

    type: str
    features: "list[_Object] | None" = None
    geometries: "list[_Object] | None" = None
    geometry: "_Object | None" = None
    coordinates: msgspec.Raw = msgspec.Raw(b"null")


_FILE = msgspec.json.Decoder(_Object | list[_Object])
_POLYGON = msgspec.json.Decoder(list[list[_Point]])
_POLYGONS = msgspec.json.Decoder(list[list[list[_Point]]])


def read_polygons(path: str) -> list[Polygon]:
    text = open_text(path, MAX_BYTES).read()
    if text.count("[") + text.count("{") > MAX_POINTS:
        raise InputError(
            f"{path} is over the limit of {MAX_POINTS:,} points; simplify its contours, or save"
            " them as a PNG mask"
        )
    try:
        top = _FILE.decode(_NOT_FINITE.sub(":null", text))
        shapes = list(_shapes(top if isinstance(top, list) else [top]))
        polygons = [polygon for shape in shapes for polygon in _polygons(shape)]
    except (msgspec.DecodeError, RecursionError) as error:
        problem = first_line(error).replace("`", "")
        raise InputError(f"{path} is not GeoJSON: {problem}; export the contours again") from None
    if shapes and all(shape.type in _WITHOUT_AREA for shape in shapes):
        raise InputError(f"{path} has only points or lines; outline the tissue with polygons")
    return polygons


def _shapes(objects: list[_Object]) -> Iterator[_Object]:
    for each in objects:
        if each.type == "Feature":
            yield from _shapes([each.geometry] if each.geometry else [])
        elif name := _MEMBERS.get(each.type):
            if (members := getattr(each, name)) is None:
                raise msgspec.ValidationError(f"a {each.type} has no {name}")
            yield from _shapes(members)
        else:
            yield each


def _polygons(shape: _Object) -> Iterator[Polygon]:
    if shape.type in _WITHOUT_AREA:
        return
    if shape.type not in ("Polygon", "MultiPolygon"):
        raise msgspec.ValidationError(f"{shape.type[:40]!r} is no kind of geometry")
    try:
        is_one = shape.type == "Polygon"
        parts = (
            [_POLYGON.decode(shape.coordinates)] if is_one else _POLYGONS.decode(shape.coordinates)
        )
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"a {shape.type} has bad coordinates ({error})") from None
    for rings in parts:
        if polygon := [_as_array(ring) for ring in rings if ring]:
            yield polygon


def _as_array(ring: list[_Point]) -> NDArray[np.float64]:
    numbers = chain.from_iterable(map(msgspec.structs.astuple, ring))
    return np.fromiter(numbers, np.float64, 2 * len(ring)).reshape(-1, 2)
