"""What holds a run back, with the evidence, and what to try."""

from dataclasses import dataclass, field

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.causes import Cause, find_causes
from wsiprof.analysis.diagnosis.pipeline import measure_pipeline
from wsiprof.analysis.diagnosis.remedies import Remedy
from wsiprof.analysis.diagnosis.rules.workers import gpu_decoding
from wsiprof.analysis.diagnosis.steps import Step, binding_cause, plan_steps
from wsiprof.analysis.metrics.gpu_work import model_tflops
from wsiprof.analysis.metrics.window import Window
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.units import MS, number, percent

_OF_WORKERS = (Cause.DECODE, Cause.TRANSFORM, Cause.COLLATE, Cause.UNKNOWN)


@dataclass(frozen=True)
class Alternative:
    advice: str
    flags: list[str]
    predicted_tiles_per_second: float | None
    predicted_speedup: float | None = None


@dataclass(frozen=True)
class Verdict:
    """`evidence` is a list of sentences, the most telling first.

    `predicted_speedup` is over the present rate, and is given where that is not known.
    """

    #: The key of a `Cause`, or of one that only a later release knows.
    cause: str
    evidence: list[str]
    advice: str
    other_causes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    predicted_tiles_per_second: float | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    predicted_speedup: float | None = None

    @property
    def rate_if_followed(self) -> float | None:
        """A healthy run's prediction is its ceiling, which no advice leads to."""
        is_ceiling = self.cause == Cause.MODEL.key and not self.flags
        return None if is_ceiling else self.predicted_tiles_per_second


def judge(
    lane: Lane, window: Window | None, leading: Cause | None = None, *, with_steps: bool = False
) -> Verdict:
    """`leading` is a cause that is known to hold, and goes first whatever it cost."""
    if window is None or (engine := lane.engine_during(window.start, window.end)) is None:
        return Verdict(
            Cause.UNKNOWN.key, [lane.head.origin.words.no_loop], "A verdict needs tiles to run."
        )
    if not leading and (early := _too_early(lane, window)):
        return early
    opened = lane.slide_at(window.end)
    case = Case(lane, window, engine, opened.facts if opened else None)
    found = find_causes(case)
    if waits_for_starts := _workers_keep_up(case):
        found = {cause: each for cause, each in found.items() if cause not in _OF_WORKERS}
    ranked = sorted(found, key=lambda cause: (cause is not leading, -found[cause].cost))
    # A brief interruption is always named, but is no verdict on the rest of the run.
    weighty = [
        cause
        for cause in ranked
        if not cause.value.interrupts or cause is leading or found[cause].cost >= limit.LOOP_COST
    ]
    first, finding = (
        (weighty[0], found[weighty[0]]) if weighty else _without_fault(case, waits_for_starts)
    )
    cure = first.remedy(case, finding)
    if not weighty and (marking := _how_to_mark_model(case)):
        cure = Remedy(marking)
    others: dict[Cause, Finding] = {
        cause: found[cause]
        for cause in ranked
        if cause not in (first, Cause.UNKNOWN)
        and (cause.value.interrupts or found[cause].cost >= limit.WORTH_NAMING)
    }
    also = [
        next(line for line in each.evidence if line != case.waiting) for each in others.values()
    ]
    alternatives = [_as_alternative(case, other) for other in cure.alternatives]
    if first.value.from_outside:
        # What flags can mend may gain far more, though no rate can be foretold meanwhile.
        cures = (cause.remedy(case, each) for cause, each in others.items())
        alternatives += [
            _as_alternative(case, c._replace(predicted=None)) for c in cures if c.flags
        ]
    if hidden := _hidden_cause(case, first, cure):
        others.setdefault(hidden, finding)
    steps = plan_steps(case, first, cure, others) if with_steps else []
    advised = vars(_as_alternative(case, cure))
    has_nothing_to_offer = cure.predicted is None and not cure.flags
    # With no fault to mend, the engine is one more thing to try, and no answer to the evidence.
    is_aside = steps and steps[0].runs_engine and first in (Cause.MODEL, Cause.UNKNOWN)
    if steps and has_nothing_to_offer and not is_aside:
        advised = {name: getattr(steps[0], name) for name in advised}
    return Verdict(
        steps=steps,
        cause=first.key,
        evidence=list(dict.fromkeys(finding.evidence + also + _named_stages(case))),
        other_causes=[cause.key for cause in others],
        alternatives=alternatives,
        **advised,
    )


