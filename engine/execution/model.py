"""The model side of a run, ready to use. Torch is imported only if there is a model."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from wsiprof.engine.execution.runner import Runner
from wsiprof.errors import InputError
from wsiprof.events import Emit, Notice, Phase, RunClock
from wsiprof.events.facts import Gpu
from wsiprof.per_model import per_model, tool_preset
from wsiprof.settings import Settings
from wsiprof.tools import TOOLS

if TYPE_CHECKING:
    import torch

    from wsiprof.engine.execution.network import Network

DEFAULT_TILE_SIZE = 224
#: Is told the device and the models' tile sizes before they are loaded, if those can be known.
Foretell = Callable[[str, list[int]], None]


@dataclass(frozen=True)
class Model:
    """`runs_on` is "cuda", "cpu" or "none". `networks` are those of --model and --also-model."""

    runner: Runner
    runs_on: str = "none"
    device: str = "cpu"
    networks: tuple["Network", ...] = ()
    torch_threads: int | None = None
    gpu: Gpu | None = None

    @property
    def tile_sizes(self) -> list[int]:
        return [network.encoder.transform.size for network in self.networks]


def load_model(
    settings: Settings,
    clock: RunClock,
    emit: Emit,
    sharing: int = 1,
    local_rank: int | None = None,
    foretell: Foretell | None = None,
) -> Model:
    """`sharing` engines use the same cores, and a launcher may have numbered them."""
    if settings.model == "none" and settings.device in (None, "cpu") and settings.decode != "gpu":
        return Model(Runner(clock))
    # Importing torch and timm makes so many objects that collecting meanwhile takes a second.
    gc.disable()
    try:
        return _load_with_torch(settings, clock, emit, sharing, local_rank, foretell)
    finally:
        gc.enable()
        gc.collect()


def _load_with_torch(
    settings: Settings,
    clock: RunClock,
    emit: Emit,
    sharing: int,
    local_rank: int | None,
    foretell: Foretell | None,
) -> Model:
    decodes = settings.decode == "gpu"
    # The compiler's helper processes would still be starting while the loop is timed.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch

    from wsiprof.engine.execution import devices

    if decodes and (reason := devices.why_no_cuda()):
        raise InputError(f"cannot use --decode gpu: {reason}; use --decode cpu")
    device = devices.choose_device(settings.device, local_rank)
    if settings.model == "none":
        if decodes:
            devices.configure(device, sharing)
            return Model(Runner(clock), device=str(device), gpu=devices.describe_gpu(device))
        return Model(Runner(clock))
    from wsiprof.engine.encoders.model_input import known_tile_size
    from wsiprof.engine.execution.cpu import CpuRunner
    from wsiprof.engine.execution.cuda import CudaRunner

    sizes = [known_tile_size(each) for each in per_model(settings)]
    if foretell and all(sizes):
        foretell(str(device), [*filter(None, sizes)])
    devices.configure(device, sharing)
    emit(Phase(t=clock.now(), name="model_load"))
    networks: list[Network] = []
    for each in per_model(settings):
        try:
            networks.append(_load_network(each, device))
        except InputError as error:
            if not networks:
                raise
            hint = f"for --also-model, weights follow its name, as in {each.model}=PATH"
            raise InputError(f"{error} ({hint})") from None
        if notice := networks[-1].encoder.notice:
            emit(Notice(t=clock.now(), message=notice))
        if refusal := networks[-1].fusing_refusal:
            message = f"torch.compile is used, as wsiprof's kernels cannot be built: {refusal}"
            emit(Notice(t=clock.now(), message=message))
    if refusal := networks[0].preprocess.kernel_refusal:
        message = f"tiles are resized more slowly, as wsiprof's kernel cannot be built: {refusal}"
        emit(Notice(t=clock.now(), message=message))
    if settings.output_key is not None:
        for network in networks:
            network.feature_width()
        if not any(network.is_keyed for network in networks):
            raise InputError("the model returns its features alone; drop --output-key")
    arguments = (networks, settings.embeddings is not None, clock)
    on_gpu = device.type == "cuda"
    return Model(
        runner=(CudaRunner(*arguments, settings.serial_copy) if on_gpu else CpuRunner(*arguments)),
        runs_on=device.type,
        device=str(device),
        networks=tuple(networks),
        torch_threads=torch.get_num_threads(),
        gpu=devices.describe_gpu(device),
    )


def _load_network(settings: Settings, device: "torch.device") -> "Network":
    from wsiprof.engine.encoders.load import load_encoder
    from wsiprof.engine.execution.network import Network

    theirs = tool_preset(settings)
    encoder, on_gpu = load_encoder(settings, theirs.preset if theirs else None), "fp16"
    if settings.like:
        via = settings.patch_size if TOOLS[settings.like].shrinks else None
        transform = msgspec.structs.replace(encoder.transform, as_pillow=True, via=via)
        encoder = replace(encoder, transform=transform)
        on_gpu = f"autocast-{theirs.precision}" if theirs and theirs.precision != "fp32" else "fp32"
    precision = settings.precision or (on_gpu if device.type == "cuda" else "fp32")
    return Network(encoder, device, precision, settings.output_key, settings.compile)
