"""The earlier part of a long run, which takes the place of its readings in the session."""

from typing import Any

import msgspec

from wsiprof.events.base import Event


class PackedRows(Event, frozen=True, kw_only=True):
    """A table of readings, as columns of zlib-compressed little-endian float64, NaN for unknown.

    `table` is a kind of event, or "stage:" and the name of a script's stage. A row whose `merged`
    is set stands for that many readings.
    """

    table: str
    rows: int
    columns: dict[str, bytes]


class Sketch(msgspec.Struct, frozen=True, kw_only=True):
    """Durations, counted by bin. Bin n is from 1.01^n ns up to the next, and bin -1 is for 0."""

    bins: list[int]
    counts: list[int]
    total_ms: float
    squares: float
    max_ms: float


class SlideTally(msgspec.Struct, frozen=True, kw_only=True):
    """The sums of one slide's batches and jobs. Its latest pass ran from `since` to `end`.

    `cause` is kept once it has been judged.
    """

    tiles: int = 0
    batches: int = 0
    loop_ns: int = 0
    wait_ns: int = 0
    job_ns: int = 0
    since: int = 0
    end: int = 0
    cause: str | None = None


class KeptStall(msgspec.Struct, frozen=True, kw_only=True):
    """`verdict` was reached on the full readings, which are still there if `detailed`."""

    start: int
    noticed: int
    end: int | None
    usual_interval_ns: int | None
    stopped: tuple[int, ...]
    dead: tuple[int, ...]
    stopped_pids: tuple[int, ...]
    verdict: dict[str, Any] | None = None
    detailed: bool = False


class DetectorState(msgspec.Struct, frozen=True, kw_only=True):
    """What the search for stalls needs in order to go on."""

    intervals: list[int]
    expected: int | None
    last_batch: int | None
    first_batch_ns: int
    gap_open: bool
    model_ran: bool
    stopped: tuple[int, ...]
    dead: tuple[int, ...]
    pids: list[int]
    jobs: list[int] = []
    entered: int | None = None
    away: bool = False


class Rollup(Event, frozen=True, kw_only=True):
    """Ends a lane's packed rows. Those that are merged cover at most `bucket_ns` each.

    `stages` has the durations that went into merged rows, and `slides` the sums of all the rows.
    """

    rules: int
    bucket_ns: int
    stages: dict[str, Sketch]
    slides: dict[int, SlideTally]
    stalls: list[KeptStall]
    detector: DetectorState
    gil_holders: list[str | None]
