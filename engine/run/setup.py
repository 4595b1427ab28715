"""Choosing and putting together the parts that read for a model."""

from collections.abc import Callable, Sequence

from wsiprof.engine.checks.precision import SAMPLED_TILES
from wsiprof.engine.execution.model import DEFAULT_TILE_SIZE, Model
from wsiprof.engine.loading.budget import (
    SAMPLED_BATCHES,
    default_batch_size,
    default_workers,
)
from wsiprof.engine.loading.ring import default_prefetch
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest, check_sizes_agree
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.events import Ceiling, PhaseName
from wsiprof.events.facts import Engine, FurtherModel
from wsiprof.per_model import per_model
from wsiprof.settings import Settings


def slide_request(
    settings: Settings, device: str, sizes: Sequence[int], path: str = "", sharing: int = 1
) -> SlideRequest:
    """For models on this `device` that take tiles of these `sizes`."""
    if settings.coords is None and settings.patch_size is None:
        check_sizes_agree(set(sizes))
    runs_on = device.partition(":")[0] if sizes else "none"
    workers = None if settings.decode == "gpu" else settings.workers
    batch_size = settings.batch_size or default_batch_size(runs_on)
    may_be_reduced = runs_on == "cuda" or settings.precision not in (None, "fp32")
    return SlideRequest(
        number=0,
        path=path,
        settings=settings,
        tile_size=sizes[0] if sizes else settings.tile_size or DEFAULT_TILE_SIZE,
        other_sizes=tuple(sizes[1:]),
        batch_size=batch_size,
        workers=default_workers(runs_on, sharing) if workers is None else workers,
        max_tiles=settings.max_tiles or (settings.sample and SAMPLED_BATCHES * batch_size),
        sampled=SAMPLED_TILES if settings.embeddings and may_be_reduced else 0,
        has_gpu=device != "cpu",
        sharing=sharing,
    )


def describe_engine(
    settings: Settings,
    model: Model,
    request: SlideRequest,
    first: PreparedSlide | None,
    more_slides: bool = False,
) -> Engine:
    batch_size, prefetch = request.batch_size, settings.prefetch or 1
    workers = (first and first.facts.workers) or request.workers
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
        decode=(first and first.facts.decode) or "cpu",
        compiled=settings.compile,
    )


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
