"""A job whose ranks each wrote a session: what adds up across sessions, beyond their loops."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from wsiprof.analysis.metrics.stats import combine, describe_sketch
from wsiprof.analysis.report.cohort import mark_outliers, outlier_ids, usual_rate
from wsiprof.analysis.report.lanes import describe_lane
from wsiprof.analysis.report.merge import Part, covered_seconds, merge, on_shared_gpus
from wsiprof.analysis.report.models import worst_checks
from wsiprof.analysis.report.summary_types import (
    Cohort,
    LaneSummary,
    Projection,
    Ranks,
    SlideSummary,
    Summary,
)
from wsiprof.analysis.timeline.series import sum_of_known
from wsiprof.events import Status
from wsiprof.events.facts import Run, Share
from wsiprof.events.rollups import Sketch
from wsiprof.settings import Role, flag_of, settings_with
from wsiprof.units import HOUR_SECONDS, plural

_WORST_FIRST: tuple[Status, ...] = ("running", "failed", "interrupted", "complete")
_COUNTS = ("slides", "failed_slides", "failed_tiles", "dropped_events")


@dataclass(frozen=True)
class RankResult:
    """`started_s` is when its run began, by the wall clock, which is all that machines share."""

    share: Share
    run: Run
    started_s: float
    summary: Summary
    stages: dict[str, Sketch]


def merge_ranks(results: Sequence[RankResult]) -> Summary:
    parts = {result.share.rank: result.summary for result in results}
    each, share = list(parts.values()), results[0].share
    began = min(result.started_s for result in results)
    loops = {
        result.share.rank: Part(result.summary, _lanes_of(result), result.started_s - began)
        for result in results
    }
    stages = {
        name: describe_sketch(combine(result.stages.get(name) for result in results))
        for name in dict.fromkeys(name for result in results for name in result.stages)
    }
    missing = [rank for rank in range(share.count) if rank not in parts]
    statuses = {part.status for part in each} | ({"interrupted"} if missing else set())
    problems = [f"rank {rank}: {part.message}" for rank, part in parts.items() if part.message]
    if missing:
        problems.append(f"no session for {plural(len(missing), 'rank')}, such as {missing[0]}")
    rows = [replace(row, rank=rank) for rank, part in parts.items() for row in part.per_slide]
    mark_outliers(rows)
    counts: dict[str, Any] = {name: sum(getattr(part, name) for part in each) for name in _COUNTS}
    flags = unlike_flags([result.run for result in results])
    unlike = [f"the ranks were not all given the same {flag}" for flag in flags]
    merged = replace(
        merge(loops, "rank"),
        **counts,
        status=next(status for status in _WORST_FIRST if status in statuses),
        message="; ".join(problems) or None,
        end_to_end_seconds=max(r.started_s - began + r.summary.end_to_end_seconds for r in results),
        cores_used=sum_of_known(part.cores_used for part in each),
        peak_rss_bytes=max(filter(None, (part.peak_rss_bytes for part in each)), default=None),
        energy_joules=sum_of_known(part.energy_joules for part in each),
        stages=stages,
        stages_seen=[name for name, stats in stages.items() if stats],
        embeddings=[path for part in each for path in part.embeddings],
        checks=worst_checks(check for part in each for check in part.checks),
        failures=[line for part in each for line in part.failures],
        notices=list(dict.fromkeys([*unlike, *(n for s in each for n in s.notices)])),
        limits={subject: why for part in each for subject, why in part.limits.items()},
        per_slide=rows,
        cohort=merge_cohorts(
            [(r.run, r.summary.cohort) for r in results if r.summary.cohort], rows
        ),
        ranks=Ranks(count=share.count, launcher=share.launcher, missing=missing),
    )
    return _count_gpus_once(merged, results)


def _count_gpus_once(merged: Summary, results: Sequence[RankResult]) -> Summary:
    """Where ranks, each with one lane, had the same GPU at the same time."""
    held, busy_seconds = defaultdict(list), 0.0
    loops = defaultdict(list)
    for result in results:
        gpu, summary, start = result.run.machine.gpu, result.summary, result.started_s
        if gpu is None or summary.lanes or not (span := summary.loop_span_s):
            continue
        held[gpu.uuid].append((start, start + summary.end_to_end_seconds))
        loops[gpu.uuid].append((start + span[0], start + span[1]))
        busy_seconds += (summary.gpu_busy_fraction or 0) * (span[1] - span[0])

    def twice(spans: dict[str, list[tuple[float, float]]]) -> float:
        apart = sum(end - start for each in spans.values() for start, end in each)
        return apart - sum(map(covered_seconds, spans.values()))

    if twice(loops) < 1e-3 or not (cohort := merged.cohort):
        return merged
    # A rank's own figure leaves out other processes' kernels, so they add up.
    busy = min(1.0, busy_seconds / sum(map(covered_seconds, loops.values())))
    cohort = replace(cohort, gpu_hours=(cohort.gpu_hours or 0) - twice(held) / HOUR_SECONDS)
    # Each rank measured the whole card's power.
    projection = cohort.projection and replace(cohort.projection, energy_joules=None)
    merged = replace(merged, cohort=replace(cohort, projection=projection), energy_joules=None)
    return on_shared_gpus(merged, merged.gpu_busy_fraction and busy)


def unlike_flags(runs: Sequence[Run]) -> list[str]:
    """One rank may have been run again, and differently."""
    first, *others = (run.typed_settings for run in runs)
    return [
        flag_of(name)
        for name in settings_with(Role.RESULT)
        if any(getattr(other, name) != getattr(first, name) for other in others)
    ]


def _lanes_of(result: RankResult) -> list[LaneSummary]:
    summary, engine = result.summary, result.run.engine
    own = summary.lanes or [describe_lane(0, summary, engine, summary.slides)]
    return [replace(lane, rank=result.share.rank, host=result.run.machine.host) for lane in own]


def merge_cohorts(ranks: Sequence[tuple[Run, Cohort]], rows: list[SlideSummary]) -> Cohort:
    """The tasks of a launch may each have been given other slides."""
    parts = [cohort for _, cohort in ranks]
    done, failed, skipped, empty = (
        sum(getattr(part, name) for part in parts)
        for name in ("done", "failed", "skipped", "empty")
    )
    lists: dict[str, int] = {}
    # Every task of a launch counts the slides of its list that were finished before it.
    earlier: dict[str, list[int]] = defaultdict(list)
    for run, _ in ranks:
        if run.share:
            lists[run.share.cohort_sha256] = run.share.cohort_slides
            if run.share.launch and run.resume:
                earlier[run.share.cohort_sha256].append(run.resume.skipped - run.resume.own)
    skipped -= sum(sum(counts) - min(counts) for counts in earlier.values())
    projected = [part.projection for part in parts if part.projection]
    slides = sum(part.slides for part in parts) if projected else sum(lists.values())
    return Cohort(
        slides=slides,
        done=done,
        failed=failed,
        skipped=skipped,
        left=max(0, slides - done - failed - skipped),
        median_tiles_per_second=usual_rate(rows),
        outliers=outlier_ids(rows),
        eta_seconds=max(filter(None, (part.eta_seconds for part in parts)), default=None),
        gpu_hours=sum_of_known(part.gpu_hours for part in parts),
        gpu_hours_left=sum_of_known(part.gpu_hours_left for part in parts),
        projection=_projection(projected) if projected else None,
        empty=empty,
    )


def _projection(parts: list[Projection]) -> Projection:
    """The job ends with its slowest rank."""
    slowest = max(parts, key=lambda part: part.seconds)
    return replace(
        slowest,
        sampled=sum(part.sampled for part in parts),
        slides=sum(part.slides for part in parts),
        tiles=sum(part.tiles for part in parts),
        gpu_hours=sum_of_known(part.gpu_hours for part in parts),
        energy_joules=sum_of_known(part.energy_joules for part in parts),
    )