def _too_early(lane: Lane, window: Window) -> Verdict | None:
    length, origin = window.end - window.start, lane.head.origin
    # A watched pass is seen only when it ends, so until then the time looks like one long wait.
    is_unseen = not (origin.own_loop or lane.batches.count_until(window.end))
    if length < limit.VERDICT_MIN_NS:
        evidence = f"Only {number(length / MS)} ms of the loop were timed."
        return Verdict(Cause.UNKNOWN.key, [evidence], f"Run for longer, {origin.words.run_longer}.")
    if is_unseen and length < limit.WATCHED_FIRST_BATCH_NS:
        return Verdict(Cause.UNKNOWN.key, ["The first batch has not ended."], "Wait for it.")
    return None


def _workers_keep_up(case: Case) -> bool:
    """Whether a watched loop waits only for its loaders' first batches, and for chance delays."""
    if case.origin.own_loop or not (case.starved and case.engine.workers):
        return False
    if case.share("forward") < limit.MODEL_WITH_FAST_WORKERS:
        return False
    return (pipeline := measure_pipeline(case)) is not None and pipeline.workers_share < 0.5


def _hidden_cause(case: Case, first: Cause, cure: Remedy) -> Cause | None:
    """Slow workers keep nobody waiting while the loop is slower still."""
    after, busy = cure.after, case.window.workers.busy or 0
    if after is None or case.starved or first is Cause.MODEL or busy < limit.HIDDEN_BUSY:
        return None
    hidden = binding_cause(case, after)
    return hidden if after.workers_share > 0.5 and hidden is not first else None


def _named_stages(case: Case) -> list[str]:
    """A script's own stages, where they are long enough to matter."""
    shares = {
        name: (case.readings(timed, "t") - case.readings(timed, "start")).sum()
        / (case.window.end - case.window.start)
        for name, timed in case.lane.named_stages.items()
    }
    return [
        f"The stage {name!r} takes {percent(share)} of the time."
        for name, share in shares.items()
        if share >= limit.LOOP_COST
    ]


def _as_alternative(case: Case, cure: Remedy) -> Alternative:
    flags = [str(flag) for flag in cure.flags]
    return Alternative(cure.advice, flags, *case.foretell(cure.predicted))


def _how_to_mark_model(case: Case) -> str | None:
    """Where tiles are going through a model that was not seen."""
    return case.origin.words.mark_model if case.rate and not case.engine.has_model else None


def _without_fault(case: Case, waits_for_starts: bool) -> tuple[Cause, Finding]:
    forward, rate, ceiling = case.share("forward"), case.rate, case.lane.model_alone
    if not case.origin.warms_up:  # Its ceiling comes from the same passes, and proves nothing.
        ceiling = None
    if case.origin.sampled and case.window.shares["forward"] is None:
        return _unknown("Without stacks, the model cannot be told from the rest of the loop.")
    if _how_to_mark_model(case):
        return _unknown(
            f"No model was seen, and the loop waits only {percent(case.wait)} of the time."
        )
    share = f"The model takes {percent(forward)} of the loop's time"
    if waits_for_starts:
        waiting = f"It waits {percent(case.wait)} of the time, though the workers can keep up."
        return Cause.MODEL, Finding(forward, [f"{share}.", waiting])
    if case.share("forward", "preprocess", "gpu_decode") < limit.MODEL_FORWARD or case.starved:
        stage = max((name for name in case.window.shares if name != "forward"), key=case.share)
        if stage == "other" and not rate:
            return _unknown(
                "No batch has ended in this span, so its time is not yet accounted for."
            )
        return _unknown(f"{share}, and {stage.replace('_', ' ')} {percent(case.share(stage))}.")
    evidence = f"{share}."
    if ceiling and rate > limit.OVER_CEILING * ceiling:
        evidence = f"{share}. It outruns its ceiling, so something slowed the warm-up."
    elif ceiling:
        evidence = f"{share} and runs at {percent(rate / ceiling)} of its ceiling."
        # A CPU's speed drifts, and a model that never left its cores is the limit all the same.
        split = None if case.on_gpu else case.loop_split
        computing = split is not None and split.cpu >= limit.MODEL_FORWARD
        if rate < limit.MODEL_OF_CEILING * ceiling and not computing:
            return _unknown(
                evidence, "Nothing that was measured says why it is slower than in warm-up."
            )
    return Cause.MODEL, Finding(forward, [evidence, *gpu_decoding(case), *_arithmetic(case.lane)])


def _arithmetic(lane: Lane) -> list[str]:
    ours, card = model_tflops(lane), lane.ceiling and lane.ceiling.card_tflops
    if not (ours and card):
        return []
    return [
        f"It does {number(ours)} TFLOP/s, {percent(ours / card)} of the {number(card)} that the"
        " card sustains in fp16."
    ]


def _unknown(*evidence: str) -> tuple[Cause, Finding]:
    return Cause.UNKNOWN, Finding(0, list(evidence))
