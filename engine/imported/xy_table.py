"""Coordinates as two columns of text."""

import re
from array import array

import numpy as np

from wsiprof.engine.imported.coordinates import MAX_POSITION, MAX_TILES
from wsiprof.engine.slides import Ints
from wsiprof.errors import InputError
from wsiprof.tables import DELIMITERS, Table, parse_number

_COLUMNS = [(form.format("x"), form.format("y")) for form in ("{}", "coord_{}", "{}_coord")]
# 1,000 and 1.000 are a thousand in some countries and one in others.
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPING = re.compile(r"(?<=[0-9])[\xa0\u202f'](?=[0-9]{3}\b)")


def read_xy_table(path: str) -> Ints:
    table = Table(path, MAX_TILES, DELIMITERS + " ")  # numpy.savetxt puts a space between.
    header = table.find_header([name for pair in _COLUMNS for name in pair])
    layout = header or table.assume_header(["x", "y"], lambda cell: parse_number(cell) is not None)
    names = next((pair for pair in _COLUMNS if layout and set(pair) <= set(layout.columns)), None)
    if layout is None or names is None:
        raise InputError(
            f"{path} has no columns named x and y; add that header, or give an h5, npz or npy file"
        )
    places = [layout.columns[name] for name in names]
    values = array("q")
    for line, cells in table.rows(layout):
        if not header and not values and cells[:2] == ["0", "1"]:
            raise table.error(line, "0 and 1 may be a tile or pandas' header; head the file x,y")
        values.extend([_position(table, line, cells[place]) for place in places])
    return np.array(values, np.int64).reshape(-1, 2)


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
