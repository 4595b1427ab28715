"""What a report says was not measured, or only estimated, and why."""

from wsiprof.analysis.metrics.window import Window
from wsiprof.analysis.thresholds import OVER_CEILING
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.units import SECOND

ONE_GPU_LIMITS = {
    "ceiling": "loops share a GPU, so the model was never alone on it",
    "GPU busy of a lane": "loops share a GPU, so only the figure for all of them is sure",
}


def limits(lane: Lane, window: Window | None) -> dict[str, str]:
    """The recorded limits, and those that show only in the figures."""
    recorded = dict(lane.timeline.limits)
    if lane.gpu:  # An earlier loop may have run on the CPU.
        recorded.pop("GPU", None)
    explained = recorded.keys() & {"NVML", "GPU samples", "GPU busy"}
    if lane.gpu and window and window.gpu_busy is None and not explained:
        recorded["GPU busy"] = "the loop ran for less than one of NVML's samples, about 0.2 s"
    rate = (window.tiles_per_second or 0) if window else 0
    if lane.shares_gpu:
        recorded |= ONE_GPU_LIMITS
    elif lane.ceiling and rate > OVER_CEILING * lane.ceiling.tiles_per_second:
        recorded["ceiling"] = "too low, since the run passed it; something slowed the warm-up"
    if lane.bucket_ns:
        recorded["detail"] = (
            f"earlier quiet stretches are rolled up to {lane.bucket_ns // SECOND} s; totals are"
            " exact, and percentiles within 1%"
        )
    if lane.engine:
        why, has_reads = lane.head.origin.limits, bool(lane.slides)
        is_estimated = has_reads and window and window.workers.read_amplification is not None
        reasons = {
            "tiles": why.tiles,
            "ceiling": why.ceiling if lane.model_alone else None,
            "model": None if lane.engine.has_model else why.no_model,
            "slide reads": None if has_reads else why.no_reads,
            "read amplification": why.read_amplification if is_estimated else None,
        }
        if why.ceiling and lane.engine.has_model and lane.model_is_crowded:
            reasons["ceiling"] = (
                "the model queued for its cores, so its passes do not show its pace"
            )
        recorded |= {subject: reason for subject, reason in reasons.items() if reason}
    return recorded
