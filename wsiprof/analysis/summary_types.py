"""The shape of what `report --json` prints."""

from dataclasses import dataclass, field

from wsiprof import events as ev
from wsiprof.analysis.hazards import Hazard
from wsiprof.analysis.stacks import DumpedStack
from wsiprof.analysis.verdict import Alternative, Verdict
from wsiprof.analysis.window import StageStats
from wsiprof.analysis.workload import WorkerTime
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


@dataclass(frozen=True)
class LaneSummary:
    lane: int
    tiles: int
    tiles_per_second: float | None
    gpu_busy_fraction: float | None
    loader_wait_fraction: float | None
    cause: str


@dataclass(frozen=True)
class Summary:
    """Fractions are weighted by time over the steady phase. What was not measured is None."""

    status: ev.Status
    message: str | None
    labels: list[str]
    tiles: int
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
    warnings: list[Hazard] = field(default_factory=list)
    workers: list[WorkerTime] = field(default_factory=list)
    stacks: dict[str, dict[str, float]] | None = None
    kernel_trace: KernelTrace | None = None
    stages_seen: list[str] = field(default_factory=list)
    lanes: list[LaneSummary] = field(default_factory=list)
    exit_code: int | None = None
    gpu_decode_error: dict[str, float] | None = None
