"""What `--apply` changed in a watched command, and what it left."""

from wsiprof.analysis.report.summary_types import Applied, Declined
from wsiprof.analysis.timeline.timeline import Timeline


def applied_changes(timeline: Timeline) -> list[Applied]:
    """One for each setting, though its value may differ from one loader or slide to the next."""
    made = [change for change in timeline.command.changes if change.value is not None]
    rows = []
    for setting in dict.fromkeys(change.setting for change in made):
        own = [change for change in made if change.setting == setting]
        values = sorted({change.value or "" for change in own}, key=lambda text: (len(text), text))
        cosines = (change.least_cosine for change in own if change.least_cosine is not None)
        note = next((change.note for change in own if change.note), None)
        rows.append(Applied(setting, ",".join(values), note, min(cosines, default=None)))
    return rows


def declined_changes(timeline: Timeline) -> list[Declined]:
    changes = timeline.command.changes
    return [Declined(each.setting, each.note or "") for each in changes if each.value is None]


def change_rows(applied: list[Applied], declined: list[Declined]) -> list[tuple[str, str]]:
    made = {each.setting for each in applied}
    refusals = [
        f"{each.setting}{', in part' if each.setting in made else ''}: {each.reason}"
        for each in declined
    ]
    return [
        ("" if number else label, text)
        for label, texts in (("Applied", [*map(_in_words, applied)]), ("Declined", refusals))
        for number, text in enumerate(texts)
    ]


def _in_words(change: Applied) -> str:
    notes = [change.note] if change.note else []
    if change.least_cosine is not None:
        notes.append(
            f"on the first batch, the least cosine with fp32 was {change.least_cosine:.6f}"
        )
    return f"{change.setting}={change.value}" + (f": {'; '.join(notes)}" if notes else "")
