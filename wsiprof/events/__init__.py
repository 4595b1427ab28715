"""The raw readings of a run. Alerts and verdicts are derived from these and never stored in them.

Every time is in nanoseconds of the monotonic clock since the run began. `t` is when the thing
ended or was read. What is unknown is None, never 0.
"""

from typing import Literal

from wsiprof.events.base import Emit as Emit
from wsiprof.events.base import Event as Event
from wsiprof.events.base import RunClock as RunClock
from wsiprof.events.base import kind_name as kind_name
from wsiprof.events.facts import Engine, Gpu, KernelTrace, Slide, SlideMap
from wsiprof.events.rollups import PackedRows as PackedRows
from wsiprof.events.rollups import Rollup as Rollup
from wsiprof.events.samples import GpuBusy as GpuBusy
from wsiprof.events.samples import GpuIdentified as GpuIdentified
from wsiprof.events.samples import GpuProcesses as GpuProcesses
from wsiprof.events.samples import GpuSample as GpuSample
from wsiprof.events.samples import GpuUnused as GpuUnused
from wsiprof.events.samples import LoopSample as LoopSample
from wsiprof.events.samples import Pressure as Pressure
from wsiprof.events.samples import StackDump as StackDump
from wsiprof.events.samples import StackSamples as StackSamples
from wsiprof.events.samples import SystemSample as SystemSample

PhaseName = Literal[
    "staging", "startup", "model_load", "tiling", "compile", "warmup", "steady", "trace", "finish"
]
Ending = Literal["complete", "interrupted", "failed"]
Status = Literal["running", "complete", "interrupted", "failed"]
RESOURCES = ("cpu", "memory", "io")


class Phase(Event, frozen=True, kw_only=True):
    """The run enters a phase, which lasts until the next one."""

    name: PhaseName


class EngineReady(Event, frozen=True, kw_only=True):
    """The input was accepted and the model is loaded."""

    engine: Engine
    gpu: Gpu | None = None


class Ceiling(Event, frozen=True, kw_only=True):
    """The model alone, timed on dummy tensors. If `graphed`, full batches run as a CUDA graph."""

    tiles_per_second: float
    batch_ns: int
    batches: int
    graphed: bool = False


class DecodeChecked(Event, frozen=True, kw_only=True):
    """How far the GPU's decoding of some detailed blocks is from the CPU's, in levels of 255."""

    slide: int
    max_error: int
    mean_error: float


class SlideOpened(Event, frozen=True, kw_only=True):
    """A slide was tiled. `slide`, here and in other events, indexes the run's `slide_paths`.

    In a watched run it was first read, and has no map.
    """

    slide: int
    facts: Slide
    map: SlideMap | None = None


class TilesRead(Event, frozen=True, kw_only=True):
    """Parts of a watched slide that were read for the first time, on a 96 x 96 grid, row by row."""

    slide: int
    cells: list[int]


class LaneStarted(Event, frozen=True, kw_only=True):
    """A process of a watched command began a loop. It may take over a lane that has ended."""

    pid: int


class LaneEnded(Event, frozen=True, kw_only=True):
    """One of several engines has gone. The others go on."""

    status: Ending
    message: str | None = None


class LoaderStarted(Event, frozen=True, kw_only=True):
    """A DataLoader that was started at `start` gave its first batch."""

    start: int


class LoaderEnded(Event, frozen=True, kw_only=True):
    """A DataLoader had no more batches."""


class StageTimed(Event, frozen=True, kw_only=True):
    """A `wsiprof.stage` of the script's own."""

    name: str
    start: int


class SlideTaken(Event, frozen=True, kw_only=True):
    """A slide of another task's share was taken, and is added to the run's `slide_paths`."""

    slide: int
    path: str
    id: str


class OverviewProgress(Event, frozen=True, kw_only=True):
    """How much of a slide's overview is built, where that takes over a second."""

    slide: int
    fraction: float


class SlideFailed(Event, frozen=True, kw_only=True):
    """It could not be opened, or its embeddings were unfit to save."""

    slide: int
    message: str


class SlideSkipped(Event, frozen=True, kw_only=True):
    """With --resume, a slide turned out on opening to be finished already.

    Or it is left `to_peer`, another task of the launch, and is then no part of this run.
    """

    slide: int
    to_peer: bool = False


class TilesFailed(Event, frozen=True, kw_only=True):
    """Tiles that could not be read, as level-0 origins. They get no embedding."""

    slide: int
    coords: list[tuple[int, int]]
    message: str


class EmbeddingsSaved(Event, frozen=True, kw_only=True):
    slide: int
    path: str
    tiles: int


class WorkersStarted(Event, frozen=True, kw_only=True):
    """The reader processes, by worker number. They replace any earlier ones."""

    pids: list[int]


