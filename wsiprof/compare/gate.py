"""`--fail-if-slower`: whether anything is surely slower, or could not be judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from wsiprof.compare.comparison import Row


@dataclass(frozen=True)
class Gate:
    """The `reasons` of a gate that passed are what it leaves open."""

    percent: float
    outcome: Literal["passed", "failed", "cannot judge"]
    reasons: list[str]


def judge_gate(rows: Sequence[Row], percent: float) -> Gate:
    """Slower by 10% means that a tile takes 10% longer."""
    slower, unsure = [], []
    for row in rows:
        if (found := row.comparison) is None or found.high is None or found.low is None:
            continue
        if row.entry.problems or found.baseline.problems:
            continue
        # How many tasks of an array ran at once was the scheduler's choice, not the code's.
        queued = row.entry.queued and found.baseline.queued
        loops = row.entry.loops_at_once / found.baseline.loops_at_once if queued else 1
        least, most = (100 * (loops / end - 1) for end in (found.high, found.low))
        if least > percent:
            slower.append(f"{row.entry.name} is slower by {least:,.1f}% to {most:,.1f}%")
        elif most > percent:
            unsure.append(f"{row.entry.name} may yet be up to {most:.1f}% slower")
        if found.different_work:
            unsure.append(f"{row.entry.name} did different work")
    used = [row.comparison.baseline for row in rows if row.comparison]
    baselines = (row.entry for row in rows if row.comparison is None)
    unsure += [f"nothing was compared with {e.name}" for e in baselines if e not in used]
    problems = [f"{row.entry.name} {problem}" for row in rows for problem in row.entry.problems]
    if slower:
        return Gate(percent, "failed", slower + problems)
    return Gate(percent, "cannot judge", problems) if problems else Gate(percent, "passed", unsure)
