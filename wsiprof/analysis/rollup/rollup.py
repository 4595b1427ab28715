"""Keeping a long run small: quiet stretches are merged, and stalls and the recent past are not."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.alerts import explain, forget_evidence, known_verdict
from wsiprof.analysis.metrics.job import part_totals
from wsiprof.analysis.metrics.stages import stage_rows
from wsiprof.analysis.metrics.stats import combine, sketch_of
from wsiprof.analysis.metrics.waits import wait_causes
from wsiprof.analysis.report.cohort import is_outlier, slide_cause
from wsiprof.analysis.rollup.merging import Groups, Mask
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, Series
from wsiprof.analysis.timeline.stalls import Stall
from wsiprof.analysis.timeline.timeline import SYSTEM_TABLE, Timeline
from wsiprof.events.samples import number_frames
from wsiprof.units import SECOND

_MARGINS_NS = (2 * SECOND, SECOND, SECOND // 2, SECOND // 4)
# All of a long hang looks like its beginning.
_STALL_DETAIL_NS = 20 * SECOND
_MAX_BUCKETS = 2048
_STACK_SPANS = 16
_WEIGHTS = {ev.SlideOpened: 200, ev.StackSamples: 100, ev.CommandStacks: 100, ev.TilesRead: 5}
_COMMAND_DETAIL_NS = 300 * SECOND
_MAX_STACKS = 500


@dataclass(frozen=True)
class Budget:
    """What keeps opening a session under a second or two. The first five are in readings.

    A session is rolled up once it holds `first`, and again after each `every` more.
    """

    first: int = 150_000
    every: int = 40_000
    recent: int = 50_000
    stalls: int = 60_000
    merged: int = 30_000
    maps: int = 100
    dumps: int = 1000
    verdicts: int = 2000


def weight(event: ev.Event) -> int:
    """What an event costs a reader, in batches. A slide has a map, and must be judged."""
    return _WEIGHTS.get(type(event), 1)


def roll_up(timeline: Timeline, budget: Budget) -> None:
    lanes = timeline.all_lanes
    # Verdicts are reached, and kept, while all their readings are still there.
    for lane in lanes:
        for stall in lane.detector.stalls:
            if known_verdict(lane, stall) is None:
                explain(lane, stall, timeline.now)
        for number in lane.tallies.by_slide:
            slide_cause(lane, number)

    tables = [timeline.system, *(table for lane in lanes for table in lane.tables.values())]
    times = np.sort(np.concatenate([table["t"][np.isnan(table["merged"])] for table in tables]))
    if len(times) > budget.recent:
        recent = min(times[-budget.recent], timeline.now - 2 * limit.RECENT_NS)
        spans, detailed = _spans_to_keep(lanes, times[times < recent], budget.stalls)
        spans = np.hstack([spans, [[recent], [np.inf]]])
        bucket = _bucket_ns(timeline, recent, budget.merged)
        if len(system := timeline.system):
            timeline.merge_system_rows(_group(system, spans, bucket).merge(SYSTEM_TABLE))
        for lane in lanes:
            _merge_lane(lane, spans, bucket)
            lane.blur({s.noticed for s in lane.detector.stalls if s.start < recent} - detailed)
            _merge_stack_samples(lane, recent)
    for lane in lanes:
        _drop_pictures(lane, budget)
        _drop_evidence(lane, budget.verdicts // len(lanes))
    timeline.drop_messages(ev.WorkersStarted)
    _fold_command(timeline)


def _fold_command(timeline: Timeline) -> None:
    """A part is reported when it ends, so the latest minutes may yet change."""
    log, until = timeline.command, timeline.now - _COMMAND_DETAIL_NS
    if log.start is not None and until > (log.totals.t if log.totals else log.start):
        parts = [replace(p, stacks=p.stacks[:_MAX_STACKS]) for p in part_totals(log, until)]
        log.fold(ev.CommandTotals(t=until, parts=parts))


def _spans_to_keep(lanes: list[Lane], times: Floats, rows: int) -> tuple[Floats, set[int]]:
    """Starts and ends around the loop's start and the longest stalls, and which stalls those are.

    The more stalls there are, the less is kept on either side of each.
    """
    now = lanes[0].now
    stalls = [Stall(t, -1, t) for lane in lanes if (t := lane.steady_start) is not None]
    stalls += sorted(
        (s for lane in lanes for s in lane.detector.stalls if s.noticed not in lane.blurred),
        key=lambda stall: stall.start - (stall.end or now),
    )
    starts, ends = np.array([(s.start, s.end or now) for s in stalls], np.float64).reshape(-1, 2).T
    for margin in _MARGINS_NS:
        middles = np.minimum(ends, starts + _STALL_DETAIL_NS) + margin
        firsts = np.array([starts - margin, np.maximum(middles, ends - margin)])
        lasts = np.array([middles, ends + margin])
        costs = (times.searchsorted(lasts) - times.searchsorted(firsts)).sum(axis=0)
        if (fits := costs.cumsum() <= rows).all():
            break
    detailed = {stall.noticed for stall, fit in zip(stalls, fits, strict=True) if fit}
    return np.array([firsts[:, fits].ravel(), lasts[:, fits].ravel()]), detailed


def _bucket_ns(timeline: Timeline, until: float, rows: int) -> int:
    """It only ever doubles, so that a merged row never has to be split."""
    each = sum(
        sum(max(1, len(np.unique(t["worker"]))) if "worker" in t.names else 1 for t in tables)
        for lane in timeline.all_lanes
        if (tables := [table for table in (*lane.tables.values(), timeline.system) if len(table)])
    )
    buckets = min(_MAX_BUCKETS, max(16, rows // max(1, each)))
    bucket = max(lane.bucket_ns for lane in timeline.all_lanes) or SECOND
    while until > buckets * bucket:
        bucket *= 2
    return bucket


def _merge_lane(lane: Lane, spans: Floats, bucket: int) -> None:
    lane.note_wait_causes(wait_causes(lane))
    tables = {name: table for name, table in lane.tables.items() if len(table)}
    groups = {table: _group(table, spans, bucket, lane) for table in tables.values()}
    stages = dict(lane.merged_stages)
    for stage, table, rows, spent in stage_rows(lane, -np.inf, np.inf):
        if len(spent):
            lost = groups[table].joined[rows] & np.isnan(table["merged"][rows])
            stages[stage] = combine([stages.get(stage), sketch_of(spent[lost & ~np.isnan(spent)])])
    merged = {name: groups.pop(table).merge(name) for name, table in tables.items()}
    lane.merge_rows(merged, stages, bucket)


def _group(table: Series, spans: Floats, bucket: int, lane: Lane | None = None) -> Groups:
    """`lane` is the one whose table this is, unless it is the run's."""
    times = table["t"]
    begun, over = (np.sort(edges).searchsorted(times) for edges in spans)
    kept: Mask = begun > over
    kept[0] = True  # Running totals count from their first reading.
    keys = [np.ceil(times / bucket), begun]
    if lane and table is lane.batches:
        kept[: limit.STALL_HISTORY] = True  # A model's first passes are compared.
        stalled = [stall.end for stall in lane.detector.stalls if stall.end is not None]
        kept |= np.isin(times, stalled)
        keys.append(kept.cumsum())
    if "worker" in table.names:
        keys.append(table["worker"])
    if lane and table is lane.jobs:  # Readers differ in what they can measure.
        keys += [np.isnan(table[name]) for name in ("storage_ns", "pixels_decoded")]
    return Groups(table, kept, keys)


