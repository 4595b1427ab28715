"""What `wsiprof.stage` does under `wsiprof run`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from . import channel, jobs
from .guard import Hook
from .loop import LOOP

HOOK = Hook("named stages")
_MAX_NAME = 60


@contextmanager
def timed(name: str, tiles: int | None) -> Iterator[None]:
    token = HOOK.call(_begin, name, tiles)
    try:
        yield
    finally:
        if token:
            HOOK.call(_end, *token)


def _begin(name: str, tiles: int | None) -> tuple[str, int, dict[str, object]]:
    name = str(name)[:_MAX_NAME].encode(errors="backslashreplace").decode()
    if jobs.in_loader() or name not in ("loader_wait", "forward") or LOOP.in_named_pass:
        return "stage", channel.now(), {"name": name}
    jobs.end_loose_reads()
    if name == "loader_wait":
        return "waited", LOOP.begin_wait(), {}
    facts = LOOP.claim(None, None if tiles is None else int(tiles), None)
    LOOP.in_named_pass = True
    return "pass", channel.now(), facts | {"fed": True}


def _end(kind: str, began: int, facts: dict[str, object]) -> None:
    if kind == "pass":
        LOOP.in_named_pass = False
    elif kind == "waited":
        jobs.end_loose_reads()
        LOOP.note_input()
    channel.send(kind, t=channel.now(), start=began, **facts)
