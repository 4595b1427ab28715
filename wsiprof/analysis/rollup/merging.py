"""Merging a table's rows, so that whatever is summed over them comes out the same."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.timeline.readings import MergedRows
from wsiprof.analysis.timeline.series import Floats, Series

Mask = NDArray[np.bool_]


class Groups:
    """Rows that have the same keys. A method gives a value for each group, ignoring NaN."""

    def __init__(self, series: Series, kept: Mask, keys: Sequence[NDArray[np.generic]]) -> None:
        alone = np.where(kept, np.arange(len(kept)), -1)
        stacked = np.array([alone, *keys], np.float64)
        self._series = series
        self._order = np.lexsort(stacked)
        changes = np.diff(stacked[:, self._order], prepend=np.nan) != 0
        self._starts = np.flatnonzero(changes.any(axis=0))
        self._weights = np.nan_to_num(series["merged"], nan=1)

    @property
    def joined(self) -> Mask:
        """For each row, whether it has others in its group."""
        sizes = np.diff(self._starts, append=len(self._order))
        joined = np.empty(len(self._order), bool)
        joined[self._order] = np.repeat(sizes > 1, sizes)
        return joined

    def sum(self, values: Floats) -> Floats:
        ordered = values[self._order]
        missing = np.isnan(ordered)
        sums = np.add.reduceat(np.where(missing, 0, ordered), self._starts)
        return np.where(np.logical_and.reduceat(missing, self._starts), np.nan, sums)

    def mean(self, values: Floats, weights: Floats | None = None) -> Floats:
        weights = np.where(np.isnan(values), np.nan, self._weights if weights is None else weights)
        whole = self.sum(weights)
        means = self.sum(values * weights) / np.where(whole > 0, whole, np.nan)
        # Dividing must not disturb a reading that stays alone.
        return np.where(self.least(values) == self.most(values), self.most(values), means)

    def least(self, values: Floats) -> Floats:
        return np.fmin.reduceat(values[self._order], self._starts)

    def most(self, values: Floats) -> Floats:
        return np.fmax.reduceat(values[self._order], self._starts)

    def last(self, values: Floats) -> Floats:
        places = self.most(np.where(np.isnan(values), np.nan, np.arange(len(values))))
        return np.where(np.isnan(places), np.nan, values[np.nan_to_num(places).astype(int)])

    def merge(self, kind: str) -> MergedRows:
        """The new table, in order of time."""
        series, rules = self._series, _RULES.get(kind, _TIMED)
        columns = {
            name: rules.get(name, rules["*"])(self, series[name])
            for name in series.names
            if not np.isnan(series[name]).all()
        }
        columns["t"] = self.most(series["t"])
        count = self.sum(self._weights)
        columns["merged"] = np.where(count > 1, count, np.nan)
        lengths = series["t"] - series["start"] if "start" in series.names else None
        if kind == "gpu_busy":
            columns["fraction"] = self.mean(series["fraction"], lengths)
        elif kind == "batch" and "copy_start" in columns:
            columns["copy_start"][count > 1] = np.nan
        elif lengths is not None and "start" not in rules:
            # Laid end to end, they last as long as they did apart.
            columns["start"] = columns["t"] - self.sum(lengths)
        lasts = self.most(np.arange(len(series), dtype=np.float64)).astype(np.intp)
        order = np.argsort(lasts)
        return MergedRows({name: values[order] for name, values in columns.items()}, lasts[order])


_Rules = dict[str, Callable[[Groups, Floats], Floats]]
_TIMED: _Rules = {
    "*": Groups.sum,
    **dict.fromkeys(("worker", "slide", "job"), Groups.last),
    **dict.fromkeys(("reference_ns", "threads"), Groups.mean),
}
_LAST: _Rules = {"*": Groups.last}
# Running totals lose nothing by being thinned. So are readings whose rare values matter, since a
# mean of those is no sample of them.
_RULES: dict[str, _Rules] = {
    "batch": {
        "*": Groups.sum,
        **dict.fromkeys(("start", "compute_start"), Groups.least),
        **dict.fromkeys(("slide", "index", "x", "y"), Groups.last),
        "ready": Groups.mean,
    },
    "waiting": _LAST | {"start": Groups.last},
    "loader_ended": _LAST,
    "loop_sample": _LAST,
    "gil_probe": _LAST,
    "system_sample": _LAST | {"rss_bytes": Groups.most},
    "gpu_sample": {"*": Groups.mean, "clock_events": Groups.last, "sm_clock_mhz": Groups.last},
    "gpu_busy": _LAST | {"start": Groups.least},
    "gpu_processes": {"*": Groups.mean, "others": Groups.most},
}
