"""Deciding for each slide whether the GPU decodes it. Torch is imported only if it may."""

from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from wsiprof.engine.execution.model import Model
from wsiprof.engine.kernels.formats import Header, build_decoder
from wsiprof.engine.loading.budget import default_workers
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.slides.storage import StorageError
from wsiprof.errors import first_line
from wsiprof.events import DecodeChecked, Emit, Notice, RunClock
from wsiprof.system.cgroup import usable_cores
from wsiprof.units import GIB, SECOND

if TYPE_CHECKING:
    from wsiprof.engine.loading.gpu.pool import DeviceRing, GpuPool
    from wsiprof.engine.loading.gpu.reader import Device

# Two right decoders differ by a small fraction of a level on average, and a wrong one by tens.
MAX_MEAN_ERROR = 1.0
# Busy workers give about this part of what one core's bare decoding would suggest.
_WORKERS_YIELD = 0.75
_SCRATCH_BYTES_A_THREAD = 9 * GIB // 4


def cores_keep_up(tile_ns: int | None, workers: int, model_rate: float | None) -> bool:
    if not (tile_ns and model_rate):
        return True
    return _WORKERS_YIELD * workers * SECOND / tile_ns >= model_rate


class GpuDecoding:
    def __init__(self, model: Model, request: SlideRequest, clock: RunClock, emit: Emit) -> None:
        self._model, self._request, self._clock, self._emit = model, request, clock, emit
        #: Why the kernels for a header are not used. One slide's damage is no such reason.
        self._unfit: dict[Header, str] = {}
        self._has_room = False
        self._told: set[str] = set()

    def takes(self, slide: PreparedSlide, model_rate: float | None, ring_bytes: int) -> bool:
        request, facts = self._request, slide.facts
        is_asked = request.settings.decode == "gpu"
        workers = default_workers("cuda", request.sharing)
        # Fewer workers were asked for on purpose, and the verdict will say what that costs.
        is_held_back = (request.settings.workers or workers) < workers
        if not is_asked and (is_held_back or cores_keep_up(facts.cpu_tile_ns, workers, model_rate)):
            return False
        if slide.for_gpu is None:
            refusal = facts.gpu_refusal if request.gpu_threads else None
        else:
            header = slide.for_gpu.header
            refusal = None if is_asked else self._lack_of_room(ring_bytes)
            if not refusal and header not in self._device.decoders:
                refusal = self._unfit.get(header) or self._try(slide)
        if refusal:
            self._tell(facts.path, refusal)
        return slide.for_gpu is not None and not refusal

    def _tell(self, path: str, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            message = f"the CPU decodes {Path(path).name} and its like, as {reason}"
            self._emit(Notice(t=self._clock.now(), message=message))

    def start(self, ring_bytes: int) -> tuple["DeviceRing", "GpuPool"]:
        from wsiprof.engine.loading.gpu.pool import DeviceRing, GpuPool

        ring = DeviceRing(ring_bytes, self._device.place)
        return ring, GpuPool(self._request.gpu_threads, ring, self._device, self._clock)

    @cached_property
    def _device(self) -> "Device":
        import torch

        from wsiprof.engine.kernels.nvrtc import Kernel
        from wsiprof.engine.loading.gpu.reader import Device

        place = torch.device(self._model.device)
        threads = max(1, usable_cores() // self._request.sharing // self._request.gpu_threads)
        find = cache(partial(Kernel, device=place))
        return Device(place, find, threads, self._model.runner.note_decoding, self._tell)

    def _lack_of_room(self, ring_bytes: int) -> str | None:
        """The model has warmed up, and so holds all the memory that it needs."""
        if not self._has_room:
            needed = ring_bytes + self._request.gpu_threads * _SCRATCH_BYTES_A_THREAD
            self._has_room = self._device.free_bytes() >= needed
        return None if self._has_room else "too little of the GPU's memory is free"

    def _try(self, slide: PreparedSlide) -> str | None:
        """Builds the kernels, and keeps them unless it returns why not."""
        import torch

        from wsiprof.engine.kernels.nvrtc import KernelError
        from wsiprof.engine.loading.gpu.reader import MANY_LEFT, MOST_LEFT
        from wsiprof.engine.loading.gpu.trial import try_kernels

        assert slide.for_gpu
        header, plan, device = slide.for_gpu.header, slide.for_gpu.stream.plan, self._device
        try:
            decoders = {header: build_decoder(header, device.place, device.find)}
            trial = try_kernels(
                plan.job(plan.fullest_job), replace(device, decoders=decoders, on_fallback=None)
            )
        except KernelError as error:
            reason = f"wsiprof's kernels cannot be built: {first_line(error)}"
            return self._unfit.setdefault(header, reason)
        except (OSError, ValueError, StorageError, torch.OutOfMemoryError) as error:
            return f"a trial on the GPU failed: {first_line(error)}"
        if trial is None:
            return "the blocks that were tried are damaged"
        now, (largest, mean, _) = self._clock.now(), trial
        self._emit(DecodeChecked(t=now, slide=slide.number, max_error=largest, mean_error=mean))
        if mean > MAX_MEAN_ERROR:
            reason = f"the GPU's pixels are {mean:.1f} levels from the CPU's on average"
            return self._unfit.setdefault(header, reason)
        if trial.left > MOST_LEFT:
            return MANY_LEFT
        device.decoders |= decoders
        return None
