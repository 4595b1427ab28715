"""Stalls as they are shown: with a cause, a message and the evidence."""

from dataclasses import dataclass

from wsiprof.analysis.stalls import Stall
from wsiprof.analysis.timeline import Timeline
from wsiprof.analysis.verdict import judge
from wsiprof.analysis.window import measure


@dataclass(frozen=True)
class Alert:
    """An alert that is `open` is still going on at `end`."""

    start: int
    end: int
    open: bool
    cause: str
    message: str
    evidence: list[str]
    advice: str


def explain(timeline: Timeline, stall: Stall, at: int) -> Alert:
    end = min(at, at if stall.end is None else stall.end)
    verdict = judge(timeline, measure(timeline, stall.start, end))
    cause, advice = verdict.cause, verdict.advice
    if stall.dead:
        cause = "worker-died"
        advice = (
            "The workers are restarted and no tile is lost. If memory ran out, lower --workers."
        )
    elif stall.stopped:
        cause, advice = (
            "worker-frozen",
            "Let the worker go on with kill -CONT, or detach its debugger.",
        )
    elif cause == "model":
        cause = "unknown"  # A model at its usual pace cannot be why batches stopped.
    is_open = stall.end is None or stall.end > at
    return Alert(stall.start, end, is_open, cause, stall.symptom, verdict.evidence, advice)


def alerts_until(timeline: Timeline, at: int) -> list[Alert]:
    stalls = timeline.detector.stalls
    return [explain(timeline, stall, at) for stall in stalls if stall.noticed <= at]
