"""One summary for several loops: the lanes of one session, or the ranks of one job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

from wsiprof.analysis.diagnosis.verdict import Verdict
from wsiprof.analysis.report.lanes import loop_seconds, mark_stragglers
from wsiprof.analysis.report.limits import ONE_GPU_LIMITS
from wsiprof.analysis.report.models import add_up
from wsiprof.analysis.report.summary_types import LaneSummary, Summary
from wsiprof.analysis.timeline.series import ratio, sum_of_known

_AVERAGED = (
    *("gpu_busy_fraction", "loader_wait_fraction", "data_pipeline_fraction"),
    *("forward_fraction", "read_amplification"),
)
Noun = Literal["lane", "rank"]


@dataclass(frozen=True)
class Part:
    """A lane or a rank. `lanes` describes its loops. Its clock began `offset_s` after the first."""

    summary: Summary
    lanes: list[LaneSummary]
    offset_s: float = 0


def merge(parts: Mapping[int, Part], noun: Noun, *, rates_add: bool = False) -> Summary:
    """Tiles add up, shares are weighted by time, and the slowest part gives the verdict.

    The rate is over the time in which any loop ran, since the tasks of an array may wait their
    turn. With `rates_add` it is the sum of the parts' own. What is not named here is the slowest's.
    """
    each = {number: part.summary for number, part in parts.items()}
    loops = [
        (part.offset_s + span[0], part.offset_s + span[1])
        for part in parts.values()
        if (span := part.summary.loop_span_s)
    ]
    tiles = sum_of_known(summary.tiles for summary in each.values())
    rate = ratio(tiles, covered_seconds(loops))
    if rates_add:
        rate = sum_of_known(summary.tiles_per_second for summary in each.values())
    timed = {number: one for number, one in each.items() if one.tiles_per_second is not None}
    slowest = min(timed or each, key=lambda number: each[number].tiles_per_second or 0)
    which = f"That is {noun} {slowest}, the slowest of {len(parts)}."
    if tiles is None:
        timed = {number: one for number, one in each.items() if one.loop_span_s}
        slowest = min(timed or each, key=lambda number: each[number].forward_fraction or 0)
        which = f"That is {noun} {slowest}, whose model has the least of its time."

    def mean(values: Iterable[float | None]) -> float | None:
        pairs = [
            (value, loop_seconds(summary) or 1e-9)
            for value, summary in zip(values, timed.values(), strict=True)
            if value is not None
        ]
        return fmean(*zip(*pairs, strict=True)) if pairs else None

    def whose(number: int) -> dict[str, Any]:
        return {noun: number}

    shares: dict[str, Any] = {
        name: mean(getattr(summary, name) for summary in timed.values()) for name in _AVERAGED
    }
    alerts = [
        replace(alert, message=f"{noun} {number}: {alert.message}", **whose(number))
        for number, summary in each.items()
        for alert in summary.alerts
    ]
    return replace(
        each[slowest],
        **shares,
        tiles=tiles,
        timed_batches=sum(summary.timed_batches for summary in each.values()),
        tiles_per_second=rate,
        ceiling_tiles_per_second=_ceiling(each.values(), loops, noun),
        read_amplification_estimated=any(s.read_amplification_estimated for s in each.values()),
        labels=list(dict.fromkeys(label for summary in each.values() for label in summary.labels)),
        loop_fractions={
            stage: mean((summary.loop_fractions or {}).get(stage) for summary in timed.values())
            for stage in each[slowest].loop_fractions or {}
        }
        or None,
        loop_span_s=(min(loops)[0], max(end for _, end in loops)) if loops else None,
        alerts=sorted(alerts, key=lambda alert: alert.start_s),
        verdict=_verdict_for_all(each[slowest], rate, which),
        warnings=list({w.kind: w for summary in each.values() for w in summary.warnings}.values()),
        workers=[
            replace(worker, **whose(number))
            for number, summary in each.items()
            for worker in summary.workers
        ],
        models=add_up(model for summary in each.values() for model in summary.models),
        lanes=mark_stragglers([lane for part in parts.values() for lane in part.lanes]),
    )


def on_shared_gpus(merged: Summary, busy: float | None) -> Summary:
    """For loops that had the same GPU at the same time. `busy` is their share of it together."""
    return replace(
        merged,
        ceiling_tiles_per_second=None,
        gpu_busy_fraction=busy,
        limits=merged.limits | ONE_GPU_LIMITS,
    )


def _ceiling(
    each: Iterable[Summary], loops: Sequence[tuple[float, float]], noun: Noun
) -> float | None:
    if noun == "lane":  # A session's lanes all run at once.
        return sum(filter(None, (summary.ceiling_tiles_per_second for summary in each))) or None
    # Ranks that ran one after another add less than their ceilings.
    ceilings = [c for one in each if one.loop_span_s and (c := one.ceiling_tiles_per_second)]
    overlap = ratio(covered_seconds(loops), sum(end - start for start, end in loops))
    return ratio(ratio(sum(ceilings), len(ceilings)), overlap)


def _verdict_for_all(slowest: Summary, rate: float | None, which: str) -> Verdict:
    """Its predictions are scaled from the slowest part's rate to `rate`, which is everyone's."""
    verdict, own_rate = slowest.verdict, slowest.tiles_per_second

    def for_all(predicted: float | None) -> float | None:
        return predicted * rate / own_rate if predicted and rate and own_rate else None

    return replace(
        verdict,
        evidence=[*verdict.evidence, which],
        predicted_tiles_per_second=for_all(verdict.predicted_tiles_per_second),
        alternatives=[
            replace(other, predicted_tiles_per_second=for_all(other.predicted_tiles_per_second))
            for other in verdict.alternatives
        ],
        steps=[
            replace(step, predicted_tiles_per_second=for_all(step.predicted_tiles_per_second))
            for step in verdict.steps
        ],
    )


def covered_seconds(spans: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one of them was going on."""
    seconds, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
