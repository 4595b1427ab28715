"""The names and heads of the two forms that a session file takes."""

from pathlib import Path
from typing import Any

import msgspec

from wsiprof.events.facts import Run

SESSION_FORMAT = "wsiprof-session"
JOURNAL_FORMAT = "wsiprof-journal"
BENCH_FORMAT = "wsiprof-bench"
VERSION = 1

EVENTS_OPEN = b'"events":[\n'
EVENTS_CLOSE = b"]}\n"


def log_path(session: Path) -> Path:
    """Where `run --tui` keeps its command's output."""
    return session.with_name(f"{session.name}.log")


class Stamp(msgspec.Struct):
    """Read before anything else, so that another format or version gets the right message."""

    format: str
    version: int


class Head(Stamp, omit_defaults=True):
    """All of a session but its events. `summary` is a cache, good for that version of `rules`."""

    run: Run
    rules: int | None = None
    summary: dict[str, Any] | None = None
    events: list[msgspec.Raw] = []
