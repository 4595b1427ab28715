"""The model's rate of arithmetic, and the energy that the GPUs drew."""

from collections.abc import Iterable

import numpy as np

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.units import SECOND


def model_tflops(lane: Lane) -> float | None:
    """While the model runs, as it was timed alone."""
    flops = lane.ceiling.flops_per_tile if lane.ceiling else None
    return flops * lane.model_alone / 1e12 if flops and lane.model_alone else None


def energy_joules(lanes: Iterable[Lane]) -> float | None:
    """Of each whole card, between its first sample of power and its last."""
    joules = []
    for lane in _one_a_card(lanes):
        times = lane.gpu_samples["t"][~np.isnan(lane.gpu_samples["power_w"])]
        if len(times) < 2:
            return None
        joules.append(_watts(lane, times[0], times[-1]) * (times[-1] - times[0]) / SECOND)
    return float(sum(joules)) if joules else None


def steady_watts(lanes: Iterable[Lane]) -> float | None:
    """Of all the cards together, from each loop's start to its last batch."""
    each = [
        _watts(lane, lane.steady_start, lane.batches["t"][-1])
        for lane in _one_a_card(lanes)
        if lane.steady_start is not None and len(lane.batches)
    ]
    return sum(each) if each and np.isfinite(each).all() else None


def _one_a_card(lanes: Iterable[Lane]) -> Iterable[Lane]:
    return {lane.gpu.uuid: lane for lane in lanes if lane.gpu}.values()


def _watts(lane: Lane, start: float, end: float) -> float:
    return float(spans.gauge_mean(lane.gpu_samples, "power_w", np.array([start, end], float))[0])
