"""How far a run has got."""

from collections.abc import Sequence
from dataclasses import dataclass

from wsiprof.events import PhaseName
from wsiprof.events.facts import Run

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

    tiles: int
    total: int | None
    fraction: float | None
    seconds_left: float | None


def progress(
    run: Run, tiles: int, planned: Sequence[int], elapsed: float, rate: float | None
) -> Progress:
    """`planned` has the tiles of each slide tried so far; `elapsed` counts from the first batch."""
    settings = run.settings
    total = fraction = left = None
    if planned and not settings.get("loop"):
        total = round(sum(planned) * len(run.slide_paths) / len(planned))
        total = min(total, settings.get("max_tiles") or total)
        fraction = min(1.0, tiles / total) if total else None
        left = max(0, total - tiles) / rate if rate else None
    if duration := settings.get("duration"):
        fraction = max(fraction or 0, min(1.0, elapsed / duration))
        if tiles:
            left = max(0, min(duration - elapsed, duration if left is None else left))
    return Progress(tiles, total, fraction, left)
