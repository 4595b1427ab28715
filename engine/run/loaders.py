"""A run's two ways to read, by worker processes and on the GPU, as one stream of batches."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from wsiprof.engine.execution.model import Model
from wsiprof.engine.loading.loader import Loader, TileBatch
from wsiprof.engine.loading.pool import InlinePool, Pool, ProcessPool
from wsiprof.engine.loading.ring import Ring, default_prefetch
from wsiprof.engine.loading.stream import batches_of
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.run.gpu_decoding import GpuDecoding
from wsiprof.events import Emit, Notice, RunClock


class Loaders:
    """`first` is the slide that sizes the buffers. Either way is set up when it is first wanted."""

    def __init__(
        self,
        model: Model,
        request: SlideRequest,
        first: PreparedSlide,
        clock: RunClock,
        emit: Emit,
        more_slides: bool = False,
    ) -> None:
        self._model, self._first, self._more_slides = model, first, more_slides
        self._request, self._clock, self._emit = replace(request, budget=first.budget), clock, emit
        self._stack = ExitStack()
        self._gpu = GpuDecoding(model, request, clock, emit)
        self._loaders: dict[bool, Loader] = {}
        self._starting: ProcessPool | None = None
        self._order: deque[Loader] = deque()

    def close(self) -> None:
        self._stack.close()

    def start_workers(self) -> None:
        """They import their libraries while the caller goes on to other work."""
        if self._more_slides or self._request.settings.decode != "gpu" or not self._first.for_gpu:
            self._start_on_cpu()

    def wait_for_workers(self) -> None:
        if self._starting:
            self._starting.wait_until_started()
        self._starting = None

    def choose(self, slide: PreparedSlide, model_rate: float | None) -> PreparedSlide:
        """The slide as it is to be read, by a model that alone does `model_rate` tiles a second."""
        if self._gpu.takes(slide, model_rate, self._request.ring_bytes):
            slide = slide.on_gpu(self._request.gpu_threads)
            if True not in self._loaders:
                prefetch = self._prefetch(slide, self._request.gpu_threads)
                ring, pool = self._gpu.start(self._ring_bytes(slide, prefetch))
                loader = Loader(ring, pool, prefetch, self._emit)
                self._loaders[True] = self._stack.enter_context(closing(loader))
                pool.warm_up(slide.plan)
        elif False not in self._loaders:
            self._start_on_cpu()
        self.wait_for_workers()
        return slide

    def batches_of(self, plan: ReadPlan) -> Iterator[TileBatch]:
        return batches_of(self._loaders[plan.on_gpu], plan)

    @property
    def wants_plan(self) -> bool:
        return not self._order or self._order[-1].wants_plan

    @property
    def empty(self) -> bool:
        return not self._order

    def add(self, slide: int, plan: ReadPlan) -> None:
        if plan.batches:
            self._order.append(loader := self._loaders[plan.on_gpu])
            loader.add(slide, plan)

    def pump(self, timeout: float = 0) -> None:
        awaited = self._order[0] if self._order else next(iter(self._loaders.values()))
        for loader in self._loaders.values():
            if loader is not awaited:
                loader.pump()
        awaited.pump(timeout)

    def take(self) -> TileBatch | None:
        batch = self._order[0].take() if self._order else None
        if batch and batch.ends_slide:
            self._order.popleft()
        return batch

    def release(self, batch: TileBatch) -> None:
        self._loaders[not isinstance(batch.pixels, np.ndarray)].release(batch)

    def fall_silent(self) -> None:
        for loader in self._loaders.values():
            loader.fall_silent()

    def _prefetch(self, slide: PreparedSlide, workers: int) -> int:
        return self._request.settings.prefetch or default_prefetch(slide.plan, workers)

    def _ring_bytes(self, slide: PreparedSlide, prefetch: int) -> int:
        if self._more_slides:
            return self._request.ring_bytes
        settings = self._request.settings
        return slide.stream.ring_bytes(prefetch, settings.loop or settings.kernel_trace)

    def _start_on_cpu(self) -> None:
        runner, workers, stack = self._model.runner, self._first.budget.workers, self._stack
        prefetch = self._prefetch(self._first, workers)
        # A cohort gets the whole budget, of which a model on the CPU seldom needs a tenth.
        is_eager = not (self._more_slides and self._model.runs_on == "cpu")
        size = self._ring_bytes(self._first, prefetch)
        ring = stack.enter_context(closing(Ring.create(size, is_eager)))
        if workers:
            self._starting = ProcessPool(workers, ring, self._clock, self._emit)
        pool: Pool = self._starting or InlinePool(ring, self._clock)
        loader = Loader(ring, pool, prefetch, self._emit)
        self._loaders[False] = stack.enter_context(closing(loader))
        if runner.pin(ring):
            stack.callback(runner.unpin, ring)
        else:
            message = "the batch buffers could not be pinned, so copies to the GPU are slower"
            self._emit(Notice(t=self._clock.now(), message=message))
