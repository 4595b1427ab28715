"""One run from start to end: its phases, and the parts that each one sets up."""

import gc
import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from wsiprof.config import Settings
from wsiprof.engine import ring as rings
from wsiprof.engine.defaults import GPU_DECODE_THREADS, default_batch_size, default_workers
from wsiprof.engine.embeddings import EmbeddingWriter
from wsiprof.engine.feed import SlideFeed
from wsiprof.engine.loader import Loader, buffers_needed
from wsiprof.engine.loop import Loop
from wsiprof.engine.model import DEFAULT_TILE_SIZE, Model, load_model
from wsiprof.engine.planner import Planner
from wsiprof.engine.pool import start_pool
from wsiprof.engine.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.scale import choose_scale
from wsiprof.engine.slides import read_header
from wsiprof.errors import first_line
from wsiprof.events import (
    Emit,
    End,
    EngineReady,
    KernelTraced,
    Limit,
    Notice,
    Phase,
    PhaseName,
    RunClock,
)
from wsiprof.events.facts import Engine
from wsiprof.units import plural


class Pipeline:
    def __init__(self, settings: Settings, paths: list[str], clock: RunClock, emit: Emit) -> None:
        self._settings = settings
        self._paths = paths
        self._clock = clock
        self._emit = emit
        self._stopping = False
        self.batch_size: int | None = None

    def run(self) -> End:
        settings = self._settings
        if len(self._paths) == 1:
            # Torch takes seconds to import, and a bad slide can be refused before that.
            choose_scale(read_header(self._paths[0]), settings)
        with ExitStack() as stack:
            planner = stack.enter_context(closing(Planner()))
            model = load_model(settings, self._clock, self._emit)
            planner.wait_until_started()
            self._enter("tiling")
            request = self._request(model)
            feed = SlideFeed(self._paths, request, planner, self._clock, self._emit)
            first = feed.first()
            engine = self._describe(model, request, first, feed)
            self.batch_size = engine.batch_size
            self._emit(EngineReady(t=self._clock.now(), engine=engine, gpu=model.gpu))
            complete, failed_tiles = True, 0
            if first:
                loop, loader = self._set_up(stack, model, engine, first, feed)
                # The workers and the writer must be stopped in a phase of their own.
                stack.callback(self._enter, "finish")
                signal.signal(signal.SIGTERM, self._stop)
                complete = loop.run(first, settings.duration, lambda: self._stopping)
                failed_tiles = loop.failed_tiles
                if settings.kernel_trace and not self._stopping:
                    self._trace(loader, model, engine, first)

        now = self._clock.now()
        if not complete:
            return End(t=now, status="interrupted")
        counts = ((len(feed.failures), "slide"), (failed_tiles, "tile"))
        if losses := [plural(count, noun) for count, noun in counts if count]:
            return End(t=now, status="failed", message=f"{' and '.join(losses)} could not be read")
        return End(t=now, status="complete")

    def _trace(self, loader: Loader, model: Model, engine: Engine, slide: PreparedSlide) -> None:
        """Done last, since the profiler slows kernel launches even after it has stopped."""
        from wsiprof.engine.kernel_trace import trace_loop

        self._enter("trace")
        try:
            trace = trace_loop(loader, model.runner, slide, engine.prefetch, lambda: self._stopping)
        except Exception as error:  # The run itself is whole, and must be saved as such.
            reason = f"torch.profiler gave none: {first_line(error)}"
            self._emit(Limit(t=self._clock.now(), subject="kernel trace", reason=reason))
        else:
            self._emit(KernelTraced(t=self._clock.now(), trace=trace))

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _enter(self, name: PhaseName) -> None:
        self._emit(Phase(t=self._clock.now(), name=name))

    def _request(self, model: Model) -> SlideRequest:
        settings = self._settings
        tile_size = model.transform.size if model.transform else settings.tile_size
        workers = GPU_DECODE_THREADS if settings.decode == "gpu" else default_workers(model.runs_on)
        return SlideRequest(
            number=0,
            path=self._paths[0],
            settings=settings,
            tile_size=tile_size or DEFAULT_TILE_SIZE,
            batch_size=settings.batch_size or default_batch_size(model.runs_on),
            workers=workers if settings.workers is None else settings.workers,
            max_tiles=settings.max_tiles,
        )

    def _describe(
        self, model: Model, request: SlideRequest, first: PreparedSlide | None, feed: SlideFeed
    ) -> Engine:
        batch_size, prefetch = request.batch_size, self._settings.prefetch or 1
        workers = first.share.workers if first else request.workers
        if first:
            prefetch = self._settings.prefetch or rings.default_prefetch(first.plan, workers)
            # The ceiling must be timed on batches of the size that will really run.
            batch_size = first.batch_limit if feed.more_to_prepare else first.plan.batch_size
        return Engine(
            model=self._settings.model,
            device=model.device,
            batch_size=batch_size,
            workers=workers,
            prefetch=prefetch,
            tile_size=request.tile_size,
            precision=model.precision,
            torch_threads=model.torch_threads,
            weights=model.weights,
            transform=model.transform,
            decode=self._settings.decode,
            compiled=self._settings.compile,
        )

    def _set_up(
        self, stack: ExitStack, model: Model, engine: Engine, first: PreparedSlide, feed: SlideFeed
    ) -> tuple[Loop, Loader]:
        """Start the workers and warm up. No tile is read yet, as that would flatter the run."""
        self._enter("startup")
        plan = first.plan
        loader = self._start_reading(stack, model, engine, first, feed)
        assert engine.batch_size is not None
        if engine.compiled:
            self._enter("compile")
            model.runner.compile(engine.batch_size)
        if model.weights:
            self._enter("warmup")
        lengths = range(1, engine.batch_size) if feed.more_to_prepare else map(len, plan.batches)
        if ceiling := model.runner.warm_up(engine.batch_size, plan.size, lengths):
            self._emit(ceiling)
        writer = None
        if (folder := self._settings.embeddings) is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            writer = EmbeddingWriter(folder, engine, self._clock, self._emit)
            stack.enter_context(closing(writer))
        # A full collection over torch's objects would pause the loop for 100 ms or more.
        gc.freeze()
        return Loop(feed, loader, model.runner, writer, self._clock, self._emit), loader

    def _start_reading(
        self, stack: ExitStack, model: Model, engine: Engine, first: PreparedSlide, feed: SlideFeed
    ) -> Loader:
        plan = first.plan
        size = replace(self._request(model), share=first.share).ring_bytes
        if not feed.more_to_prepare:
            buffers = buffers_needed(plan, engine.prefetch)
            if not (feed.repeats or self._settings.kernel_trace):
                buffers = min(buffers, len(plan.batches))
            size = min(size, buffers * rings.batch_bytes(plan.batch_size, plan.size))
        if engine.decode == "gpu":
            from wsiprof.engine.gpu_decode.pool import DeviceRing, GpuPool

            on_device = DeviceRing(size, model.device)
            threads = GpuPool(engine.workers, on_device, self._clock)
            loader = Loader(on_device, threads, engine.prefetch, self._emit)
            stack.enter_context(closing(loader))
            threads.warm_up(first.number, plan, self._emit)
            return loader
        ring = stack.enter_context(closing(rings.Ring.create(size)))
        if not model.runner.pin(ring):
            message = "the batch buffers could not be pinned, so copies to the GPU are slower"
            self._emit(Notice(t=self._clock.now(), message=message))
        pool = start_pool(engine.workers, ring, self._clock, self._emit)
        return stack.enter_context(closing(Loader(ring, pool, engine.prefetch, self._emit)))
