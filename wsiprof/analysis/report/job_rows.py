"""A watched command's parts and its models in words, for the reports and the TUI."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from wsiprof.analysis.metrics.job import JobPart
from wsiprof.analysis.report.summary_types import FeatureCheck, ModelSummary
from wsiprof.units import number, percent, plural

# Each part's role in the palette, and its glyph, so that no meaning rests on colour alone.
_LOOKS = {
    "imports": ("other", "·"),
    "model_load": ("ready_wait", ":"),
    "before": ("loader_wait", "░"),
    "between": ("storage", "▒"),
    "after": ("write", "▚"),
    "exit": ("muted", "_"),
}
_WORTH_A_FUNCTION = 0.05


def look(part: JobPart) -> tuple[str, str]:
    return _LOOKS.get(part.name) or (("forward", "█") if part.main else ("preprocess", "▓"))


def bar_widths(parts: Sequence[JobPart], width: int) -> list[int]:
    """They add up to `width`."""
    ends = [0, *accumulate(part.seconds for part in parts)]
    return [b - a for a, b in pairwise(round(end / (ends[-1] or 1) * width) for end in ends)]


def part_cells(parts: Sequence[JobPart]) -> list[tuple[str, str, str, str]]:
    """Each part's name, its seconds, its share, and what it mostly was."""
    whole, rows = sum(part.seconds for part in parts), []
    for part in parts:
        notes = [] if part.tiles is None else [plural(part.tiles, "tile")]
        if part.functions and part.seconds >= _WORTH_A_FUNCTION * whole:
            first = part.functions[0]
            notes.append(f"{number(first.seconds)} s in {first.in_words()}")
        share = percent(part.seconds / whole)
        rows.append((part.label, f"{part.seconds:,.1f} s", share, "; ".join(notes)))
    return rows


def model_lines(models: Sequence[ModelSummary]) -> list[tuple[str, str]]:
    """One model is described well enough by the rest of a report."""
    lines = [
        f"{each.name}: {plural(each.tiles, 'tile')} in {number(each.forward_seconds)} s"
        for each in models
    ]
    return [("" if n else "Models", line) for n, line in enumerate(lines)] if len(lines) > 1 else []


def check_lines(checks: Sequence[FeatureCheck]) -> list[tuple[str, str]]:
    lines = [
        f"{each.model} in {each.precision} against {each.folder or each.reference}, on"
        f" {plural(each.tiles, 'tile')}: median cosine {each.median_cosine:.6f}, least"
        f" {each.least_cosine:.6f}"
        for each in checks
    ]
    return [("" if n else "Checked", line) for n, line in enumerate(lines)]
