"""A comparison in words, for the table and the TUI alike."""

import re
from collections.abc import Sequence

from wsiprof.compare.comparison import Comparison, Row, by_loops
from wsiprof.compare.differences import Difference
from wsiprof.compare.embeddings import EmbeddingDifference
from wsiprof.compare.entries import Entry
from wsiprof.units import NA, number, plural, size

HEADINGS = ("Result", "tiles/s", "speed-up", "95% interval", "finding")
DIFFERENT_WORK, UNTRUSTED = "*", "!"
_MOST_LISTED = 3
_WORTH_SAYING = 0.03
_DIGEST = re.compile(r"\b([0-9a-f]{10})[0-9a-f]{22,}\b")

Pairs = list[tuple[str, str]]


def cells(row: Row) -> tuple[str, str, str, str, str]:
    """One for each of the headings."""
    entry, found = row.entry, row.comparison
    name = f"{entry.name} ({len(entry.files)} runs)" if len(entry.files) > 1 else entry.name
    marks = DIFFERENT_WORK if found and found.different_work else ""
    if entry.problems:
        marks += UNTRUSTED
    finding = f"{found.finding if found else 'baseline'} {marks}".rstrip()
    if found is None:
        return name, number(entry.tiles_per_second), "", "", finding
    speedup = NA if found.speedup is None else f"{_ratio(found.speedup)}x"
    span = f"{_ratio(found.low)}-{_ratio(found.high)}" if found.low and found.high else NA
    return name, number(entry.tiles_per_second), speedup, span, finding


def legend(rows: Sequence[Row]) -> str:
    keys = []
    if any(row.comparison and row.comparison.basis == "whole command" for row in rows):
        keys.append("speed-up is of the whole command")
    if any(row.comparison and row.comparison.different_work for row in rows):
        keys.append(f"{DIFFERENT_WORK} different work")
    if any(row.entry.problems for row in rows):
        keys.append(f"{UNTRUSTED} not a sound run")
    return "   ".join(keys)


def title(row: Row) -> str:
    against = f"against {row.comparison.baseline.name}" if row.comparison else "is the baseline"
    return f"{row.entry.name} {against}"


def details(row: Row) -> Pairs:
    entry, found = row.entry, row.comparison
    notes = [text for text in (entry.note, ", ".join(entry.labels)) if text]
    pairs = _listed("Problem", [f"It {problem}" for problem in entry.problems])
    if found is None:
        return [*pairs, ("Verdict", entry.cause or NA), *_listed("Note", notes)]
    if found.different_work:
        groups = (d.name if d.group == "settings" else d.group for d in _of_work(found))
        pairs.append(("Different work", _words(", ".join(dict.fromkeys(groups)))))
    pairs += _beyond_the_loop(entry, found)
    if found.stage:
        pairs.append(("Explained by", _explanation(entry, found, found.stage)))
    elif found.finding in ("faster", "slower") and by_loops(
        found.baseline, entry, found.speedup or 1
    ):
        loops = f"{found.baseline.loops_at_once:.1f} → {entry.loops_at_once:.1f}"
        pairs.append(("Explained by", f"lanes or ranks running at once: {loops}"))
    causes = dict.fromkeys(side.cause or NA for side in (found.baseline, entry))
    pairs.append(("Verdict", " → ".join(causes)))
    if found.embeddings:
        pairs += _listed("Embeddings", _embeddings(found.embeddings))
    for group in dict.fromkeys(difference.group for difference in found.differences):
        lines = [_difference(d) for d in found.differences if d.group == group]
        pairs += _listed(group.capitalize(), lines)
    if not found.differences:
        pairs.append(("Differences", "none in settings, work, code or machine"))
    return pairs + _listed("Note", notes)


