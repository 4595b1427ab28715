"""How long each stage took, batch by batch and job by job."""

from collections.abc import Iterator, Sequence

import numpy as np

from wsiprof.analysis.metrics.stats import StageStats, combine, describe, describe_sketch, sketch_of
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, Series
from wsiprof.events.rollups import Sketch
from wsiprof.units import MS

#: Any other stage is one that a script has named.
OWN_STAGES = (
    *("reader_open", "reader_read", "storage", "decode", "worker_batch", "loader_wait"),
    *("ready_wait", "copy", "preprocess", "gpu_decode", "forward", "write", "transform", "collate"),
    *("slide_gap", "loader_start"),
)


def stage_rows(lane: Lane, start: float, end: float) -> Iterator[tuple[str, Series, slice, Floats]]:
    """Each stage, its table, the rows that ended in the span, and their milliseconds."""
    jobs, batches = lane.jobs, lane.batches
    columns: list[tuple[str, Series, str | None]] = [
        ("reader_open", lane.opens, None),
        ("reader_read", jobs, "read_ns"),
        ("storage", jobs, "storage_ns"),
        ("decode", jobs, "decode_ns"),
        ("worker_batch", jobs, None),
        *((stage, batches, f"{stage}_ns") for stage in OWN_STAGES[5:12]),
    ]
    origin = lane.head.origin
    if origin.times_dataset:
        columns += [("transform", jobs, "transform_ns"), ("collate", jobs, "collate_ns")]
    if origin.times_loaders:
        columns += [("slide_gap", batches, None), ("loader_start", lane.loader_starts, None)]
        columns += [
            (f"{name} (named)" if name in OWN_STAGES else name, timed, None)
            for name, timed in lane.named_stages.items()
        ]
    for stage, series, column in columns:
        # A slice of time is no batch, and its length no stage's.
        rows = slice(0, 0) if origin.sampled else series.between(start, end)
        if stage == "slide_gap":
            rows = slice(max(1, rows.start), max(1, rows.stop))
            is_first = (series["index"][rows] == 0) & np.isnan(series["merged"][rows])
            gaps = series["compute_start"][rows] - series["start"][rows]
            spent = np.where(is_first, gaps, np.nan)
        else:
            spent = series[column][rows] if column else series["t"][rows] - series["start"][rows]
        yield stage, series, rows, spent / MS


def stage_durations(lane: Lane, start: int, end: int) -> dict[str, Floats]:
    """Milliseconds of each stage, for the jobs and batches that are known one by one."""
    return {
        stage: spent[~np.isnan(spent) & np.isnan(series["merged"][rows])]
        for stage, series, rows, spent in stage_rows(lane, start, end)
    }


def stage_sketches(lanes: Sequence[Lane]) -> dict[str, Sketch]:
    """Of the whole run."""
    sketches: dict[str, Sketch] = {}
    for lane in lanes:
        for stage, values in stage_durations(lane, 0, lane.now).items():
            parts = sketches.get(stage), lane.merged_stages.get(stage), sketch_of(values)
            sketches[stage] = combine(parts)
    return sketches


def whole_run_stats(lanes: Sequence[Lane]) -> dict[str, StageStats | None]:
    if any(lane.bucket_ns for lane in lanes):
        return {stage: describe_sketch(each) for stage, each in stage_sketches(lanes).items()}
    durations = [stage_durations(lane, 0, lane.now) for lane in lanes]
    return {
        stage: describe(np.concatenate([lane[stage] for lane in durations if stage in lane]))
        for stage in dict.fromkeys(stage for lane in durations for stage in lane)
    }


def stage_stats(lane: Lane, start: int, end: int) -> dict[str, StageStats | None]:
    if lane.bucket_ns and lane.is_whole(start, end):
        return whole_run_stats([lane])
    stats = {}
    for stage, series, rows, spent in stage_rows(lane, start, end):
        measured = ~np.isnan(spent)
        merged = series["merged"][rows][measured]
        if np.isnan(merged).all():
            stats[stage] = describe(spent[measured])
        else:
            count, total = int(np.nan_to_num(merged, nan=1).sum()), float(spent[measured].sum())
            stats[stage] = StageStats(count, total, total / max(1, count))
    return stats
