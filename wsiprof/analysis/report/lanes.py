"""Each of several loops in a line, and which of them hold the others up."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.report.summary_types import LaneSummary, Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio
from wsiprof.events.facts import Engine
from wsiprof.units import NA, SECOND


def loop_seconds(summary: Summary) -> float:
    return summary.loop_span_s[1] - summary.loop_span_s[0] if summary.loop_span_s else 0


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
        loop_seconds=loop_seconds(summary) or None,
    )


def pace_of(lane: Lane) -> LaneSummary:
    """What `describe_lane` gives, less all that is too slow to work out for every frame."""
    tiles, began = lane.tiles_until(lane.now), lane.steady_start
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