def _merge_stack_samples(lane: Lane, until: float) -> None:
    old = [samples for samples in lane.stack_samples if samples.t < until]
    together = defaultdict(list)
    span = 1 << int(max(1, until) // _STACK_SPANS).bit_length()
    for samples in old:
        together[samples.t // span, samples.role].append(samples)
    merged = []
    for group in together.values():
        counts: Counter[tuple[str, ...]] = Counter()
        for samples in group:
            for stack, count in samples.stacks:
                counts[tuple(samples.frames[number] for number in stack)] += count
        frames, stacks = number_frames(counts)
        merged.append(replace(group[-1], start=group[0].start, frames=frames, stacks=stacks))
    lane.merge_stack_samples(until, merged)


def _drop_evidence(lane: Lane, count: int) -> None:
    """Past the first `count` stalls that have lost their readings, only the cause is kept."""
    for stall in [s for s in lane.detector.stalls if s.noticed in lane.blurred][count:]:
        forget_evidence(lane, stall)


def _drop_pictures(lane: Lane, budget: Budget) -> None:
    """The first and the latest slides keep their maps, and the first outliers. So with stacks."""
    count = max(4, budget.maps // len(lane.timeline.lanes))
    numbers, tallies = list(lane.slides), lane.tallies.by_slide
    rates = [tally.tiles * SECOND / tally.loop_ns for tally in tallies.values() if tally.loop_ns]
    usual = float(np.median(rates)) if rates else None
    outliers = [
        number
        for number, opened in lane.slides.items()
        if (opened.map or number in lane.tiles_read)
        and (tally := tallies.get(number))
        and is_outlier(tally.tiles, tally.loop_ns / SECOND, usual)
    ]
    lane.keep_maps({*numbers[: count // 4], *outliers[: count // 4], *numbers[-count // 2 :]})
    lane.keep_dumps(budget.dumps // len(lane.timeline.lanes))
