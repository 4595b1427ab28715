"""The spans of time by which two results can be compared, and which of them is the fair one."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Literal, NamedTuple

from wsiprof.analysis.report.summary_types import Summary
from wsiprof.compare import estimates
from wsiprof.compare.estimates import Spread

#: The loop alone; the loop and what the engine does after it; or a command from start to end.
Basis = Literal["loop", "loop and finish", "whole command"]
# What lies outside the loop happens once, so a run cannot show how it varies. This is assumed.
_OUTSIDE_DEVIATION = 0.05
_FINISH_DEVIATION = 0.10
# Any run takes up to this long to stop its workers, which would blur the ratio of two short ones.
_STOPPING_SECONDS = 0.5
# Imports and weights come from the page cache on one run, and from the disk on another.
_STARTING_DEVIATION = 0.15


class Speed(NamedTuple):
    """`seconds` for `tiles`. `spread` is None where there is too little to judge."""

    seconds: float
    tiles: float
    spread: Spread | None


def of_session(summary: Summary, within: Spread | None, floor: float) -> dict[Basis, Speed]:
    """`within` is how the loop's rate varied during the run."""
    rate, whole = summary.tiles_per_second, summary.end_to_end_seconds
    if (tiles := summary.tiles) is None:
        return {}
    loop = tiles / rate if rate else 0
    if summary.job:
        whole = sum(part.seconds for part in summary.job)

    def speed(seconds: float, *deviations: float) -> Speed:
        """`deviations` are in seconds, for what lies outside the loop."""
        errors = [estimates.assumed(each / seconds) for each in (floor * seconds, *deviations)]
        if within:
            errors.append(within._replace(variance=within.variance * min(1, loop / seconds) ** 2))
        return Speed(seconds, tiles, estimates.combined(*errors))

    speeds: dict[Basis, Speed] = {}
    if whole:
        starting = sum(part.seconds for part in summary.job or () if not part.grows)
        outside = max(0, whole - loop - starting)
        deviations = _STARTING_DEVIATION * starting, _OUTSIDE_DEVIATION * outside
        speeds["whole command"] = speed(whole, *deviations)
    if loop and within:
        finish = max(0, (summary.phases.get("finish") or 0) - _STOPPING_SECONDS)
        speeds["loop"] = speed(loop)
        speeds["loop and finish"] = speed(loop + finish, _FINISH_DEVIATION * finish)
    elif loop:
        speeds["loop"] = speeds["loop and finish"] = Speed(loop, tiles, None)
    return speeds


def pooled(runs: Sequence[Mapping[Basis, Speed]]) -> dict[Basis, Speed]:
    """Of repeated runs."""
    speeds = {}
    for basis in (basis for basis in runs[0] if all(basis in run for run in runs)):
        each = [run[basis] for run in runs]
        rates = [(speed.tiles or 1) / speed.seconds for speed in each]
        spreads = [speed.spread for speed in each if speed.spread]
        spread = estimates.pooled(rates, spreads) if spreads else None
        tiles = each[0].tiles
        speeds[basis] = Speed((tiles or 1) / geometric_mean(rates), tiles, spread)
    return speeds


def speedup(before: Speed, after: Speed) -> float:
    """A command may have had no tiles, and is then judged by its time alone."""
    more = after.tiles / before.tiles if before.tiles and after.tiles else 1
    return more * before.seconds / after.seconds
