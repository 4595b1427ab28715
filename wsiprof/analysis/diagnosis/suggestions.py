"""A verdict's advice in words."""

from typing import NamedTuple

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.steps import Step
from wsiprof.analysis.diagnosis.verdict import Alternative, Verdict
from wsiprof.units import number


class Suggestion(NamedTuple):
    """`command` follows the advice, and is to be shown unbroken."""

    text: str
    command: str | None = None


def suggestions(verdict: Verdict, rate: float | None) -> list[Suggestion]:
    """One for the advice, one for each later step, and one for each other alternative."""
    lines = [Suggestion(first_suggestion(verdict, rate))]
    for position, step in enumerate(verdict.steps):
        if position or (step.runs_engine and step.advice != verdict.advice):
            text = _further("Then" if position else "Or", step, rate)
        else:
            text = lines.pop().text
        change = "changes the results" if "fp8" in step.flags else "may change the results a little"
        notes = [change] if step.changes_results else []
        notes += [f"the limit is then {step.binds_next}"] if step.binds_next else []
        text = "; ".join([text.removesuffix("."), *notes]) + "." if notes else text
        lines.append(Suggestion(text, step.command))
    return lines + [
        Suggestion(_further("Or", other, rate))
        for other in verdict.alternatives
        if other.advice not in (step.advice for step in verdict.steps)
    ]


def first_suggestion(verdict: Verdict, rate: float | None, brief: bool = False) -> str:
    """If `brief`, only the flags and what they should gain."""
    advice, predicted = "" if brief else verdict.advice, verdict.rate_if_followed
    return suggestion(verdict.flags, advice, predicted, rate, verdict.predicted_speedup).strip()


def _further(word: str, each: Step | Alternative, rate: float | None) -> str:
    predicted, speedup = each.predicted_tiles_per_second, each.predicted_speedup
    return suggestion(each.flags, f"{word}: {each.advice}", predicted, rate, speedup)


def suggestion(
    flags: list[str],
    advice: str,
    predicted: float | None,
    rate: float | None,
    speedup: float | None = None,
) -> str:
    """The advice as one line, with the flags to try and what they should gain."""
    line = f"{advice} Try {' '.join(flags)}" if flags else advice
    gain = predicted / rate if predicted and rate else speedup
    if not flags and gain and gain < 1 + limit.LOOP_COST:
        return line
    if predicted is None:
        return f"{line.removesuffix('.')}: about {number(gain)}x as fast" if gain else line
    times = f" ({number(gain)}x)" if gain else ""
    return f"{line.removesuffix('.')}: about {number(predicted)} tiles/s{times}"
