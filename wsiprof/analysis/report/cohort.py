"""A run slide by slide, and what the rest of its cohort will cost."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from weakref import WeakKeyDictionary

from wsiprof import events as ev
from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.verdict import judge
from wsiprof.analysis.metrics.progress import run_progress, slides_given, unopened
from wsiprof.analysis.metrics.window import measure
from wsiprof.analysis.report.projection import project
from wsiprof.analysis.report.summary_types import Cohort, SlideStatus, SlideSummary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio
from wsiprof.analysis.timeline.tallies import SlideTallies
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events.rollups import SlideTally
from wsiprof.inputs.slide_names import slide_id
from wsiprof.units import HOUR_SECONDS, SECOND

_NOT_BEGUN = SlideTally()
_MAX_LISTED = 1000
# For each slide, its cause and how many of its batches had run. A lane that is cleared gets new
# tallies, and so loses its entry.
_CAUSES: WeakKeyDictionary[SlideTallies, dict[int, tuple[str, int]]] = WeakKeyDictionary()


def known_cause(lane: Lane, number: int) -> str | None:
    """The one that `slide_cause` gave once the slide had settled, here or before a roll-up."""
    tally = lane.tallies.by_slide.get(number, _NOT_BEGUN)
    cause, batches = _CAUSES.get(lane.tallies, {}).get(number, (None, 0))
    return tally.cause or (cause if batches == tally.batches else None)


def slide_cause(lane: Lane, number: int) -> str | None:
    """The verdict on the time that the loop spent on one slide, if that was long enough."""
    tally, known = lane.tallies.by_slide.get(number, _NOT_BEGUN), known_cause(lane, number)
    least = limit.SAMPLED_SLIDE_NS if lane.head.origin.sampled else limit.VERDICT_MIN_NS
    if known or tally.end - tally.since < least:
        return known
    cause = judge(lane, measure(lane, tally.since, tally.end)).cause
    if lane.now > tally.end + limit.RECENT_NS:  # By when its last readings have arrived.
        _CAUSES.setdefault(lane.tallies, {})[number] = cause, tally.batches
    return cause


def slide_rows(timeline: Timeline, judged: bool = True) -> list[SlideSummary]:
    """Every slide that a lane has tried, in the run's order. Judging them is what takes time."""
    told, rows = timeline.messages, []
    failures = {event.slide: event.message for event in told if isinstance(event, ev.SlideFailed)}
    saved = {event.slide for event in told if isinstance(event, ev.EmbeddingsSaved)}
    taken = {event.slide: event.id for event in told if isinstance(event, ev.SlideTaken)}
    saves = timeline.head.typed_settings.embeddings is not None
    for event in unopened(timeline):
        if not (isinstance(event, ev.SlideSkipped) and event.to_peer):
            name = taken.get(event.slide) or _unopened_id(timeline, event.slide)
            message = failures.get(event.slide)
            status: SlideStatus = "skipped" if message is None else "failed"
            rows.append(SlideSummary(event.slide, name, event.lane, status, message=message))
    for lane in timeline.lanes.values():
        tallies, going = lane.tallies.by_slide, lane.is_going
        # When sampling ends, the job is still on its slide.
        latest = lane.slide_at(lane.now) if going or timeline.head.origin.sampled else None
        for number, opened in lane.slides.items():
            facts, tally = opened.facts, tallies.get(number, _NOT_BEGUN)
            if number in failures:
                status = "failed"
            elif facts.batches is None:  # Only a watched script knows when it is done with a slide.
                status = "running" if opened is latest else "done"
            elif tally.batches < facts.batches:
                status = "running" if going else "unfinished"
            elif saves and facts.tiles and number not in saved:
                status = "running" if timeline.status == "running" else "unfinished"
            else:
                is_cut = facts.tiles_available and not timeline.head.sample
                status = "unfinished" if is_cut else "done"
            lost = timeline.failed_tiles.get((lane.number, number), [])
            seconds = tally.loop_ns / SECOND or None
            tiles = None if timeline.head.origin.sampled else tally.tiles
            rows.append(
                SlideSummary(
                    number=number,
                    id=facts.id,
                    lane=lane.number,
                    status=status,
                    tiles=tiles,
                    tiles_planned=facts.tiles,
                    failed_tiles=len(lost),
                    failed_coords=lost[:_MAX_LISTED],
                    seconds=seconds,
                    tiles_per_second=ratio(tiles, seconds),
                    loader_wait_fraction=ratio(tally.wait_ns, tally.loop_ns),
                    vendor=facts.vendor,
                    block=facts.block,
                    reader=facts.reader,
                    level=facts.level,
                    read_size=facts.read_size,
                    cause=slide_cause(lane, number) if judged else known_cause(lane, number),
                    message=failures.get(number),
                )
            )
    rows.sort(key=lambda row: row.number)
    mark_outliers(rows)
    return rows


def _unopened_id(timeline: Timeline, number: int) -> str:
    listed, paths = timeline.head.listed, timeline.head.slide_paths
    if 0 <= number < len(listed):
        return listed[number].id
    return slide_id(paths[number]) if 0 <= number < len(paths) else f"slide {number + 1}"


def usual_rate(rows: Sequence[SlideSummary]) -> float | None:
    rates = [row.tiles_per_second for row in rows if row.tiles_per_second]
    return median(rates) if rates else None


def is_outlier(tiles: int, seconds: float, usual: float | None) -> bool:
    """A tiny slide is always slow for its size, so an outlier must also have cost some time."""
    expected = tiles / usual if usual else seconds
    least = max(limit.OUTLIER_LOST_SECONDS, expected * (limit.OUTLIER_TIMES - 1))
    return seconds - expected >= least


def mark_outliers(rows: Sequence[SlideSummary]) -> None:
    usual = usual_rate(rows)
    for row in rows:
        row.outlier = is_outlier(row.tiles or 0, row.seconds or 0, usual)


def outlier_ids(rows: Sequence[SlideSummary]) -> list[str]:
    """The slowest first."""
    slow = sorted((row for row in rows if row.outlier), key=lambda row: row.tiles_per_second or 0)
    return [row.id for row in slow]


def describe_cohort(timeline: Timeline, rows: Sequence[SlideSummary]) -> Cohort:
    # The ranks of a watched script may all read one slide, which is done when they all are.
    statuses = {
        row.number: row.status for row in sorted(rows, key=lambda row: row.status != "done")
    }
    head, counts = timeline.head, Counter(statuses.values())
    resumed = head.resume.skipped if head.resume else 0
    given = max(slides_given(timeline), len(statuses))
    left = given - counts["done"] - counts["failed"] - counts["skipped"]
    gpus = len({lane.gpu.uuid for lane in timeline.lanes.values() if lane.gpu}) or None
    ended = timeline.end is not None and timeline.status != "interrupted"
    eta = None if ended else run_progress(timeline, timeline.now).seconds_left
    return Cohort(
        slides=given + resumed,
        done=counts["done"],
        failed=counts["failed"],
        skipped=counts["skipped"] + resumed,
        left=left,
        median_tiles_per_second=usual_rate(rows),
        outliers=outlier_ids(rows),
        eta_seconds=eta,
        gpu_hours=gpus and gpus * timeline.now / SECOND / HOUR_SECONDS,
        gpu_hours_left=gpus and eta and gpus * eta / HOUR_SECONDS,
        projection=project(timeline, gpus),
        empty=sum(row.status == "done" and row.tiles_planned == 0 for row in rows),
        listed=head.origin.plans_slides,
    )
