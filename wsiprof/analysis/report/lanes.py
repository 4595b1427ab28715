"""One summary for several loops: the lanes of one session, or the ranks of one job."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.report.summary_types import LaneSummary, Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio
from wsiprof.events.facts import Engine
from wsiprof.units import NA, SECOND

_AVERAGED = (
    *("gpu_busy_fraction", "loader_wait_fraction", "data_pipeline_fraction"),
    *("forward_fraction", "read_amplification"),
)
ONE_GPU_LIMITS = {
    "ceiling": "loops share a GPU, so the model was never alone on it",
    "GPU busy of a lane": "loops share a GPU, so only the figure for all of them is sure",
}


def merge(parts: dict[int, Summary], noun: str, rate: float | None) -> Summary:
    """Tiles add up, shares are weighted by time, and the slowest part gives the verdict.

    `rate` is theirs together. What is not named here is the slowest's.
    """
    timed = {number: part for number, part in parts.items() if part.tiles_per_second is not None}
    slowest = min(timed or parts, key=lambda number: parts[number].tiles_per_second or 0)
    verdict, own_rate = parts[slowest].verdict, parts[slowest].tiles_per_second

    def mean(values: Iterable[float | None]) -> float | None:
        pairs = [
            (value, _loop_seconds(part) or 1e-9)
            for value, part in zip(values, timed.values(), strict=True)
            if value is not None
        ]
        return fmean(*zip(*pairs, strict=True)) if pairs else None

    def for_all(predicted: float | None) -> float | None:
        return predicted * rate / own_rate if predicted and rate and own_rate else None

    figures = {name: mean(getattr(part, name) for part in timed.values()) for name in _AVERAGED}
    return replace(
        parts[slowest],
        **figures,  # type: ignore[arg-type]
        tiles=sum(part.tiles for part in parts.values()),
        timed_batches=sum(part.timed_batches for part in parts.values()),
        tiles_per_second=rate,
        read_amplification_estimated=any(p.read_amplification_estimated for p in parts.values()),
        labels=list(dict.fromkeys(label for part in parts.values() for label in part.labels)),
        loop_fractions={
            stage: mean((part.loop_fractions or {}).get(stage) for part in timed.values())
            for stage in parts[slowest].loop_fractions or {}
        }
        or None,
        alerts=sorted(
            (
                replace(alert, message=f"{noun} {number}: {alert.message}", **{noun: number})  # type: ignore[arg-type]
                for number, part in parts.items()
                for alert in part.alerts
            ),
            key=lambda alert: alert.start_s,
        ),
        verdict=replace(
            verdict,
            evidence=[*verdict.evidence, f"That is {noun} {slowest}, the slowest of {len(parts)}."],
            predicted_tiles_per_second=for_all(verdict.predicted_tiles_per_second),
            alternatives=[
                replace(other, predicted_tiles_per_second=for_all(other.predicted_tiles_per_second))
                for other in verdict.alternatives
            ],
        ),
        warnings=list({w.kind: w for part in parts.values() for w in part.warnings}.values()),
        workers=[
            replace(worker, **{noun: number})
            for number, part in parts.items()
            for worker in part.workers
        ],
    )


def _loop_seconds(part: Summary) -> float:
    return part.loop_span_s[1] - part.loop_span_s[0] if part.loop_span_s else 0


def covered_seconds(spans: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one of them was going on."""
    seconds, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds


def describe_lane(number: int, summary: Summary, engine: Engine | None, slides: int) -> LaneSummary:
    return LaneSummary(
        lane=number,
        tiles=summary.tiles,
        tiles_per_second=summary.tiles_per_second,
        gpu_busy_fraction=summary.gpu_busy_fraction,
        loader_wait_fraction=summary.loader_wait_fraction,
        cause=summary.verdict.cause,
        device=engine.device if engine else None,
        slides=slides,
        loop_seconds=_loop_seconds(summary) or None,
    )


def pace_of(lane: Lane) -> LaneSummary:
    """What `describe_lane` gives, less all that is too slow to work out for every frame."""
    tiles, began = int(lane.batches["tiles"].sum()), lane.steady_start
    seconds = None if began is None else (lane.accounted_until(lane.now) - began) / SECOND
    return LaneSummary(
        lane=lane.number,
        tiles=tiles,
        tiles_per_second=ratio(tiles, seconds) if tiles else None,
        gpu_busy_fraction=None,
        loader_wait_fraction=None,
        cause=NA,
        device=lane.engine.device if lane.engine else None,
        slides=len(lane.slides),
        loop_seconds=seconds,
        rank=lane.head.share.rank if lane.head.share else None,
    )


def mark_stragglers(lanes: Sequence[LaneSummary]) -> list[LaneSummary]:
    """A lane straggles if it is slower than the others, or has to work long after them."""
    marked = []
    for lane in lanes:
        others = [other for other in lanes if other is not lane and other.tiles_per_second]
        rate, seconds, why = lane.tiles_per_second, lane.loop_seconds or 0, None
        if others and rate is not None and seconds >= limit.STRAGGLER_SECONDS:
            # A lane that had next to nothing to do sets no pace.
            paced = [o for o in others if (o.loop_seconds or 0) >= limit.STRAGGLER_SECONDS]
            usual = median(other.tiles_per_second or 0 for other in paced or [lane])
            longest = max(other.loop_seconds or 0 for other in others)
            if rate < limit.STRAGGLER_SHARE * usual:
                why = f"runs at {rate / usual:.0%} of the others' rate"
            elif longest < min(limit.STRAGGLER_SHARE * seconds, seconds - limit.STRAGGLER_SECONDS):
                why = f"works {seconds - longest:,.0f} s longer than any other"
        marked.append(replace(lane, straggler=why))
    return marked
