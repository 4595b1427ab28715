"""`--sample`: a whole cohort's cost, from a few tiles of a few of its slides."""

import numpy as np

from wsiprof.analysis.metrics.gpu_work import steady_watts
from wsiprof.analysis.metrics.stats import t_quantile
from wsiprof.analysis.report.summary_types import Projection
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events.facts import Slide
from wsiprof.events.rollups import SlideTally
from wsiprof.units import HOUR_SECONDS, SECOND


def project(timeline: Timeline, gpus: int | None) -> Projection | None:
    """What the sampled slides would cost in full, scaled up by the bytes of the cohort's files."""
    if (cohort := timeline.head.sample) is None:
        return None
    each = [
        (slide.file_bytes or 1, slide.tiles_available or slide.tiles or 0, seconds)
        for lane in timeline.lanes.values()
        for number, opened in lane.slides.items()
        if (seconds := _whole_seconds(lane, slide := opened.facts, number)) is not None
    ]
    if not each:
        return None
    sizes, tiles, costs = np.array(each, np.float64).T
    known_sizes = all(slide.facts.file_bytes for slide in timeline.all_slides)
    scale = cohort.file_bytes / sizes.sum() if known_sizes else cohort.slides / len(each)
    lanes, count = len(timeline.running_lanes), len(each)
    seconds, error = scale * costs.sum() / lanes, None
    if count > 1:
        residuals = costs - sizes * costs.sum() / sizes.sum()
        unseen = max(0, 1 - count / cohort.slides)
        reach = t_quantile(count - 1)
        error = float(reach * residuals.std(ddof=1) * np.sqrt(unseen * count) * scale / lanes)
    watts = steady_watts(timeline.running_lanes)
    return Projection(
        sampled=count,
        slides=cohort.slides,
        tiles=round(scale * tiles.sum()),
        seconds=float(seconds),
        sampling_error_seconds=error,
        gpu_hours=gpus and float(gpus * seconds / HOUR_SECONDS),
        energy_joules=watts and watts * float(seconds),
    )


def _whole_seconds(lane: Lane, slide: Slide, number: int) -> float | None:
    tally = lane.tallies.by_slide.get(number, SlideTally())
    if lane.engine is None or (slide.tiles and not tally.tiles):
        return None
    # So short a run waits for its workers, or finds them ahead, by chance. Their own time is sure.
    running, workers = tally.loop_ns - tally.wait_ns, lane.engine.workers
    reading = tally.job_ns / (slide.extra_decoding or 1)
    spent = max(running, reading / workers) if workers else running + reading
    whole = spent / max(1, tally.tiles) * (slide.tiles_available or slide.tiles or 0)
    # The next slide is tiled while this one runs, so the longer of the two counts.
    return max(whole, slide.tiling_ns or 0) / SECOND
