"""How well a rate is known, and the confidence interval of a ratio of two rates.

Everything is on the log scale, where a ratio is a difference and a variance is a relative one.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from wsiprof.analysis.metrics.stats import t_quantile

CONFIDENCE = 0.95
#: Standard deviations between identical runs, which no one run can show from within.
CPU_BOUND_FLOOR = 0.04
GPU_BOUND_FLOOR = 0.01
# A floor is an experience and not a law, so it weighs as much as this many runs.
_FLOOR_FREEDOM = 10


class Spread(NamedTuple):
    """The variance of a log rate, and the degrees of freedom with which it is known."""

    variance: float
    freedom: float


def of_mean(rates: Sequence[float]) -> Spread:
    """From rates that are nearly independent. Unlike their logs, this allows a stalled 0."""
    return Spread(variance(rates) / fmean(rates) ** 2 / len(rates), len(rates) - 1)


def of_median(rates: Sequence[float]) -> Spread:
    mean = of_mean(rates)
    return Spread(mean.variance * (math.pi / 2 if len(rates) > 2 else 1), mean.freedom)


def assumed(deviation: float) -> Spread:
    return Spread(deviation**2, _FLOOR_FREEDOM)


def combined(*parts: Spread) -> Spread:
    """The sum of independent errors, with Welch and Satterthwaite's degrees of freedom."""
    total = sum(part.variance for part in parts)
    weight = sum(part.variance**2 / part.freedom for part in parts)
    return Spread(total, total**2 / weight if weight else math.inf)


def of_lanes(spreads: Sequence[Spread], tiles: Sequence[float]) -> Spread:
    """Lanes share a machine, so their errors add up in full, each by its share of the tiles."""
    parts = [math.sqrt(s.variance) * n / sum(tiles) for s, n in zip(spreads, tiles, strict=True)]
    return Spread(sum(parts) ** 2, spreads[parts.index(max(parts))].freedom)


def pooled(rates: Sequence[float], spreads: Sequence[Spread]) -> Spread:
    """Of the geometric mean of repeated runs.

    Runs that scatter more than expected are believed at once. Runs that agree better may have been
    lucky, so they outweigh the floor only as their number grows.
    """
    if len(rates) == 1:
        return spreads[0]
    seen, repeats = variance(map(math.log, rates)), len(rates) - 1
    expected, freedom = fmean(s.variance for s in spreads), _FLOOR_FREEDOM + repeats
    blended = (expected * _FLOOR_FREEDOM + seen * repeats) / freedom
    return Spread(max(seen, blended) / len(rates), freedom)


def interval(ratio: float, top: Spread, bottom: Spread) -> tuple[float, float]:
    both = combined(top, bottom)
    margin = math.exp(t_quantile(both.freedom) * math.sqrt(both.variance))
    return ratio / margin, ratio * margin
