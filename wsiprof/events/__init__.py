"""The raw readings of a run. Alerts and verdicts are derived from these and never stored in them.

Every time is in nanoseconds of the monotonic clock since the run began. `t` is when the thing
ended or was read. What is unknown is None, never 0.
"""

from typing import Literal

from wsiprof.events.base import Emit as Emit
from wsiprof.events.base import Event as Event
from wsiprof.events.base import RunClock as RunClock
from wsiprof.events.base import kind_name as kind_name
from wsiprof.events.command import CommandPart as CommandPart
from wsiprof.events.command import CommandStacks as CommandStacks
from wsiprof.events.command import CommandTotals as CommandTotals
from wsiprof.events.command import LoopEntered as LoopEntered
from wsiprof.events.command import LoopLeft as LoopLeft
from wsiprof.events.command import LoopThread as LoopThread
from wsiprof.events.command import ModelTotals as ModelTotals
from wsiprof.events.command import PythonStarted as PythonStarted
from wsiprof.events.command import SettingChanged as SettingChanged
from wsiprof.events.command import ToolRecognised as ToolRecognised
from wsiprof.events.facts import Engine, Gpu
from wsiprof.events.rollups import PackedRows as PackedRows
from wsiprof.events.rollups import Rollup as Rollup
from wsiprof.events.samples import FileSystem as FileSystem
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
from wsiprof.events.slides import DecodeChecked as DecodeChecked
from wsiprof.events.slides import EmbeddingsSaved as EmbeddingsSaved
from wsiprof.events.slides import FeaturesChecked as FeaturesChecked
from wsiprof.events.slides import OverviewProgress as OverviewProgress
from wsiprof.events.slides import SlideFailed as SlideFailed
from wsiprof.events.slides import SlideOpened as SlideOpened
from wsiprof.events.slides import SlideSkipped as SlideSkipped
from wsiprof.events.slides import SlideTaken as SlideTaken
from wsiprof.events.slides import TilesFailed as TilesFailed
from wsiprof.events.slides import TilesRead as TilesRead
from wsiprof.events.slides import TilesShared as TilesShared
from wsiprof.events.work import Batch as Batch
from wsiprof.events.work import FileRead as FileRead
from wsiprof.events.work import GilProbe as GilProbe
from wsiprof.events.work import KernelTraced as KernelTraced
from wsiprof.events.work import LoaderEnded as LoaderEnded
from wsiprof.events.work import LoaderStarted as LoaderStarted
from wsiprof.events.work import ReaderOpen as ReaderOpen
from wsiprof.events.work import StageTimed as StageTimed
from wsiprof.events.work import Standstill as Standstill
from wsiprof.events.work import Waiting as Waiting
from wsiprof.events.work import WorkerBatch as WorkerBatch
from wsiprof.events.work import WorkerDied as WorkerDied
from wsiprof.events.work import WorkersStarted as WorkersStarted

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
    """The model alone, timed on dummy tensors. If `graphed`, full batches run as a CUDA graph.

    `card_tflops` is what the GPU sustained on a large product in fp16. `faster_ways` are those that
    the model and the card allow, and that the run does not use.
    """

    tiles_per_second: float
    batch_ns: int
    batches: int
    graphed: bool = False
    flops_per_tile: int | None = None
    card_tflops: float | None = None
    faster_ways: tuple[Literal["compile", "fp8"], ...] = ()


class LaneStarted(Event, frozen=True, kw_only=True):
    """A process of a watched command began a loop. It may take over a lane that has ended."""

    pid: int


class LaneEnded(Event, frozen=True, kw_only=True):
    """One of several engines has gone. The others go on."""

    status: Ending
    message: str | None = None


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
    | TilesShared
    | FileRead
    | FileSystem
    | CommandPart
    | CommandStacks
    | CommandTotals
    | LoopEntered
    | LoopLeft
    | LoopThread
    | ModelTotals
    | PythonStarted
    | SettingChanged
    | ToolRecognised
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
    | FeaturesChecked
    | WorkersStarted
    | WorkerDied
    | ReaderOpen
    | WorkerBatch
    | Batch
    | Waiting
    | Standstill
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
