"""What `compare --json` prints."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from wsiprof.compare.comparison import Row
from wsiprof.compare.estimates import CONFIDENCE
from wsiprof.compare.gate import Gate
from wsiprof.events.codec import to_builtins

_ENTRY_KEYS = (
    *("name", "files", "kind", "status", "model", "note", "labels", "problems"),
    *("tiles_per_second", "floor", "cause", "us_per_tile", "loops_at_once", "seconds", "job"),
)


def as_document(rows: Sequence[Row], gate: Gate | None) -> Any:
    positions = {id(row.entry): position for position, row in enumerate(rows)}
    comparisons = [
        {"entry": position}
        | {field.name: getattr(found, field.name) for field in fields(found)}
        | {"baseline": positions[id(found.baseline)]}
        for position, row in enumerate(rows)
        if (found := row.comparison)
    ]
    entries = [{key: getattr(row.entry, key) for key in _ENTRY_KEYS} for row in rows]
    return to_builtins(
        {"confidence": CONFIDENCE, "entries": entries, "comparisons": comparisons, "gate": gate}
    )
