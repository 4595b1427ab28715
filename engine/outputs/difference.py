"""The largest difference between two files of embeddings, a few rows in memory at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.outputs.hdf5 import opened, read_attributes

_VALUES_PER_READ = 1 << 20


class Label(NamedTuple):
    """What a file says of its origin."""

    slide_fingerprint: str | None
    weights_sha256: str | None
    precision: str | None
    model: str | None


class Gap(NamedTuple):
    """`not_finite` counts the shared tiles with NaN or infinity, which `largest` leaves out."""

    shared: int
    unshared: int
    not_finite: int
    largest: float | None


def read_label(path: Path) -> Label:
    stated = read_attributes(path)
    return Label(*(str(stated.get(name, "")) or None for name in Label._fields))


def measure_gap(first: Path, second: Path) -> Gap:
    """Rows are matched by their coordinates. Raises OSError or ValueError for unfit files."""
    with opened(first) as one, opened(second) as other:
        ours, theirs = one[0], other[0]
        our_places, their_places = _places(one[1]), _places(other[1])
        if ours.shape[1] != theirs.shape[1]:
            raise ValueError(f"they have {ours.shape[1]:,} and {theirs.shape[1]:,} features a tile")
        our_rows, their_rows = _matching_rows(our_places, their_places)
        order, step = np.argsort(our_rows), max(1, _VALUES_PER_READ // ours.shape[1])
        largest, not_finite = None, 0
        for start in range(0, len(order), step):
            chunk = order[start : start + step]
            with np.errstate(invalid="ignore"):
                gaps = np.abs(_rows(ours, our_rows[chunk]) - _rows(theirs, their_rows[chunk]))
            finite = np.isfinite(gaps).all(axis=1)
            not_finite += int((~finite).sum())
            if finite.any():
                largest = max(largest or 0.0, float(gaps[finite].max()))
    unshared = len(our_places) + len(their_places) - 2 * len(order)
    return Gap(len(order), unshared, not_finite, largest)


def _places(coords: Any) -> NDArray[Any]:
    """As one complex number, a place can be sorted and matched."""
    return np.asarray(coords[:].astype(np.float64) @ np.array([1, 1j]))


def _matching_rows(
    ours: NDArray[Any], theirs: NDArray[Any]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Given coordinates may repeat a place, whose nth row then matches the other side's nth."""
    our_order, their_order = (np.argsort(places, kind="stable") for places in (ours, theirs))
    ours, theirs = ours[our_order], theirs[their_order]
    repeat = np.arange(len(ours)) - np.searchsorted(ours, ours)
    match = np.searchsorted(theirs, ours) + repeat
    found = match < np.searchsorted(theirs, ours, side="right")
    return our_order[found], their_order[match[found]]


def _rows(features: Any, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    first, last = int(rows.min()), int(rows.max())
    if last - first < 2 * len(rows):  # HDF5 reads a span much faster than a list of rows.
        return np.asarray(features[first : last + 1][rows - first], np.float64)
    ascending, back = np.unique(rows, return_inverse=True)
    return np.asarray(features[ascending][back], np.float64)
