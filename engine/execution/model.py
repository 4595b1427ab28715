"""The model side of a run, ready to use. Torch is imported only if there is a model."""

import gc
import os
from dataclasses import dataclass

from wsiprof.engine.execution.runner import Runner
from wsiprof.errors import InputError
from wsiprof.events import Emit, Notice, Phase, RunClock
from wsiprof.events.facts import Gpu, Transform, Weights
from wsiprof.settings import Settings

DEFAULT_TILE_SIZE = 224


@dataclass(frozen=True)
class Model:
    """`runs_on` is "cuda", "cpu" or "none"."""

    runner: Runner
    runs_on: str = "none"
    device: str = "cpu"
    precision: str | None = None
    torch_threads: int | None = None
    weights: Weights | None = None
    transform: Transform | None = None
    gpu: Gpu | None = None


def load_model(
    settings: Settings, clock: RunClock, emit: Emit, sharing: int = 1, local_rank: int | None = None
) -> Model:
    """`sharing` engines use the same cores, and a launcher may have numbered them."""
    if settings.model == "none" and settings.device in (None, "cpu") and settings.decode != "gpu":
        return Model(Runner(clock))
    # Importing torch and timm makes so many objects that collecting meanwhile takes a second.
    gc.disable()
    try:
        return _load_with_torch(settings, clock, emit, sharing, local_rank)
    finally:
        gc.enable()
        gc.collect()


def _load_with_torch(
    settings: Settings, clock: RunClock, emit: Emit, sharing: int, local_rank: int | None
) -> Model:
    decodes = settings.decode == "gpu"
    # The compiler's helper processes would still be starting while the loop is timed.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch

    from wsiprof.engine.execution import devices

    if decodes:
        from wsiprof.engine.loading.gpu.nvjpeg import load_library

        if reason := devices.why_no_cuda():
            raise InputError(f"cannot use --decode gpu: {reason}; use --decode cpu")
        load_library()
    device = devices.choose_device(settings.device, local_rank)
    if settings.model == "none":
        if decodes:
            return Model(Runner(clock), device=str(device), gpu=devices.describe_gpu(device))
        return Model(Runner(clock))
    from wsiprof.engine.encoders.load import load_encoder
    from wsiprof.engine.execution.cpu import CpuRunner
    from wsiprof.engine.execution.cuda import CudaRunner

    devices.configure(device, sharing)
    emit(Phase(t=clock.now(), name="model_load"))
    encoder = load_encoder(settings)
    if encoder.notice:
        emit(Notice(t=clock.now(), message=encoder.notice))
    on_gpu = device.type == "cuda"
    precision = settings.precision or ("fp16" if on_gpu else "fp32")
    keep_features = settings.embeddings is not None
    arguments = (encoder, device, devices.DTYPES[precision], keep_features, clock)
    return Model(
        runner=(CudaRunner(*arguments, settings.serial_copy) if on_gpu else CpuRunner(*arguments)),
        runs_on=device.type,
        device=str(device),
        precision=precision,
        torch_threads=torch.get_num_threads(),
        weights=encoder.weights,
        transform=encoder.transform,
        gpu=devices.describe_gpu(device),
    )
