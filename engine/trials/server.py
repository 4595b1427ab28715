"""Carries out trials, keeping whatever the last one set up that still serves."""

import gc
import hashlib
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np

from wsiprof import events as ev
from wsiprof.engine.execution.model import DEFAULT_TILE_SIZE, Model, load_model
from wsiprof.engine.execution.runner import Runner
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.loading.ring import Ring, batch_bytes
from wsiprof.engine.outputs.writer import EmbeddingWriter
from wsiprof.engine.planning.feed import SlideFeed
from wsiprof.engine.planning.prepare import PreparedSlide, prepare_slide
from wsiprof.engine.planning.slide_queue import SlideQueue
from wsiprof.engine.run import setup
from wsiprof.engine.run.loaders import Loaders
from wsiprof.engine.run.loop import Batches, Loop
from wsiprof.engine.slides.header import Features
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling.selection import read_size
from wsiprof.engine.trials.decoding import time_decoding
from wsiprof.engine.trials.stand_ins import HeldBatches, KeptFeatures, Planned
from wsiprof.errors import InputError, RunError
from wsiprof.inputs.slide_names import SlideEntry, slide_id
from wsiprof.protocol import TrialRequest, TrialResult
from wsiprof.settings import Role, Settings, settings_with
from wsiprof.system.cgroup import usable_memory
from wsiprof.units import SECOND, plural, size

#: Relative and absolute alike. Half precision gets about ten of its own rounding steps.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2, "fp8": 0.5}
_DEFAULT_TILES = {"cpu": 128, "cuda": 16384, "none": 16384}
# OpenSlide can take a tenth of a second over one tile.
_OPENSLIDE_TILES = 2048
_RETURNED_VALUES = 1 << 20


