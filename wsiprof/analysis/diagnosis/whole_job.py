"""The verdict on a watched command as a whole, of which its main loop may be a small part."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.diagnosis.remedies import OUTSIDE_ADVICE
from wsiprof.analysis.diagnosis.steps import Step
from wsiprof.analysis.diagnosis.verdict import Verdict, judge
from wsiprof.analysis.metrics.job import JobPart
from wsiprof.analysis.metrics.window import measure
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.units import SECOND, number, percent

# The stages in which these causes take the loop's own time.
_STAGES = {
    **dict.fromkeys((Cause.POST_PROCESS.key, Cause.WRITE.key), "write"),
    Cause.HOST_PREPROCESS.key: "preprocess",
}
_HEALTHY = (Cause.MODEL.key, Cause.UNKNOWN.key)
_MOST_NAMED = 3
# Of the longest stretch. Less may be a sample or two that strayed over a part's edge.
_LEAST_NAMED = 0.2


def judge_job(
    timeline: Timeline,
    parts: list[JobPart] | None,
    verdict: Verdict,
    shares: Mapping[str, float | None],
    live: bool = False,
) -> Verdict:
    """`verdict` and `shares` are the main loop's.

    Once that has begun, a `live` verdict is no longer about what came before it.
    """
    # With no sign of a Python, it is not known whether there was a loop.
    if not parts or not any(part.name != "before" or part.functions for part in parts):
        return verdict
    main = next((part for part in parts if part.main), None)
    counted = [p for p in parts if p.grows and not (live and main and p.name == "before")]
    outside = [part for part in counted if part is not main]
    whole, spent = (sum(part.seconds for part in each) for each in (counted, outside))
    if main and main.functions and (shares.get(_STAGES.get(verdict.cause, "")) or 0) > 0.5:
        where = f"The loop is most often in {main.functions[0].in_words()}."
        verdict = replace(verdict, evidence=[verdict.evidence[0], where, *verdict.evidence[1:]])
    if spent < max(limit.OUTSIDE_SECONDS, limit.OUTSIDE_NAMED * whole):
        return verdict
    named = _name_the_time(timeline, outside)
    if spent <= limit.OUTSIDE_LEADS * whole:
        others = [*verdict.other_causes, Cause.OUTSIDE_LOOP.key]
        return replace(verdict, other_causes=others, evidence=[*verdict.evidence, named[0][1]])

    share = (
        f"{percent(spent / whole)} of the job's work, {number(spent)} s, is outside its tile loop."
    )
    share = share if main else f"No tile loop was seen in {number(spent)} s of work."
    evidence = [*(sentence for _, sentence in named), share]
    others = []
    if main:
        evidence.append(f"The loop takes {number(main.seconds)} s.")
        # The time between loops is all that the loop's own verdict may have found.
        inner = [c for c in (verdict.cause, *verdict.other_causes) if c != Cause.STARTUP.key]
        if main.seconds >= limit.LOOP_COST * whole:
            others = [cause for cause in inner if cause not in _HEALTHY]
    seconds = sum(part.seconds for part in parts) - named[0][0]
    advice = OUTSIDE_ADVICE if main else "Speed that work up, or do several slides at once."
    if _is_reloading(timeline):
        advice = "Load the model once, and not again for each slide."
    first = Step(Cause.OUTSIDE_LOOP.key, advice, [], None, None, False, None, seconds)
    steps = [first, *(step for step in verdict.steps if step.runs_engine)]
    return Verdict(Cause.OUTSIDE_LOOP.key, evidence, advice, others, steps=steps)


def _is_reloading(timeline: Timeline) -> bool:
    """Whether that takes most of the time between loops, as far back as their spans are kept."""
    log = timeline.command
    loops = sorted((part.start, part.t) for part in log.parts if part.name == "loop")
    between = sum(max(0, later[0] - earlier[1]) for earlier, later in pairwise(loops))
    spent = sum(part.t - part.start for part in log.parts if part.name == "model_reload")
    return spent > max(between / 2, limit.OUTSIDE_SECONDS * SECOND)


def _name_the_time(timeline: Timeline, parts: list[JobPart]) -> list[tuple[float, str]]:
    """The longest stretches, each with its seconds and a sentence."""
    found = []
    for part in parts:
        if part.loop is not None:
            found.append((part.seconds, _describe_loop(timeline, part, part.loop)))
        elif part.functions:
            found += [
                (each.seconds, f"{number(each.seconds)} s {part.label} go to {each.in_words(2)}.")
                for each in part.functions
            ]
        else:
            why = timeline.limits.get("stacks", "no stack was sampled in it")
            text = f"{number(part.seconds)} s are {part.label}, in an unknown function: {why}."
            found.append((part.seconds, text))
    found.sort(reverse=True)
    return [each for each in found[:_MOST_NAMED] if each[0] >= _LEAST_NAMED * found[0][0]]


def _describe_loop(timeline: Timeline, part: JobPart, loop: int) -> str:
    text = f"{number(part.seconds)} s go to the {part.label}"
    if part.functions:
        text += f", in {part.functions[0].in_words()}"
    lanes = [lane for lane in timeline.loops.get(loop, {}).values() if lane.engine]
    cause = judge(lanes[0], measure(lanes[0], 0, timeline.now)).cause if lanes else None
    return f"{text}." if cause in (None, Cause.UNKNOWN.key) else f"{text}; its verdict is {cause}."
