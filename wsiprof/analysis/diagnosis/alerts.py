"""Stalls as they are shown: with a cause, a message, the evidence and the stacks."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.verdict import Verdict, judge
from wsiprof.analysis.metrics.window import measure, rate_before
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.stalls import Stall, StallDetector
from wsiprof.events import StackDump

# A viewer would otherwise judge every stall at every frame. A lane that is cleared gets a new
# detector, and so loses its entry.
_VERDICTS: WeakKeyDictionary[StallDetector, dict[Stall, Verdict]] = WeakKeyDictionary()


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


def explain(lane: Lane, stall: Stall, at: int) -> Alert:
    end = min(at, at if stall.end is None else stall.end)
    is_open = stall.end is None or stall.end > at
    # A stall's last readings can arrive a little after its end.
    settled = not is_open and lane.now > end + RECENT_NS
    verdict = known_verdict(lane, stall) if settled else None
    if verdict is None:
        verdict = _judge_stall(lane, stall, end)
        if settled:
            _settled(lane)[stall] = verdict
    dumps = lane.dumps_between(stall.start, end)
    is_still = lane.head.origin.sampled and not stall.has_culprit
    message = "the job stands still" if is_still else stall.symptom
    return Alert(stall.start, end, is_open, message, verdict, dumps)


def _settled(lane: Lane) -> dict[Stall, Verdict]:
    return _VERDICTS.setdefault(lane.detector, {})


def known_verdict(lane: Lane, stall: Stall) -> Verdict | None:
    """The one that was reached once the stall had settled, here or before a roll-up."""
    settled = _settled(lane)
    saved = None if stall in settled else lane.saved_verdicts.get(stall)
    if saved and (verdict := _parse(saved)):
        settled[stall] = verdict
    return settled.get(stall)


def forget_evidence(lane: Lane, stall: Stall) -> None:
    """Keep only the cause of a stall that has a known verdict."""
    if verdict := known_verdict(lane, stall):
        _settled(lane)[stall] = _bare(verdict.cause)


@cache
def _bare(cause: str) -> Verdict:
    return Verdict(cause, [], "See an earlier stall with this cause.")


def _parse(verdict: dict[str, Any]) -> Verdict | None:
    try:
        return msgspec.convert(verdict, Verdict)
    except msgspec.ValidationError:
        return None


def _judge_stall(lane: Lane, stall: Stall, end: int) -> Verdict:
    known = Cause.WORKER_DIED if stall.dead else Cause.WORKER_FROZEN if stall.stopped else None
    # A stopped worker is seen at once, before its stall has any length.
    verdict = judge(lane, measure(lane, min(stall.start, end - 1), end), known)
    # A model at its usual pace cannot be why batches stopped.
    if verdict.cause == Cause.MODEL.key:
        return Verdict(Cause.UNKNOWN.key, verdict.evidence, lane.head.origin.words.see_more)
    verdict = replace(verdict, predicted_speedup=None)  # There is no rate to multiply.
    if verdict.predicted_tiles_per_second and not verdict.flags:
        # What is left of a stall says little about the rate without it, and the time before does.
        rate = rate_before(lane, stall.start) or verdict.predicted_tiles_per_second
        verdict = replace(verdict, predicted_tiles_per_second=rate)
    return replace(verdict, cause=known.key) if known else verdict


def alerts_until(lane: Lane, at: int) -> list[Alert]:
    stalls = lane.detector.stalls
    return [explain(lane, stall, at) for stall in stalls if stall.noticed <= at]
