"""Choosing and putting together the parts that read for a model."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from wsiprof.engine.execution.model import DEFAULT_TILE_SIZE, Model
from wsiprof.engine.loading.budget import (
    GPU_DECODE_THREADS,
    SAMPLED_BATCHES,
    default_batch_size,
    default_workers,
)
from wsiprof.engine.loading.loader import Loader
from wsiprof.engine.loading.pool import start_pool
from wsiprof.engine.loading.ring import Ring, default_prefetch
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest, check_sizes_agree
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.events import Ceiling, Emit, Notice, PhaseName, RunClock
from wsiprof.events.facts import Engine, FurtherModel
from wsiprof.per_model import per_model
from wsiprof.settings import Settings


def slide_request(settings: Settings, model: Model, path: str, sharing: int = 1) -> SlideRequest:
    """`sharing` engines use the same cores."""
    sizes = [network.encoder.transform.size for network in model.networks]
    if settings.coords is None and settings.patch_size is None:
        check_sizes_agree(set(sizes))
    workers = (
        GPU_DECODE_THREADS if settings.decode == "gpu" else default_workers(model.runs_on, sharing)
    )
    batch_size = settings.batch_size or default_batch_size(model.runs_on)
    return SlideRequest(
        number=0,
        path=path,
        settings=settings,
        tile_size=sizes[0] if sizes else settings.tile_size or DEFAULT_TILE_SIZE,
        other_sizes=tuple(sizes[1:]),
        batch_size=batch_size,
        workers=workers if settings.workers is None else settings.workers,
        max_tiles=settings.max_tiles or (settings.sample and SAMPLED_BATCHES * batch_size),
    )


def describe_engine(
    settings: Settings,
    model: Model,
    request: SlideRequest,
    first: PreparedSlide | None,
    more_slides: bool = False,
) -> Engine:
    batch_size, prefetch = request.batch_size, settings.prefetch or 1
    workers = first.budget.workers if first else request.workers
    if first:
        prefetch = settings.prefetch or default_prefetch(first.plan, workers)
        # The ceiling must be timed on batches of the size that will really run.
        batch_size = first.stream.batch_limit if more_slides else first.plan.batch_size
    models = [
        FurtherModel(
            model=each.model,
            precision=network.precision,
            weights=network.encoder.weights,
            transform=network.encoder.transform,
        )
        for each, network in zip(per_model(settings), model.networks, strict=False)
    ]
    main = models[0] if models else None
    return Engine(
        model=settings.model,
        device=model.device,
        batch_size=batch_size,
        workers=workers,
        prefetch=prefetch,
        tile_size=request.tile_size,
        precision=main.precision if main else None,
        torch_threads=model.torch_threads,
        weights=main.weights if main else None,
        transform=main.transform if main else None,
        further=tuple(models[1:]),
        decode=settings.decode,
        compiled=settings.compile,
    )


def start_reading(
    stack: ExitStack,
    model: Model,
    engine: Engine,
    request: SlideRequest,
    first: PreparedSlide,
    clock: RunClock,
    emit: Emit,
    more_slides: bool = False,
) -> Loader:
    plan = first.plan
    if more_slides:
        size = replace(request, budget=first.budget).ring_bytes
    else:
        repeats = request.settings.loop or request.settings.kernel_trace
        size = first.stream.ring_bytes(engine.prefetch, repeats)
    if engine.decode == "gpu":
        from wsiprof.engine.loading.gpu.pool import DeviceRing, GpuPool

        on_device = DeviceRing(size, model.device)
        threads = GpuPool(engine.workers, on_device, clock)
        loader = stack.enter_context(closing(Loader(on_device, threads, engine.prefetch, emit)))
        threads.warm_up(first.number, plan, emit)
        return loader
    # A cohort gets the whole budget, of which a model on the CPU seldom needs a tenth.
    is_eager = not (more_slides and model.runs_on == "cpu")
    ring = stack.enter_context(closing(Ring.create(size, is_eager)))
    if model.runner.pin(ring):
        stack.callback(model.runner.unpin, ring)
    else:
        message = "the batch buffers could not be pinned, so copies to the GPU are slower"
        emit(Notice(t=clock.now(), message=message))
    pool = start_pool(engine.workers, ring, clock, emit)
    return stack.enter_context(closing(Loader(ring, pool, engine.prefetch, emit)))


def warm_up(
    model: Model,
    engine: Engine,
    plan: ReadPlan,
    enter: Callable[[PhaseName], None],
    more_slides: bool = False,
) -> Ceiling | None:
    """Compile the model if that was asked for, and time it alone. `enter` is told each phase."""
    assert engine.batch_size is not None
    for network in model.networks:
        network.keep_precision()
    if engine.compiled:
        enter("compile")
        model.runner.compile(engine.batch_size)
    if model.networks:
        enter("warmup")
    lengths = range(1, engine.batch_size) if more_slides else map(len, plan.batches)
    return model.runner.warm_up(engine.batch_size, plan.size, lengths)
