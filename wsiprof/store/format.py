"""The names and heads of the two forms that a session file takes."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from wsiprof.events.facts import Run
from wsiprof.events.rollups import Sketch

SESSION_FORMAT = "wsiprof-session"
JOURNAL_FORMAT = "wsiprof-journal"
BENCH_FORMAT = "wsiprof-bench"
VERSION = 1

EVENTS_OPEN = b'"events":[\n'
EVENTS_CLOSE = b"]}\n"


def log_path(session: Path) -> Path:
    """Where `run --tui` keeps its command's output."""
    return session.with_name(f"{session.name}.log")


def rank_path(session: Path, rank: int) -> Path:
    """Where one of several ranks that were given the same `--out` writes."""
    return session.with_name(f"{session.stem}.rank{rank}{session.suffix}")


def common_path(rank: Path) -> Path:
    """The reverse of `rank_path`."""
    return rank.with_name(re.sub(r"\.rank\d+(?=(\.[^.]*)?$)", "", rank.name) or rank.name)


def earlier_path(session: Path) -> Path:
    """A free name for an earlier attempt. The ranks of one attempt still make a job."""
    common = common_path(session)
    ending = session.name.removeprefix(common.stem)
    names = (session.with_name(f"{common.stem}.earlier{n}{ending}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def rank_paths(session: Path) -> list[Path]:
    """Those that exist, in order."""
    pattern = re.compile(rf"{re.escape(session.stem)}\.rank(\d+){re.escape(session.suffix)}")
    try:
        matches = [(pattern.fullmatch(path.name), path) for path in session.parent.iterdir()]
    except OSError:
        return []
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


class Stamp(msgspec.Struct):
    """Read before anything else, so that another format or version gets the right message."""

    format: str
    version: int


class Head(Stamp, omit_defaults=True):
    """All of a session but its events. `summary` is a cache, good for that version of `rules`.

    So is `stages`, which a rank keeps so that its percentiles can be merged with others'.
    `generation` counts the times that the events were rolled up and written anew.
    """

    run: Run
    rules: int | None = None
    summary: dict[str, Any] | None = None
    events: list[msgspec.Raw] = []
    generation: int = 0
    stages: dict[str, Sketch] | None = None
