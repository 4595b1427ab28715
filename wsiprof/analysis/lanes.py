"""One summary for a run of several loops, such as torchrun's ranks."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from wsiprof.analysis.series import Floats
from wsiprof.analysis.summary_types import LaneSummary, Summary
from wsiprof.analysis.window import describe

_SUMMED = ("tiles", "timed_batches", "tiles_per_second")
_AVERAGED = (
    *("gpu_busy_fraction", "loader_wait_fraction", "data_pipeline_fraction"),
    *("forward_fraction", "read_amplification"),
)


def merge(lanes: dict[int, Summary], durations: list[dict[str, Floats]], slides: int) -> Summary:
    """Counts and rates add up, shares are averaged, and the slowest lane gives the verdict."""
    each = list(lanes.values())
    slowest = min(lanes, key=lambda lane: lanes[lane].tiles_per_second or 0)

    def measured(name: str) -> list[float]:
        return [value for lane in each if (value := getattr(lane, name)) is not None]

    figures = {name: sum(values) for name in _SUMMED if (values := measured(name))}
    figures |= {name: fmean(values) for name in _AVERAGED if (values := measured(name))}
    verdict, rate = lanes[slowest].verdict, lanes[slowest].tiles_per_second
    scale = figures["tiles_per_second"] / rate if rate else 0

    def for_all(predicted: float | None) -> float | None:
        return predicted * scale if predicted and scale else None

    shares = [lane.loop_fractions for lane in each if lane.loop_fractions]
    names = dict.fromkeys(name for lane in durations for name in lane)
    stages = {
        name: describe(np.concatenate([lane[name] for lane in durations if name in lane]))
        for name in names
    }
    return replace(
        lanes[slowest],
        **figures,  # type: ignore[arg-type]
        slides=slides,
        loop_fractions={
            stage: None if share is None else fmean(lane[stage] or 0 for lane in shares)
            for stage, share in (shares[0] if shares else {}).items()
        }
        or None,
        stages=stages,
        stages_seen=[name for name, stats in stages.items() if stats],
        alerts=sorted(
            (
                replace(alert, lane=number, message=f"lane {number}: {alert.message}")
                for number, lane in lanes.items()
                for alert in lane.alerts
            ),
            key=lambda alert: alert.start_s,
        ),
        verdict=replace(
            verdict,
            evidence=[*verdict.evidence, f"That is lane {slowest}, the slowest of {len(lanes)}."],
            predicted_tiles_per_second=for_all(verdict.predicted_tiles_per_second),
            alternatives=[
                replace(other, predicted_tiles_per_second=for_all(other.predicted_tiles_per_second))
                for other in verdict.alternatives
            ],
        ),
        warnings=list({w.kind: w for lane in each for w in lane.warnings}.values()),
        workers=[
            replace(worker, lane=number)
            for number, lane in lanes.items()
            for worker in lane.workers
        ],
        lanes=[
            LaneSummary(
                lane=number,
                tiles=lane.tiles,
                tiles_per_second=lane.tiles_per_second,
                gpu_busy_fraction=lane.gpu_busy_fraction,
                loader_wait_fraction=lane.loader_wait_fraction,
                cause=lane.verdict.cause,
            )
            for number, lane in lanes.items()
        ],
    )
