"""Each entry against the baseline: how much faster, in which stage, and what else differed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from wsiprof.analysis.timeline.series import ratio
from wsiprof.compare import estimates, speeds
from wsiprof.compare.differences import Difference, differences
from wsiprof.compare.embeddings import EmbeddingDifference, compare_embeddings
from wsiprof.compare.entries import STAGES, Entry, Stages
from wsiprof.compare.sides import Side
from wsiprof.compare.speeds import Basis

Finding = Literal["faster", "slower", "no clear difference", "cannot judge"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`speedup` is above 1 for faster, and is over the time that `basis` names.

    `change_seconds` is for each part of a watched command.
    `stage` is named only for a clear difference that is not mostly in the number of loops.
    """

    baseline: Entry
    finding: Finding
    basis: Basis
    speedup: float | None
    loop_speedup: float | None
    low: float | None
    high: float | None
    stage: str | None
    change_us_per_tile: Stages
    change_seconds: dict[str, float] | None
    different_work: bool
    differences: list[Difference]
    embeddings: EmbeddingDifference | None


@dataclass(frozen=True)
class Row:
    """`side` counts the arguments from 0. The baseline's own rows have no `comparison`."""

    side: int
    entry: Entry
    comparison: Comparison | None


def compare(sides: Sequence[Side], baseline: int = 0) -> list[Row]:
    return [
        Row(number, entry, None if number == baseline else _against(sides[baseline], side, entry))
        for number, side in enumerate(sides)
        for entry in side
    ]


def _counterpart(baselines: Side, side: Side, entry: Entry) -> Entry:
    alike = [other for other in baselines if other.model == entry.model]
    # A model that was benched twice is paired in order.
    turn = [other is entry for other in side if other.model == entry.model].index(True)
    return alike[min(turn, len(alike) - 1)] if alike else baselines[0]


def _against(baselines: Side, side: Side, entry: Entry) -> Comparison:
    baseline = _counterpart(baselines, side, entry)
    basis = _basis(baseline, entry)
    before, after = baseline.speeds.get(basis), entry.speeds.get(basis)
    speedup = speeds.speedup(before, after) if before and after else None
    in_loop = ratio(entry.tiles_per_second, baseline.tiles_per_second)
    finding: Finding = "cannot judge"
    low = high = None
    if speedup and before and after and before.spread and after.spread:
        low, high = estimates.interval(speedup, after.spread, before.spread)
        finding = "faster" if low > 1 else "slower" if high < 1 else "no clear difference"
    changes = _changes(baseline.us_per_tile, entry.us_per_tile)
    moved = _moved(baseline.job, entry.job)
    sign = {"faster": -1, "slower": 1}.get(finding, 0)
    if speedup and (
        by_loops(baseline, entry, speedup) or not _by_the_loop(speedup, in_loop, moved)
    ):
        sign = 0
    helping = {stage: sign * us for stage, us in changes.items() if us and sign * us > 0}
    found = differences(baseline.facts, entry.facts)
    return Comparison(
        baseline=baseline,
        finding=finding,
        basis=basis,
        speedup=speedup,
        loop_speedup=in_loop,
        low=low,
        high=high,
        stage=max(helping, key=helping.__getitem__, default=None),
        change_us_per_tile=changes,
        change_seconds=moved,
        different_work=any(difference.changes_work for difference in found),
        differences=found,
        embeddings=compare_embeddings(baseline, entry),
    )


def _basis(baseline: Entry, entry: Entry) -> Basis:
    """Work can be put off until the loop is over. A bench result has timed its loop alone."""
    if "bench" in (baseline.kind, entry.kind):
        return "loop"
    return "whole command" if baseline.watched or entry.watched else "loop and finish"


def _by_the_loop(speedup: float, in_loop: float | None, moved: dict[str, float] | None) -> bool:
    """Whether the loop's own change makes over half of the difference, and did not just move."""
    if moved and abs(sum(moved.values())) < abs(moved.get("loop", 0)) / 2:
        return False
    return speedup != 1 and math.log(in_loop or 1) / math.log(speedup) > 0.5


def _moved(
    before: dict[str, float] | None, after: dict[str, float] | None
) -> dict[str, float] | None:
    if before is None or after is None:
        return None
    return {name: after.get(name, 0) - before.get(name, 0) for name in before | after}


def by_loops(baseline: Entry, entry: Entry, speedup: float) -> bool:
    """Whether running more or fewer loops at once makes over half of the difference."""
    more = math.log(entry.loops_at_once / baseline.loops_at_once)
    return speedup != 1 and more / math.log(speedup) > 0.5


def _changes(before: Stages, after: Stages) -> Stages:
    """A stage that only one side has, such as the copy to a GPU, took the other no time."""
    changes: Stages = dict.fromkeys(STAGES)
    if any(before.values()) and any(after.values()):
        for stage in STAGES:
            if (before[stage], after[stage]) != (None, None):
                changes[stage] = (after[stage] or 0) - (before[stage] or 0)
    return changes
