"""The shape of a bench result. What was not measured is None."""

from typing import Literal

import msgspec

from wsiprof.analysis.metrics.stats import StageStats
from wsiprof.events import Ending
from wsiprof.events.facts import Engine, Run, Slide, Staging

FORMAT = "wsiprof-bench"
VERSION = 1


class GpuReadings(msgspec.Struct, frozen=True, kw_only=True):
    """Means of NVML's samples during a pass."""

    utilization: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None


class Pass(msgspec.Struct, frozen=True, kw_only=True):
    """One timed pass over the tiles, from the first job sent to the last batch done.

    `loop_fractions`, `pressure` and `cause` are as in a session's summary. The `resident` values
    are shares of the slide's file in the page cache. A pass with `disturbances` still counts.
    """

    seconds: float
    tiles_per_second: float
    first_batch_seconds: float
    loop_fractions: dict[str, float | None]
    cause: str
    minor_faults: int | None
    major_faults: int | None
    pressure: dict[str, dict[str, dict[str, int | None]]]
    gpu: GpuReadings | None = None
    resident_before: float | None = None
    resident_after: float | None = None
    disturbances: list[str] = []


class Rung(msgspec.Struct, frozen=True, kw_only=True):
    """`tiles_per_second` is that of the median pass. `batch_latency` is a turn of the loop."""

    samples: list[Pass]
    median_seconds: float
    best_seconds: float
    worst_seconds: float
    tiles_per_second: float
    batch_latency: StageStats | None
    peak_gpu_bytes: int | None


class Agreement(msgspec.Struct, frozen=True, kw_only=True):
    """Every pass's embeddings against the first's, whose digest this is.

    `tolerance` is both the relative and the absolute one.
    """

    agree: bool
    max_error: float | None
    tolerance: float
    sha256: str


class Ladder(msgspec.Struct, frozen=True, kw_only=True):
    """One model. `rungs` has "model-only", "cached", "wsi" and, even with no model, "read-only".

    `limited_by` is the step that loses most. `embeddings` are the files that were kept.
    `slide` is as this model read it.
    """

    engine: Engine
    tiles: int
    load_seconds: float | None
    rungs: dict[str, Rung]
    limited_by: Literal["model", "transfer", "reading"]
    explanation: str
    agreement: Agreement | None = None
    embeddings: list[str] = []
    slide: Slide | None = None


class DecodeRung(msgspec.Struct, frozen=True, kw_only=True):
    """The slide's own blocks, `at_once` to a call. `samples` are in tiles' worth a second."""

    device: Literal["cpu", "gpu"]
    threads: int
    at_once: int
    samples: list[float]
    tiles_per_second: float
    blocks_per_second: float


class BenchResult(msgspec.Struct, frozen=True, kw_only=True):
    """`run` is as in a session, with the slide's facts in `slides`, and no `engine`."""

    format: str
    version: int
    status: Ending
    message: str | None = None
    note: str | None
    labels: list[str]
    run: Run
    warmup: int
    repeat: int
    cache_policy: str
    staging: Staging | None = None
    ladders: list[Ladder]
    decode: list[DecodeRung]
    notices: list[str] = []
