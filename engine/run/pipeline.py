"""One run from start to end: its phases, and the parts that each one sets up."""

import gc
import signal
from contextlib import ExitStack, closing
from functools import cache, partial

from wsiprof.engine.execution.model import Model, load_model
from wsiprof.engine.planning.feed import SlideFeed
from wsiprof.engine.planning.planner import Planner
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.planning.slide_queue import SlideQueue
from wsiprof.engine.run import setup
from wsiprof.engine.run.loaders import Loaders
from wsiprof.engine.run.loop import Loop
from wsiprof.engine.run.model_times import ModelTimes
from wsiprof.engine.run.saving import Saving
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.scale import choose_scale
from wsiprof.errors import first_line
from wsiprof.events import (
    Emit,
    End,
    EngineReady,
    KernelTraced,
    Limit,
    Phase,
    PhaseName,
    RunClock,
)
from wsiprof.events.facts import Engine
from wsiprof.protocol import RunRequest, settings_for
from wsiprof.system.children import STOP_SIGNALS, heeded


class Pipeline:
    def __init__(self, given: RunRequest, clock: RunClock, emit: Emit) -> None:
        self._given = given
        self._settings = given.settings
        self._clock = clock
        self._emit = emit
        self._stopping = False
        self.batch_size: int | None = None

    def run(self) -> End:
        settings, given = self._settings, self._given
        slides, share, resume = given.slides, given.share, given.resume
        # Where other slides are being done, or have been, a bad one is no reason to refuse the run.
        is_whole_cohort = not share and not (resume and (resume.skipped or resume.doubtful))
        if not (slides or resume or given.claims or given.to_check):
            return End(t=self._clock.now(), status="complete")
        if len(slides) == 1 and is_whole_cohort and settings.coords is None:
            # Torch takes seconds to import, and a bad slide can be refused before that.
            choose_scale(read_header(slides[0].path), settings_for(slides[0], settings))
        with ExitStack() as stack:
            planner = stack.enter_context(closing(Planner(given.claims, given.others)))
            model, request, feed = self._load(planner)
            self._enter("tiling")
            saving = self._begin_saving(stack, model, request)
            feed.on_empty = saving.finish if saving else None
            first = feed.first(may_refuse=is_whole_cohort)
            complete = True
            if not first:
                self._settle(model, request, saving, None, feed)
            else:
                loader = Loaders(
                    model, request, first, self._clock, self._emit, feed.more_to_prepare
                )
                stack.enter_context(closing(loader))
                first, engine = self._set_up(loader, model, request, saving, first, feed)
                totals = ModelTimes(engine, self._clock, self._emit) if engine.further else None
                loop = Loop(feed, loader, model.runner, saving, self._clock, self._emit, totals)
                # The workers and the writer must be stopped in a phase of their own.
                stack.callback(self._enter, "finish")
                # A scheduler may send any of them to the whole job.
                for number in heeded(STOP_SIGNALS):
                    signal.signal(number, self._stop)
                complete = loop.run(first, settings.duration, lambda: self._stopping)
                if settings.kernel_trace and not self._stopping:
                    self._trace(loader, model, engine, first)

        return End(t=self._clock.now(), status="complete" if complete else "interrupted")

    def _begin_saving(self, stack: ExitStack, model: Model, request: SlideRequest) -> Saving | None:
        """Only now are the weights known, and what the defaults came to."""
        engine = setup.describe_engine(self._settings, model, request, None)
        saving = Saving(stack, self._given, model, engine, self._clock, self._emit)
        return None if self._settings.embeddings is None else saving

    def _load(self, planner: Planner) -> tuple[Model, SlideRequest, SlideFeed]:
        """The first slide is tiled meanwhile, if its tiles' size is known beforehand."""
        settings, given = self._settings, self._given

        @cache
        def begin(device: str, *sizes: int) -> tuple[SlideRequest, SlideFeed]:
            request = setup.slide_request(settings, device, sizes, sharing=given.sharing)
            max_tiles = None if settings.sample else settings.max_tiles
            queue = SlideQueue(given.slides, max_tiles, given.lane, given.lanes, given.queue_fd)
            relieves = given.claims is not None
            planner.wait_until_started()
            return request, SlideFeed(queue, request, planner, self._clock, self._emit, relieves)

        def foretell(device: str, sizes: list[int]) -> None:
            # No slide may be claimed, and no file set aside, by a run that may yet be refused.
            if not (given.claims or settings.resume):
                begin(device, *sizes)[1].begin()

        local_rank = given.share.local_rank if given.share else None
        model = load_model(settings, self._clock, self._emit, given.sharing, local_rank, foretell)
        return model, *begin(model.device, *model.tile_sizes)

    def _settle(
        self,
        model: Model,
        request: SlideRequest,
        saving: Saving | None,
        first: PreparedSlide | None,
        feed: SlideFeed,
    ) -> Engine:
        if saving:
            saving.settle(first)
        return self._announce(model, request, first, feed)

    def _announce(
        self, model: Model, request: SlideRequest, first: PreparedSlide | None, feed: SlideFeed
    ) -> Engine:
        engine = setup.describe_engine(self._settings, model, request, first, feed.more_to_prepare)
        self.batch_size = engine.batch_size
        self._emit(EngineReady(t=self._clock.now(), engine=engine, gpu=model.gpu))
        return engine

    def _trace(self, loader: Loaders, model: Model, engine: Engine, slide: PreparedSlide) -> None:
        """Done last, since the profiler slows kernel launches even after it has stopped."""
        from wsiprof.engine.run.kernel_trace import trace_loop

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

    def _set_up(
        self,
        loader: Loaders,
        model: Model,
        request: SlideRequest,
        saving: Saving | None,
        first: PreparedSlide,
        feed: SlideFeed,
    ) -> tuple[PreparedSlide, Engine]:
        """Start the workers and warm up. No tile is read yet, as that would flatter the run."""
        if not (may_change := bool(first.for_gpu)):
            feed.open(first)
        self._enter("startup")
        loader.start_workers()
        engine = self._settle(model, request, saving, first, feed)
        loader.wait_for_workers()  # Or they would disturb the timing of the model.
        if ceiling := setup.warm_up(model, engine, first.plan, self._enter, feed.more_to_prepare):
            self._emit(ceiling)
        feed.choose = partial(
            loader.choose, model_rate=ceiling.tiles_per_second if ceiling else None
        )
        first = feed.choose(first)
        if first.plan.on_gpu:
            engine = self._announce(model, request, first, feed)
        if may_change:
            feed.open(first)
        # A full collection over torch's objects would pause the loop for 100 ms or more.
        gc.freeze()
        return first, engine
