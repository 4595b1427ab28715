"""Readings as columns, so that any span of time can be summed at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Series:
    """Rows in order of arrival. The first column is the time; None is stored as NaN."""

    def __init__(self, names: Sequence[str]) -> None:
        self._columns = {name: number for number, name in enumerate(names)}
        self._new: list[Sequence[float | None]] = []
        self._data = np.empty((len(names) + 1, 0))
        self._length = 0

    def append(self, row: Sequence[float | None]) -> None:
        self._new.append(row)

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
            grown = np.empty((len(self._data), self._length * 3 // 2))
            grown[:, :old] = self._data[:, :old]
            self._data = grown
        self._data[:-1, old : self._length] = np.array(self._new, np.float64).T
        self._new = []
        # Workers' reports cross on their way, so rows are searched by the latest time so far.
        times = self._data[0, old : self._length]
        floor = self._data[-1, old - 1] if old else -np.inf
        self._data[-1, old : self._length] = np.maximum.accumulate(np.fmax(times, floor))


def total(values: Floats) -> float | None:
    """The sum of what was measured, or None if nothing was."""
    measured = values[~np.isnan(values)]
    return float(measured.sum()) if len(measured) else None


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
