"""Pairing two results' embedding files by slide, and saying what could not be compared."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from wsiprof.compare.entries import Entry
from wsiprof.errors import first_line
from wsiprof.units import plural


@dataclass
class EmbeddingDifference:
    """`max_abs` is over the `tiles` that both sides have, and None if there are none."""

    max_abs: float | None = None
    slides: int = 0
    tiles: int = 0
    unmatched_tiles: int = 0
    not_finite_tiles: int = 0
    notes: list[str] = field(default_factory=list)


def compare_embeddings(baseline: Entry, other: Entry) -> EmbeddingDifference | None:
    if not all(entry.embeddings or entry.resumed_in for entry in (baseline, other)):
        return None
    from wsiprof.engine.outputs.difference import measure_gap

    found = EmbeddingDifference()
    ours, theirs = _locate(baseline, found.notes), _locate(other, found.notes)
    resumed = baseline.resumed_in or other.resumed_in
    for path in [path for path in ours if path in theirs]:
        found.notes.append(
            f"both use {path.parent}, in which one resumed"
            if resumed
            else f"both name {path}, so one overwrote the other"
        )
        ours.remove(path)
        theirs.remove(path)
    by_model = bool(_further_models(baseline) or _further_models(other))
    sides = (baseline, ours), (other, theirs)
    pairs, alone = _pair(*(_slides(*side, found.notes, by_model) for side in sides))
    if alone and (pairs or not found.notes):
        found.notes.append(f"{plural(alone, 'file')} had none of the same slide on the other side")
    for first, second in pairs:
        try:
            gap = measure_gap(first, second)
        except (OSError, ValueError) as error:
            found.notes.append(f"cannot compare {first} and {second}: {first_line(error)}")
            continue
        found.slides += 1
        found.tiles += gap.shared
        found.unmatched_tiles += gap.unshared
        found.not_finite_tiles += gap.not_finite
        if gap.largest is not None:
            found.max_abs = max(found.max_abs or 0.0, gap.largest)
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _locate(entry: Entry, notes: list[str]) -> list[Path]:
    from wsiprof.engine.outputs.layouts import LAYOUTS

    located, home = [], Path(entry.files[0]).parent
    for named in map(Path, entry.embeddings):
        places = (folder / named.name for folder in _folders(home, named.parent))
        try:
            located.append(next(path for path in places if path.is_file()).resolve())
        except StopIteration:
            notes.append(f"{named} is missing")
        except OSError as error:
            notes.append(f"cannot read {named}: {first_line(error)}")
    for resumed in entry.resumed_in:
        if folder := next(filter(os.path.isdir, _folders(home, Path(resumed))), None):
            located += [
                path.resolve() for each in LAYOUTS.values() for path in each.files_in(folder)
            ]
        else:
            notes.append(f"{resumed} is missing")
    return list(dict.fromkeys(located))


def _folders(home: Path, named: Path) -> tuple[Path, ...]:
    """Paths are recorded as they were typed, and a result is often moved with its embeddings."""
    return home / named, named, home / named.name, home.joinpath(*named.parts[-2:])


def _slides(entry: Entry, paths: list[Path], notes: list[str], by_model: bool) -> dict[Path, str]:
    """Which slide each file is of, and perhaps which model, if it is still this entry's."""
    from wsiprof.engine.outputs.difference import read_label

    expected = entry.facts.get(("weights", "sha256")), entry.facts.get(("settings", "precision"))
    slides = {}
    for path in paths:
        try:
            label = read_label(path)
        except (OSError, ValueError) as error:
            notes.append(f"cannot read {path}: {first_line(error)}")
            continue
        said = label.weights_sha256, label.precision
        differs = any(a and b and a != b for a, b in zip(said, expected, strict=True))
        if differs and label.model not in _further_models(entry):
            notes.append(f"{path} was overwritten by a run with other weights or precision")
        else:
            slides[path] = f"{label.slide_fingerprint or path.stem} {by_model and label.model}"
    return slides


def _further_models(entry: Entry) -> list[str]:
    return [word.partition("=")[0] for word in entry.facts.get(("settings", "also_model")) or ()]


def _pair(ours: dict[Path, str], theirs: dict[Path, str]) -> tuple[list[tuple[Path, Path]], int]:
    """The files of the same slide, and how many are left over."""
    free: dict[str, list[Path]] = {}
    for path, slide in theirs.items():
        free.setdefault(slide, []).append(path)
    pairs = []
    for path, slide in ours.items():
        if copies := free.get(slide):
            match = next((copy for copy in copies if copy.name == path.name), copies[0])
            copies.remove(match)
            pairs.append((path, match))
    return pairs, len(ours) + len(theirs) - 2 * len(pairs)
