"""Readings as columns, so that any span of time can be summed at once."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_Number = TypeVar("_Number", int, float)


MAX_PACKED_ROWS = 1_000_000
# Rows take ten times the memory as tuples.
_MAX_PENDING = 4096
_MAX_COLUMNS = 64


class Series:
    """Rows in order of arrival. The first column is the time; None is stored as NaN.

    Only a roll-up fills the `derived` columns, and "merged", which counts the readings in a row.
    """

    def __init__(self, names: Sequence[str], derived: Sequence[str] = ()) -> None:
        self.names = (*names, *derived, "merged")
        self._given = len(names)
        self._columns = {name: number for number, name in enumerate(self.names)}
        self._new: list[Sequence[float | None]] = []
        self._data = np.empty((len(self.names) + 1, 0))
        self._length = 0

    def append(self, row: Sequence[float | None]) -> None:
        self._new.append(row)
        if len(self._new) > _MAX_PENDING:
            self._absorb()

    def load(self, columns: Mapping[str, Floats]) -> None:
        """Replace every row."""
        self._new, self._length = [], len(columns["t"])
        self._data = np.empty((len(self._data), self._length))
        for name, number in self._columns.items():
            self._data[number] = columns.get(name, np.nan)
        self._index_from(0)

    def pack(self) -> dict[str, bytes]:
        return {
            name: zlib.compress(self[name].astype("<f8").tobytes(), 1)
            for name in self.names
            if not np.isnan(self[name]).all()
        }

    def count(self, rows: slice = slice(None)) -> int:
        """The readings that these rows stand for."""
        return int(np.nan_to_num(self["merged"][rows], nan=1).sum())

    def __len__(self) -> int:
        return self._length + len(self._new)

    def __getitem__(self, name: str) -> Floats:
        self._absorb()
        return self._data[self._columns[name], : self._length]

    def count_until(self, time: float) -> int:
        self._absorb()
        return int(self._data[-1, : self._length].searchsorted(time, side="right"))

    def between(self, start: float, end: float) -> slice:
        """The rows with a time after `start`, up to and including `end`."""
        return slice(self.count_until(start), self.count_until(end))

    def around(self, start: float, end: float) -> slice:
        """`between`, and the row on either side."""
        rows = self.between(start, end)
        return slice(max(0, rows.start - 1), rows.stop + 1)

    def increase(self, name: str) -> float | None:
        """How much a running total grew from its first reading to its last."""
        values = self[name][~np.isnan(self[name])]
        return float(values[-1] - values[0]) if len(values) > 1 else None

    def _absorb(self) -> None:
        if not self._new:
            return
        old, self._length = self._length, len(self)
        if self._length > self._data.shape[1]:
            grown = np.empty((len(self._data), self._length * 5 // 4))
            grown[:, :old] = self._data[:, :old]
            self._data = grown
        self._data[: self._given, old : self._length] = np.array(self._new, np.float64).T
        self._data[self._given :, old : self._length] = np.nan
        self._new = []
        self._index_from(old)

    def _index_from(self, old: int) -> None:
        # Workers' reports cross on their way, so rows are searched by the latest time so far.
        times = self._data[0, old : self._length]
        floor = self._data[-1, old - 1] if old else -np.inf
        self._data[-1, old : self._length] = np.maximum.accumulate(np.fmax(times, floor))


def unpack(rows: int, columns: Mapping[str, bytes]) -> dict[str, Floats]:
    """The reverse of `Series.pack`. Raises `ValueError` for damage."""
    if not 0 < rows <= MAX_PACKED_ROWS or "t" not in columns or len(columns) > _MAX_COLUMNS:
        raise ValueError("not a table of readings")
    try:
        return {
            name: np.frombuffer(zlib.decompressobj().decompress(packed, 8 * rows), "<f8", rows)
            for name, packed in columns.items()
        }
    except zlib.error as error:
        raise ValueError(str(error)) from None


def total(values: Floats) -> float | None:
    """The sum of what was measured, or None if nothing was."""
    measured = values[~np.isnan(values)]
    return float(measured.sum()) if len(measured) else None


def sum_of_known(values: Iterable[_Number | None]) -> _Number | None:
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
