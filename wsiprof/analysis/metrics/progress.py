"""How far a run has got."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import Dropped, PhaseName, SlideFailed, SlideSkipped
from wsiprof.events.facts import Run
from wsiprof.units import SECOND

PHASE_NAMES: dict[PhaseName, str] = {
    "staging": "staging slides",
    "startup": "starting",
    "model_load": "loading the model",
    "tiling": "finding tissue",
    "compile": "compiling",
    "warmup": "warming up",
    "steady": "running",
    "trace": "tracing kernels",
    "finish": "finishing",
}


@dataclass(frozen=True)
class Progress:
    """`total` is None when the run ends by the clock. With slides yet to open, it is projected."""

    tiles: int | None
    total: int | None
    fraction: float | None
    seconds_left: float | None
    mean_rate: float | None = None


def unopened(timeline: Timeline) -> list[SlideFailed | SlideSkipped]:
    """What became of the slides that were never opened. A slide can also fail once it is read."""
    lanes = timeline.lanes
    return [
        event
        for event in timeline.messages
        if isinstance(event, SlideFailed | SlideSkipped)
        and not (event.lane in lanes and event.slide in lanes[event.lane].slides)
    ]


def slides_given(timeline: Timeline) -> int:
    """Less those that were left to other tasks."""
    left = sum(isinstance(event, SlideSkipped) and event.to_peer for event in timeline.messages)
    return len(timeline.head.slide_paths) - left


def run_progress(
    timeline: Timeline, at: int, recent_rate: float | None = None, loop: int | None = None
) -> Progress:
    """Of all the lanes. Slides differ, so a cohort's ETA goes by the rate since the start."""
    if timeline.head.origin.sampled:
        return Progress(None, None, None, None)
    lanes = (timeline.lanes if loop is None else timeline.loops[loop]).values()
    planned = [
        opened.facts.tiles
        for lane in lanes
        for opened in lane.slides.values()
        if opened.t <= at and opened.facts.tiles is not None
    ]
    told = [event for event in timeline.messages if event.t <= at]
    passed = sum(event.t <= at for event in unopened(timeline))
    tiles = sum(event.tiles for event in told if isinstance(event, Dropped))
    begun = [(lane.batches, done) for lane in lanes if (done := lane.batches.count_until(at))]
    if not begun:
        return progress(timeline.head, tiles, planned, 0, None, passed)
    tiles += sum(int(batches["tiles"][:done].sum()) for batches, done in begun)
    elapsed = float(at - min(batches["compute_start"][0] for batches, _ in begun)) / SECOND
    last = max(lane.accounted_until(at) for lane in lanes)
    mean = tiles * SECOND / max(1, float(last - min(batches["start"][0] for batches, _ in begun)))
    rate = recent_rate if recent_rate is not None and len(timeline.head.slide_paths) == 1 else mean
    return replace(progress(timeline.head, tiles, planned, elapsed, rate, passed), mean_rate=mean)


def progress(
    run: Run,
    tiles: int,
    planned: Sequence[int],
    elapsed: float,
    rate: float | None,
    passed: int = 0,
) -> Progress:
    """`planned` has the tiles of each slide opened, and `passed` more have failed or were skipped.

    `elapsed` counts from the first batch.
    """
    settings = run.typed_settings
    total = fraction = left = None
    if planned and not settings.loop:
        total = round(sum(planned) * max(0, len(run.slide_paths) - passed) / len(planned))
        if not run.sample:
            total = min(total, settings.max_tiles or total)
        fraction = min(1.0, tiles / total) if total else None
        left = max(0, total - tiles) / rate if rate else None
    if duration := settings.duration:
        fraction = max(fraction or 0, min(1.0, elapsed / duration))
        if tiles:
            left = max(0, min(duration - elapsed, duration if left is None else left))
    return Progress(tiles, total, fraction, left)


def phase_seconds(lane: Lane, at: int) -> dict[str, float | None]:
    seconds: dict[str, float | None] = dict.fromkeys(get_args(PhaseName))
    phases = [phase for phase in lane.phases if phase.t <= at]
    for phase, end in zip(phases, [*(later.t for later in phases[1:]), at], strict=True):
        seconds[phase.name] = (seconds[phase.name] or 0) + (end - phase.t) / SECOND
    return seconds
