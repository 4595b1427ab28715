"""Coordinates as two columns of text."""

import re
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import PureWindowsPath

import numpy as np

from wsiprof.engine.slides.header import Ints
from wsiprof.engine.tiling.coords.coordinates import MAX_POSITION, MAX_TILES
from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import names_of
from wsiprof.inputs.slide_names import EXTENSIONS, SlideEntry, id_key, slide_id
from wsiprof.inputs.tables import DELIMITERS, Layout, Table, is_pixels, parse_number

_COLUMNS = [(form.format("x"), form.format("y")) for form in ("{}", "coord_{}", "{}_coord")]
_ID_COLUMNS = ("slide_id", "wsi", "image_path", "wsi_path", "slide_path", "sample_id")
# 1,000 and 1.000 are a thousand in some countries and one in others.
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPING = re.compile(r"(?<=[0-9])[\xa0\u202f'](?=[0-9]{3}\b)")


def read_xy_table(path: str, slide: SlideEntry) -> Ints:
    """All of its rows, or those of `slide` where a column names slides."""
    table = Table(path, MAX_TILES, DELIMITERS + " ")  # numpy.savetxt puts a space between.
    header = table.find_header([*chain(*_COLUMNS), *_ID_COLUMNS], _is_point)
    layout = header or table.assume_header(["x", "y"], lambda cell: parse_number(cell) is not None)
    names = next((pair for pair in _COLUMNS if layout and set(pair) <= set(layout.columns)), None)
    if layout is None or names is None:
        raise InputError(
            f"{path} has no columns named x and y; add that header, or give an h5, npz or npy file"
        )
    for name in names:
        if (unit := layout.unit(name)) and not is_pixels(unit):
            raise table.error(layout.start, f"{name} is in {unit[:40]!r}; give pixels of level 0")
    places = [layout.columns[name] for name in names]
    values = array("q")
    for line, cells in _own_rows(table, layout, slide):
        if not header and not values and cells[:2] == ["0", "1"]:
            raise table.error(line, "0 and 1 may be a tile or pandas' header; head the file x,y")
        values.extend([_position(table, line, cells[place]) for place in places])
    return np.array(values, np.int64).reshape(-1, 2)


def _is_point(row: dict[str, str]) -> bool:
    return any(all(parse_number(row.get(n, "")) is not None for n in pair) for pair in _COLUMNS)


def _own_rows(table: Table, layout: Layout, slide: SlideEntry) -> Iterator[tuple[int, list[str]]]:
    column = next((name for name in _ID_COLUMNS if name in layout.columns), None)
    if column is None:
        yield from table.rows(layout)
        return
    own, place = set(names_of(slide)), layout.columns[column]
    is_own: dict[str, bool] = {}
    for line, cells in table.rows(layout):
        if (name := cells[place]) not in is_own:
            if not name:
                raise table.error(line, f"{column} is empty; fill it in or remove the row")
            file = PureWindowsPath(name).name
            bare = slide_id(file) if file.lower().endswith(EXTENSIONS) else file
            is_own[name] = id_key(bare) in own
        if is_own[name]:
            yield line, cells
    if is_own and not any(is_own.values()):
        raise InputError(
            f"{table.path} has no row for {slide.id!r}, only for others such as"
            f" {next(iter(is_own))[:200]!r}; give this slide's coordinates, or remove {column}"
        )


def _position(table: Table, line: int, text: str) -> int:
    if len(text) < 10 and text.isdecimal():
        return int(text)
    if _AMBIGUOUS.fullmatch(text):
        remedy = "write whole pixels with no separator"
        raise table.error(line, f"{text!r} may have thousands or decimals; {remedy}")
    value = parse_number(_GROUPING.sub("", text))
    if value is None or abs(value) > MAX_POSITION or not value.is_integer():
        raise table.error(line, f"{text[:40]!r} is not a position; give whole pixels of level 0")
    return int(value)
