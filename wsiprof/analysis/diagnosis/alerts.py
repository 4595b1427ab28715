"""Stalls as they are shown: with a cause, a message, the evidence and the stacks."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.remedies import UNKNOWN_ADVICE
from wsiprof.analysis.diagnosis.verdict import Verdict, judge
from wsiprof.analysis.metrics.window import measure, rate_before
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.analysis.timeline.stalls import Stall
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import StackDump


@dataclass(frozen=True)
class Alert:
    """An alert that is `open` is still going on at `end`."""

    start: int
    end: int
    open: bool
    message: str
    verdict: Verdict
    dumps: list[StackDump]

    @property
    def cause(self) -> str:
        return self.verdict.cause

    @property
    def evidence(self) -> list[str]:
        return self.verdict.evidence

    @property
    def advice(self) -> str:
        return self.verdict.advice


def explain(timeline: Timeline, stall: Stall, at: int) -> Alert:
    end = min(at, at if stall.end is None else stall.end)
    is_open = stall.end is None or stall.end > at
    # A stall's last readings can arrive a little after its end.
    settled = not is_open and timeline.now > end + RECENT_NS
    verdict = timeline.stall_verdicts.get(stall) if settled else None
    if isinstance(verdict, dict):  # As a roll-up kept it.
        verdict = timeline.stall_verdicts[stall] = _parse(verdict)
    if verdict is None:
        verdict = _judge_stall(timeline, stall, end)
        if settled:
            timeline.stall_verdicts[stall] = verdict
    dumps = timeline.dumps_between(stall.start, end)
    return Alert(stall.start, end, is_open, stall.symptom, verdict, dumps)


def _parse(verdict: dict[str, Any]) -> Verdict | None:
    try:
        return msgspec.convert(verdict, Verdict)
    except msgspec.ValidationError:
        return None


def _judge_stall(timeline: Timeline, stall: Stall, end: int) -> Verdict:
    known = Cause.WORKER_DIED if stall.dead else Cause.WORKER_FROZEN if stall.stopped else None
    # A stopped worker is seen at once, before its stall has any length.
    verdict = judge(timeline, measure(timeline, min(stall.start, end - 1), end), known)
    # A model at its usual pace cannot be why batches stopped.
    if verdict.cause == Cause.MODEL.key:
        return Verdict(Cause.UNKNOWN.key, verdict.evidence, UNKNOWN_ADVICE)
    if verdict.predicted_tiles_per_second and not verdict.flags:
        # What is left of a stall says little about the rate without it, and the time before does.
        rate = rate_before(timeline, stall.start) or verdict.predicted_tiles_per_second
        verdict = replace(verdict, predicted_tiles_per_second=rate)
    return replace(verdict, cause=known.key) if known else verdict


def alerts_until(timeline: Timeline, at: int) -> list[Alert]:
    stalls = timeline.detector.stalls
    return [explain(timeline, stall, at) for stall in stalls if stall.noticed <= at]
