"""The Trace Event Format's records, and tracks on which slices nest as Perfetto requires."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from wsiprof.analysis.timeline.series import Floats

Record = dict[str, Any]


class Slice(NamedTuple):
    """Times are nanoseconds. `parts` follow one another, and are cut to fit inside."""

    name: str
    start: float
    end: float
    args: Record | None = None
    parts: Sequence["Slice"] = ()


def _microseconds(nanoseconds: float) -> int:
    # Whole numbers, since a fraction's rounding could make neighbouring slices overlap.
    return max(0, round(nanoseconds / 1000))


class Process:
    """A group of tracks. Each method yields the records that draw something in it."""

    def __init__(self, pid: int, name: str, tids: "count[int]") -> None:
        self._pid, self._name, self._tids = pid, name, tids

    def heading(self) -> Iterator[Record]:
        yield from self._named("process", self._name, {"pid": self._pid}, self._pid)

    def track(self, name: str, slices: Iterable[Slice]) -> Iterator[Record]:
        """Slices come in order of their start. One that would cross another gets a further row."""
        open_ends: dict[int, list[tuple[int, bool]]] = {}
        for piece in slices:
            start = _microseconds(piece.start)
            end = max(start, _microseconds(piece.end))
            tid = next((tid for tid, ends in open_ends.items() if _fits(ends, start, end)), None)
            if tid is None:
                open_ends[tid := next(self._tids)] = []
                row = f"{name} ({len(open_ends)})" if len(open_ends) > 1 else name
                yield from self._named("thread", row, {"pid": self._pid, "tid": tid}, tid)
            # Nothing else may nest in a slice that has parts, as it could cross one of them.
            open_ends[tid].append((end, not piece.parts))
            yield self._complete(tid, piece, start, end)
            for part in piece.parts:
                first, last = (
                    min(end, max(start, _microseconds(t))) for t in (part.start, part.end)
                )
                if last > first:
                    yield self._complete(tid, part, first, last)
                    start = last

    def counter(self, name: str, unit: str, edges: Floats, values: Floats) -> Iterator[Record]:
        """Perfetto joins the name and the unit. A value holds until the next one."""
        last = None
        for time, value in zip(edges, values.round(3), strict=False):
            if math.isfinite(value) and value != last:
                last, at = float(value), _microseconds(time)
                yield {"ph": "C", "pid": self._pid, "name": name, "ts": at, "args": {unit: last}}

    def _complete(self, tid: int, piece: Slice, start: int, end: int) -> Record:
        place = {"pid": self._pid, "tid": tid, "ts": start, "dur": end - start}
        args = {"args": piece.args} if piece.args else {}
        return {"ph": "X", "name": piece.name, **place, **args}

    @staticmethod
    def _named(kind: str, name: str, ids: Record, order: int) -> Iterator[Record]:
        yield {"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}}
        yield {"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": order}}


def _fits(open_ends: list[tuple[int, bool]], start: int, end: int) -> bool:
    while open_ends and open_ends[-1][0] <= start:
        open_ends.pop()
    return not open_ends or (open_ends[-1][1] and end <= open_ends[-1][0])