class TrialServer:
    _model: Model
    _slide: PreparedSlide
    _loader: Loaders

    def __init__(self, clock: ev.RunClock, emit: ev.Emit) -> None:
        self._clock, self._emit = clock, emit
        self._ready: dict[str, object] = {}
        self._reading, self._holding = ExitStack(), ExitStack()
        self._held: dict[str, list[TileBatch]] = {}
        self._held_on_gpu = 0
        self._reference: Features | None = None
        self._ceiling: ev.Ceiling | None = None
        self._load_seconds: float | None = None
        self.batch_size: int | None = None

    def get_ready(self, trial: TrialRequest) -> TrialResult:
        settings = trial.settings
        # A bad slide is refused before the model is loaded.
        size_read = partial(read_size, read_header(trial.path), slide_id(trial.path), settings)
        size_read(settings.tile_size or DEFAULT_TILE_SIZE)
        names = ["device", *settings_with(Role.MODEL)]
        # With no model, only decoding on the GPU gives the run a device.
        needs_gpu = settings.model == "none" and settings.decode == "gpu"
        if self._changed("model", [needs_gpu, *(getattr(settings, name) for name in names)]):
            self._load(settings)
        model = self._model
        request = setup.slide_request(settings, model.device, model.tile_sizes, trial.path)
        request = replace(request, sampled=0)
        if trial.seconds is None and settings.max_tiles is None:
            each = batch_bytes(1, size_read(request.tile_size))
            fit = min(usable_memory() // 4 // each, model.runner.inputs_that_fit() or 1 << 30)
            if settings.wants_openslide:
                fit = min(fit, _OPENSLIDE_TILES)
            request = replace(request, max_tiles=max(1, min(_DEFAULT_TILES[model.runs_on], fit)))
        if self._changed("slide", (settings, trial.path, trial.seconds)):
            self._forget_tiles()
            self._planned, self._request = prepare_slide(request), request
            if not self._planned.facts.tiles:
                raise InputError(next(line for line in self._planned.notices if "0 tiles" in line))
        slide = self._planned
        self._engine = engine = setup.describe_engine(settings, model, self._request, slide)
        self.batch_size = engine.batch_size
        if settings.embeddings is not None and self._changed("folder", settings.embeddings):
            with self._writer(settings):
                pass  # A folder of unlike embeddings is refused now, and not after the passes.
        if self._changed("shape", (slide.plan.batch_size, slide.plan.size)):
            self._ceiling = setup.warm_up(model, engine, slide.plan, lambda phase: None)
        if trial.fresh or self._changed("reading", self._ready["slide"]):
            self._reading.close()
            loader = Loaders(model, self._request, slide, self._clock, self._emit)
            self._loader = self._reading.enter_context(closing(loader))
            self._slide = loader.choose(
                slide, self._ceiling.tiles_per_second if self._ceiling else None
            )
            self._ready["reading"] = self._ready["slide"]
        self._engine = setup.describe_engine(settings, model, self._request, self._slide)
        self._emit(ev.EngineReady(t=self._clock.now(), engine=self._engine, gpu=model.gpu))
        if self._ceiling:
            self._emit(self._ceiling)
        if trial.rung in ("model-only", "cached") and not self._held:
            self._hold_tiles()
        if trial.rung == "model-only":
            self._preload()
        model.runner.peak_bytes()
        gc.freeze()
        return TrialResult(load_seconds=self._load_seconds)

    def run(self, trial: TrialRequest) -> TrialResult:
        slide, clock = self._slide, self._clock
        if trial.rung == "decode":
            return TrialResult(decoded=time_decoding(slide, self._model.device, clock, self._emit))
        runner = Runner(clock) if trial.rung == "read-only" else self._model.runner
        batches: Batches = self._loader
        if trial.rung in self._held:
            batches = HeldBatches(self._held[trial.rung])
        runner.keeps_features = runner.gives_features and trial.seconds is None
        kept = KeptFeatures() if runner.keeps_features else None
        feed = SlideFeed(
            SlideQueue(_listed(slide)), self._request, Planned(slide), clock, self._emit
        )
        feed.first()
        feed.open(slide)
        loop = Loop(feed, batches, runner, kept, clock, self._emit)
        # The time counts from the first batch, which bad settings may take a minute to bring.
        deadline = time.monotonic() + 2 * (trial.seconds or float("inf"))
        loop.run(slide, trial.seconds, lambda: time.monotonic() > deadline)
        self._emit(ev.Phase(t=clock.now(), name="finish"))
        if not self._loader.empty:
            self._reading.close()
            del self._ready["reading"]
        if loop.failed_tiles:
            lost = f"{plural(loop.failed_tiles, 'tile')} of {slide.facts.path}"
            raise RunError(f"{lost} cannot be read; `record` lists them. Use an undamaged slide")
        peak = runner.peak_bytes()
        result = TrialResult(peak_gpu_bytes=peak and peak - self._held_on_gpu)
        return self._with_features(result, kept.in_order(), trial) if kept else result

    def _changed(self, part: str, key: object) -> bool:
        before, self._ready[part] = self._ready.get(part), key
        return before != key

    def _load(self, settings: Settings) -> None:
        self._forget_tiles()
        self._ready = {"model": self._ready["model"]}
        self.__dict__.pop("_model", None)
        gc.unfreeze()
        gc.collect()
        began: list[int] = []

        def emit(event: ev.Event) -> None:
            if isinstance(event, ev.Phase):
                began.append(event.t)
            self._emit(event)

        self._model = load_model(settings, self._clock, emit)
        self._load_seconds = (self._clock.now() - began[0]) / SECOND if began else None

    def _forget_tiles(self) -> None:
        self._reading.close()
        self._held, self._held_on_gpu, self._reference = {}, 0, None
        self._holding.close()

    def _hold_tiles(self) -> None:
        """Read every batch into pinned memory."""
        plan, runner = self._slide.plan, self._model.runner
        stride, count = batch_bytes(plan.batch_size, plan.size), len(plan.batches)
        fit = runner.inputs_that_fit()
        if count * stride > usable_memory() // 2 or (fit and count * plan.batch_size > 3 * fit):
            raise InputError(
                f"the tiles would take {size(count * stride)}, too much to hold; lower --max-tiles"
            )
        ring = self._holding.enter_context(closing(Ring.create(count * stride)))
        if runner.pin(ring):
            self._holding.callback(runner.unpin, ring)
        cached = []
        for batch in self._loader.batches_of(plan):
            pixels = ring.buffer(batch.index * stride, len(batch.indices), plan.size)
            on_host = isinstance(batch.pixels, np.ndarray)
            pixels[:] = batch.pixels if on_host else batch.pixels.cpu().numpy()  # type: ignore[attr-defined]
            self._loader.release(batch)
            cached.append(replace(batch, pixels=pixels))
        self._held = {"cached": cached}

    def _preload(self) -> None:
        """Anew for each pass, since a model may change its input."""
        self._held["model-only"] = []
        preload = self._model.runner.preload
        inputs = [replace(batch, pixels=preload(batch.pixels)) for batch in self._held["cached"]]
        self._held["model-only"] = inputs
        self._held_on_gpu = sum(batch.pixels.nbytes for batch in inputs)

    def _writer(self, settings: Settings) -> EmbeddingWriter:
        width, ids = self._model.networks[0].feature_width(), [self._planned.facts.id]
        return EmbeddingWriter(settings, self._engine, width, self._clock, self._emit, ids)

    def _with_features(
        self, result: TrialResult, features: Features, trial: TrialRequest
    ) -> TrialResult:
        if trial.features == "return":
            return TrialResult(features=features.ravel()[:_RETURNED_VALUES].tobytes())
        if trial.features == "save" and trial.settings.embeddings is not None:
            with self._writer(trial.settings) as writer:
                writer.add(np.arange(len(features)), features)
                writer.finish(self._slide)
        reference = self._reference = features if self._reference is None else self._reference
        tolerance = TOLERANCES[(self._engine.precision or "fp32").removeprefix("autocast-")]
        error = float(np.abs(features - reference).max())
        return TrialResult(
            peak_gpu_bytes=result.peak_gpu_bytes,
            agree=bool(np.allclose(features, reference, tolerance, tolerance)),
            max_error=error if np.isfinite(error) else None,
            tolerance=tolerance,
            sha256=hashlib.sha256(reference.astype("<f4").tobytes()).hexdigest(),
        )


def _listed(slide: PreparedSlide) -> list[SlideEntry]:
    return [SlideEntry(slide.facts.path, slide.facts.id)]
