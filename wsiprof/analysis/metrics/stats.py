"""Statistics of durations, from the values themselves or from counts that can be added up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from wsiprof.analysis.timeline.series import Floats
from wsiprof.events.rollups import Sketch
from wsiprof.units import MS

# The middle of a bin is within 0.5% of all that is in it.
_BIN_RATIO = 1.01
_ZERO_BIN, _LAST_BIN = -1, 5000
_QUANTILES = np.array([0.5, 0.9, 0.95, 0.99])


@dataclass(frozen=True)
class StageStats:
    """Over only a part of what was rolled up, just the first three are known."""

    count: int
    total_ms: float
    mean_ms: float
    stdev_ms: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    max_ms: float | None = None


def sketch_of(milliseconds: Floats) -> Sketch:
    nanoseconds = milliseconds * MS
    places = np.floor(np.log(np.maximum(nanoseconds, 1)) / np.log(_BIN_RATIO))
    bins, counts = np.unique(np.where(nanoseconds < 1, _ZERO_BIN, places), return_counts=True)
    return Sketch(
        bins=bins.astype(int).tolist(),
        counts=counts.tolist(),
        total_ms=float(milliseconds.sum()),
        squares=float(np.square(milliseconds).sum()),
        max_ms=float(milliseconds.max(initial=0)),
    )


def combine(sketches: Iterable[Sketch | None]) -> Sketch:
    present = list(filter(None, sketches))
    counts: dict[int, int] = {}
    for sketch in present:
        for place, count in zip(sketch.bins, sketch.counts, strict=False):
            counts[place] = counts.get(place, 0) + count
    bins = sorted(place for place, count in counts.items() if count > 0)
    return Sketch(
        bins=bins,
        counts=[counts[place] for place in bins],
        total_ms=sum(sketch.total_ms for sketch in present),
        squares=sum(sketch.squares for sketch in present),
        max_ms=max((sketch.max_ms for sketch in present), default=0),
    )


def bin_values(sketch: Sketch) -> Floats:
    """Each bin's middle, in milliseconds."""
    bins = np.clip(np.array(sketch.bins, np.float64), _ZERO_BIN, _LAST_BIN)
    return np.where(bins < 0, 0, np.minimum(_BIN_RATIO ** (bins + 0.5) / MS, sketch.max_ms))


def describe_sketch(sketch: Sketch) -> StageStats | None:
    if not (count := sum(sketch.counts)):
        return None
    ranks, reached = _QUANTILES * (count - 1), np.cumsum(np.array(sketch.counts, np.float64))
    below, above = (
        bin_values(sketch)[np.minimum(reached.searchsorted(whole, "right"), len(reached) - 1)]
        for whole in (np.floor(ranks), np.ceil(ranks))
    )
    p50, p90, p95, p99 = (below + (above - below) * (ranks % 1)).tolist()
    mean = sketch.total_ms / count
    spread = max(0.0, sketch.squares - sketch.total_ms * mean)
    stdev = (spread / (count - 1)) ** 0.5 if count > 1 else None
    return StageStats(count, sketch.total_ms, mean, stdev, p50, p90, p95, p99, sketch.max_ms)


def describe(milliseconds: Floats) -> StageStats | None:
    if not (count := len(milliseconds)):
        return None
    ordered = np.sort(milliseconds)
    p50, p90, p95, p99 = np.interp(_QUANTILES * (count - 1), np.arange(count), ordered).tolist()
    stdev = float(ordered.std(ddof=1)) if count > 1 else None
    total, mean, longest = float(ordered.sum()), float(ordered.mean()), float(ordered[-1])
    return StageStats(count, total, mean, stdev, p50, p90, p95, p99, longest)


# Student's t at 97.5%. It is convex in 1/freedom, so interpolating errs on the wide side.
_T: dict[float, float] = {
    **{math.inf: 1.960, 30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365},
    **{5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706},
}


def t_quantile(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / known for known in _T], list(_T.values())))
