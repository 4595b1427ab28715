"""What the loop needs from whatever runs the model, and the runner for no model at all."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from wsiprof.engine.execution.stage_clock import BatchTimes
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.loading.ring import Ring
from wsiprof.engine.slides.header import Features, Pixels
from wsiprof.events import Ceiling, RunClock

Release = Callable[[TileBatch], None]


@dataclass(frozen=True)
class Finished:
    """`features` go by the number of their model, if they are kept."""

    batch: TileBatch
    marks: BatchTimes
    features: dict[int, Features]


class Runner:
    """Takes tiles and does nothing with them, which times reading alone. Subclasses run a model."""

    #: Whether a batch is still running when `submit` returns.
    asynchronous = False
    #: Whether the model returns (batch, D), which warm-up finds out, and whether that is wanted.
    gives_features = keeps_features = False

    def __init__(self, clock: RunClock) -> None:
        self._clock = clock
        self._finished: list[Finished] = []

    @property
    def busy(self) -> bool:
        return bool(self._finished)

    @property
    def full(self) -> bool:
        return self.busy

    def pin(self, ring: Ring) -> bool:
        """Page-lock the ring if copies from it need that. False if the system refuses."""
        return True

    def unpin(self, ring: Ring) -> None:
        pass

    def preload(self, pixels: Pixels) -> Any:
        """The model's input for these tiles, on its device. A batch may hold it as its pixels."""
        return pixels

    def inputs_that_fit(self) -> int | None:
        """How many preloaded tiles a quarter of the GPU's free memory holds."""
        return None

    def peak_bytes(self) -> int | None:
        """The most GPU memory that torch has held since the last call."""
        return None

    def compile(self, batch_size: int) -> None:
        """Compile the model for full batches."""

    def warm_up(self, batch_size: int, read_size: int, lengths: Iterable[int]) -> Ceiling | None:
        """Time the model alone, and get ready for batches of these lengths."""
        return None

    def note_decoding(self, start: Any, end: Any) -> None:
        """Decoding kernels run between these CUDA events. Any thread may say so."""

    def begin_range(self, stage: str) -> None:
        """Name what the loop does until `end_range`, for profilers such as Nsight. Ranges nest."""

    def end_range(self) -> None:
        pass

    def submit(self, batch: TileBatch, release: Release, skipped: Collection[int] = ()) -> None:
        """Start every model that is not `skipped`. `release` is called once the buffer is free."""
        now = self._clock.now()
        release(batch)
        self._finished.append(Finished(batch, BatchTimes(now, now), {}))

    def collect(self) -> list[Finished]:
        """The batches that have finished, in order. Never waits."""
        finished, self._finished = self._finished, []
        return finished