class WorkerDied(Event, frozen=True, kw_only=True):
    worker: int
    exit_code: int


class ReaderOpen(Event, frozen=True, kw_only=True):
    worker: int
    slide: int
    start: int


class WorkerBatch(Event, frozen=True, kw_only=True):
    """One job of one worker: a few blocks or regions, read and cut into tiles.

    `read_ns` is storage plus decoding, which only the blocks reader can tell apart. `tiles` are
    those that this job completes, and `pixels_covered` is their area at the read level.
    `kernel_ns` is part of `cpu_ns`. `disk_bytes` missed the page cache. `reference_ns` is a fixed
    decode, timed after the job. `held_ns` is a wait for buffers between decoding and cutting. That
    is idle time, so `start` is put later by as much.

    In a watched run a job is one batch. `read_cpu_ns` is spent opening and reading, `collate_ns`
    in torch stacking the batch, and `transform_ns` is the rest of its time. `pixels_if_cached`
    would be decoded through a 1 GiB cache.
    """

    worker: int
    slide: int
    job: int
    start: int
    tiles: int
    read_ns: int | None
    cpu_ns: int
    pixels_covered: int
    storage_ns: int | None = None
    decode_ns: int | None = None
    run_queue_ns: int | None = None
    bytes_read: int | None = None
    pixels_decoded: int | None = None
    kernel_ns: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    disk_bytes: int | None = None
    reference_ns: int | None = None
    read_cpu_ns: int | None = None
    transform_ns: int | None = None
    collate_ns: int | None = None
    collate_cpu_ns: int | None = None
    pixels_if_cached: int | None = None
    held_ns: int | None = None
    merged: int | None = None


class Batch(Event, frozen=True, kw_only=True):
    """One turn of the loop, from the end of the previous batch (`start`) to its own (`t`).

    Loader wait, ready wait, preprocess, forward and write never overlap, and leave a remainder.
    The copy overlaps earlier batches; the part that delays this one is the ready wait. `ready`
    counts the batches that were waiting behind this one. `x` and `y` place its first tile.
    Where a long run was rolled up, one event has the sums of `merged` batches, and so for jobs.
    """

    slide: int
    index: int
    start: int
    tiles: int
    x: int
    y: int
    ready: int
    loader_wait_ns: int | None
    compute_start: int
    copy_start: int | None = None
    copy_ns: int | None = None
    ready_wait_ns: int | None = None
    preprocess_ns: int | None = None
    forward_ns: int | None = None
    write_ns: int | None = None
    merged: int | None = None


class Waiting(Event, frozen=True, kw_only=True):
    """The loop has had nothing to do but wait for the loader since `start`."""

    start: int


class GilProbe(Event, frozen=True, kw_only=True):
    """The loop let go of the GIL and waited this long to get it back from the thread `holder`."""

    wait_ns: int
    holder: str | None = None


class KernelTraced(Event, frozen=True, kw_only=True):
    trace: KernelTrace


class Limit(Event, frozen=True, kw_only=True):
    """Why `subject` is not measured, or only estimated."""

    subject: str
    reason: str


class Notice(Event, frozen=True, kw_only=True):
    message: str


class Output(Event, frozen=True, kw_only=True):
    """A line that the engine or one of its libraries printed."""

    text: str


class Dropped(Event, frozen=True, kw_only=True):
    """Events that were thrown away so as not to block the loop, and the tiles that they counted."""

    count: int
    tiles: int


class End(Event, frozen=True, kw_only=True):
    """The last event. `rejected` means that the input was refused before any work.

    `traceback` is kept for a failure that nobody foresaw. `exit_code` is a watched command's,
    negative for a signal.
    """

    status: Ending
    message: str | None = None
    rejected: bool = False
    traceback: str | None = None
    exit_code: int | None = None


AnyEvent = (
    Phase
    | EngineReady
    | Ceiling
    | DecodeChecked
    | SlideOpened
    | TilesRead
    | LaneStarted
    | LaneEnded
    | LoaderStarted
    | LoaderEnded
    | StageTimed
    | SlideTaken
    | OverviewProgress
    | SlideFailed
    | SlideSkipped
    | TilesFailed
    | EmbeddingsSaved
    | WorkersStarted
    | WorkerDied
    | ReaderOpen
    | WorkerBatch
    | Batch
    | Waiting
    | SystemSample
    | GpuIdentified
    | GpuSample
    | GpuBusy
    | GpuProcesses
    | GpuUnused
    | LoopSample
    | GilProbe
    | StackDump
    | StackSamples
    | KernelTraced
    | Limit
    | Notice
    | Output
    | Dropped
    | PackedRows
    | Rollup
    | End
)
