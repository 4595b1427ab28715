"""The shape of what `report --json` prints."""

from dataclasses import dataclass, field
from typing import Literal

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.verdict import Alternative, Verdict
from wsiprof.analysis.diagnosis.warnings import RunWarning
from wsiprof.analysis.metrics.job import JobPart
from wsiprof.analysis.metrics.stacks import DumpedStack
from wsiprof.analysis.metrics.stats import StageStats
from wsiprof.analysis.metrics.workers import WorkerTime
from wsiprof.events.facts import KernelTrace


@dataclass(frozen=True)
class AlertSummary:
    """`open` means that the stall had not ended when the session did, or has not yet."""

    start_s: float
    duration_s: float
    cause: str
    message: str
    open: bool
    other_causes: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    advice: str | None = None
    flags: list[str] = field(default_factory=list)
    predicted_tiles_per_second: float | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    stacks: list[DumpedStack] = field(default_factory=list)
    lane: int = 0
    rank: int | None = None


@dataclass(frozen=True)
class LaneSummary:
    """`straggler` says how it holds the others up, if it does."""

    lane: int
    tiles: int | None
    tiles_per_second: float | None
    gpu_busy_fraction: float | None
    loader_wait_fraction: float | None
    cause: str
    device: str | None = None
    slides: int | None = None
    loop_seconds: float | None = None
    straggler: str | None = None
    rank: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class ModelSummary:
    """`tiles` are all the images that it was given, and the rate is over its own time."""

    name: str
    tiles: int
    forward_seconds: float
    tiles_per_second: float | None
    parameters: int | None
    loop: int


@dataclass(frozen=True)
class Applied:
    """A setting that `--apply` changed. `value` lists each that it had, with commas between."""

    setting: str
    value: str
    note: str | None = None
    least_cosine: float | None = None


@dataclass(frozen=True)
class Declined:
    """A setting that `--apply` left as it was, in all of the job or in a part."""

    setting: str
    reason: str


@dataclass(frozen=True)
class Sampled:
    """What `attach` found. Each table's shares add up to 1, and are None if they are not known.

    `loop` has "waiting", "model" and "rest". `workers` has "reading", "transform", "blocked" and
    "queueing", of the time in which they had work. `gpu_utilisation` is the whole device's.
    """

    loop: dict[str, float | None]
    workers: dict[str, float | None]
    gpu_utilisation: float | None


@dataclass(frozen=True)
class FeatureCheck:
    """Some tiles' features, beside those in a tool's `folder`, or in a `reference` precision."""

    model: str
    precision: str
    folder: str | None
    tiles: int
    median_cosine: float
    least_cosine: float
    reference: str | None = None


SlideStatus = Literal["done", "running", "unfinished", "failed", "skipped"]


@dataclass(slots=True)
class SlideSummary:
    """`number` indexes its session's `slide_paths`. `seconds` are the loop's, waits included.

    `failed_coords` are the level-0 origins of the first thousand tiles that failed.
    """

    number: int
    id: str
    lane: int
    status: SlideStatus
    tiles: int | None = 0
    tiles_planned: int | None = None
    failed_tiles: int = 0
    failed_coords: list[tuple[int, int]] = field(default_factory=list)
    seconds: float | None = None
    tiles_per_second: float | None = None
    loader_wait_fraction: float | None = None
    vendor: str | None = None
    block: tuple[int, int] | None = None
    reader: str | None = None
    level: int | None = None
    read_size: int | None = None
    cause: str | None = None
    outlier: bool = False
    message: str | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Projection:
    """The whole cohort on the same lanes, from `sampled` of its `slides`, less start-up.

    `sampling_error_seconds` is half a 95% interval, for the choice of slides alone.
    """

    sampled: int
    slides: int
    tiles: int
    seconds: float
    sampling_error_seconds: float | None
    gpu_hours: float | None
    energy_joules: float | None = None


@dataclass(frozen=True)
class Cohort:
    """`gpu_hours` counts each GPU from the run's start to its end, busy or not.

    Of the slides that are `done`, `empty` had no tiles. Unless they are `listed`, as a watched
    command's are not, `slides` are only those that have been seen so far.
    """

    slides: int
    done: int
    failed: int
    skipped: int
    left: int
    median_tiles_per_second: float | None
    outliers: list[str]
    eta_seconds: float | None
    gpu_hours: float | None
    gpu_hours_left: float | None
    projection: Projection | None
    empty: int = 0
    listed: bool = True


@dataclass(frozen=True)
class Ranks:
    """The job whose sessions were merged. No session was found for those `missing`."""

    count: int
    launcher: str
    missing: list[int]


@dataclass(frozen=True)
class Summary:
    """Fractions are weighted by time over the steady phase. What was not measured is None."""

    status: ev.Status
    message: str | None
    labels: list[str]
    tiles: int | None
    timed_batches: int
    slides: int
    failed_slides: int
    failed_tiles: int
    dropped_events: int
    ceiling_tiles_per_second: float | None
    tiles_per_second: float | None
    end_to_end_seconds: float
    phases: dict[str, float | None]
    gpu_busy_fraction: float | None
    loader_wait_fraction: float | None
    data_pipeline_fraction: float | None
    forward_fraction: float | None
    loop_fractions: dict[str, float | None] | None
    read_amplification: float | None
    read_amplification_estimated: bool
    cores_used: float | None
    peak_rss_bytes: int | None
    stages: dict[str, StageStats | None]
    pressure: dict[str, dict[str, dict[str, int | None]]]
    alerts: list[AlertSummary]
    verdict: Verdict
    embeddings: list[str]
    failures: list[str]
    notices: list[str]
    limits: dict[str, str]
    warnings: list[RunWarning] = field(default_factory=list)
    workers: list[WorkerTime] = field(default_factory=list)
    stacks: dict[str, dict[str, float]] | None = None
    kernel_trace: KernelTrace | None = None
    stages_seen: list[str] = field(default_factory=list)
    lanes: list[LaneSummary] = field(default_factory=list)
    exit_code: int | None = None
    gpu_decode_error: dict[str, float] | None = None
    loop_span_s: tuple[float, float] | None = None
    per_slide: list[SlideSummary] = field(default_factory=list)
    cohort: Cohort | None = None
    ranks: Ranks | None = None
    job: list[JobPart] | None = None
    models: list[ModelSummary] = field(default_factory=list)
    applied: list[Applied] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    sampled: Sampled | None = None
    model_tflops: float | None = None
    card_tflops: float | None = None
    energy_joules: float | None = None
    checks: list[FeatureCheck] = field(default_factory=list)