def _beyond_the_loop(entry: Entry, found: Comparison) -> Pairs:
    """The times that were judged, where the loop's rate alone would tell another story."""
    before, after = (side.speeds.get(found.basis) for side in (found.baseline, entry))
    if not (before and after and found.speedup):
        return []
    apart = abs(found.speedup / (found.loop_speedup or found.speedup) - 1)
    if found.basis != "whole command" and apart < _WORTH_SAYING:
        return []
    pairs = [(found.basis.capitalize(), f"{number(before.seconds)} → {number(after.seconds)} s")]
    if before.tiles != after.tiles:
        pairs.append(
            ("", f"for {before.tiles:,.0f} → {after.tiles:,.0f} tiles, and judged by the tile")
        )
    if found.loop_speedup:
        rates = (number(side.tiles_per_second) for side in (found.baseline, entry))
        pairs.append(("Loop alone", f"{' → '.join(rates)} tiles/s ({_ratio(found.loop_speedup)}x)"))
    moved = sorted((found.change_seconds or {}).items(), key=lambda item: -abs(item[1]))
    least = _WORTH_SAYING * max(before.seconds, after.seconds)
    lines = [f"{_words(name)} {_signed(s)} s" for name, s in moved if abs(s) >= least]
    return pairs + ([("Time moved", ", ".join(lines))] if lines else [])


def _of_work(found: Comparison) -> list[Difference]:
    return [difference for difference in found.differences if difference.changes_work]


def _explanation(entry: Entry, found: Comparison, stage: str) -> str:
    before, after = (number(side.us_per_tile[stage] or 0) for side in (found.baseline, entry))
    whole = sum(filter(None, found.change_us_per_tile.values()))
    part = found.change_us_per_tile[stage] or 0
    change = f"{_signed(part)}; all stages {_signed(whole)}"
    return f"{_words(stage)}: {before} → {after} µs a tile ({change})"


def _embeddings(found: EmbeddingDifference) -> list[str]:
    lines = ["not compared"]
    if found.max_abs is not None:
        gap = f"largest difference {found.max_abs:.3g}" if found.max_abs else "identical"
        tiles = plural(found.tiles - found.not_finite_tiles, "tile")
        lines = [f"{gap} over {tiles} of {plural(found.slides, 'slide')}"]
    if found.not_finite_tiles:
        lines.append(f"NaN or infinity in {plural(found.not_finite_tiles, 'tile')}")
    if found.unmatched_tiles:
        lines.append(f"{plural(found.unmatched_tiles, 'tile')} on one side only")
    return lines + _few(found.notes)


def _difference(difference: Difference) -> str:
    name, before, after = difference.name, difference.baseline, difference.value
    if isinstance(before, dict) and isinstance(after, dict):
        before, after = (
            {key: value for key, value in ours.items() if theirs.get(key) != value}
            for ours, theirs in ((before, after), (after, before))
        )
    if isinstance(before, list) and isinstance(after, list):
        # Of a cohort's many values, the shared ones would push the telling ones out of sight.
        shared = ["the shared ones"] if any(value in after for value in before) else []
        before, after = (
            [value for value in ours if value not in theirs] + shared
            for ours, theirs in ((before, after), (after, before))
        )
    if difference.group == "applied":
        before, after = before or "not asked for", after or "not asked for"
    shown = [_value(name, value) for value in (before, after)]
    if shown[0] == shown[1]:
        shown = [str(before), str(after)]
    return f"{_words(name)}: {shown[0]} → {shown[1]}"


def _value(name: str, value: object) -> str:
    match value:
        case None:
            return NA
        case bool():
            return "yes" if value else "no"
        case int() if name.endswith("_bytes"):
            return size(value)
        case list() | tuple():
            return ", ".join(_few([_value(name, each) for each in value]))
        case dict():
            return "; ".join(f"{key} {_value(key, each)}" for key, each in value.items())
    return _DIGEST.sub(r"\1", str(value))


def _few(items: list[str]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"and {more:,} more"] if more > 0 else items


def _listed(label: str, lines: list[str]) -> Pairs:
    return [("" if position else label, line) for position, line in enumerate(lines)]


def _ratio(value: float) -> str:
    return f"{value:.2g}" if value < 0.1 else f"{value:.2f}" if value < 10 else number(value)


def _signed(value: float) -> str:
    return ("-" if value < 0 else "+") + number(abs(value))


def _words(key: str) -> str:
    return key.replace("_", " ")
