"""Runs the model in the loop's own thread. The CUDA runner builds on it."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from wsiprof.engine.encoders.load import Encoder
from wsiprof.engine.execution.optimise import Forward, compiled
from wsiprof.engine.execution.preprocess import Preprocessor
from wsiprof.engine.execution.runner import Finished, Release, Runner
from wsiprof.engine.execution.stage_clock import BatchTimes
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.slides.header import Pixels
from wsiprof.errors import InputError, first_line
from wsiprof.events import Ceiling, RunClock
from wsiprof.units import SECOND

#: How long the model is timed alone, where a second is too long to wait, as it is in tests.
CEILING_VARIABLE = "WSIPROF_CEILING_SECONDS"
_MIN_TIMED_BATCHES = 3


def _unsqueezed(output: Any, tiles: int) -> Any:
    """(batch, D) again, where a model's closing `squeeze()` took off a batch or a D of one."""
    if isinstance(output, torch.Tensor) and output.ndim < 2 and tiles in (1, output.numel()):
        return output.reshape(tiles, -1)
    return output


class CpuRunner(Runner):
    def __init__(
        self,
        encoder: Encoder,
        device: torch.device,
        dtype: torch.dtype,
        keep_features: bool,
        clock: RunClock,
    ) -> None:
        super().__init__(clock)
        self._model = encoder.module.to(device=device, dtype=dtype)
        if encoder.layout == torch.channels_last:
            for parameter in self._model.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=encoder.layout)
        self._preprocess = Preprocessor(encoder.transform, device, dtype, encoder.layout)
        self.keeps_features = keep_features
        self._device = device
        self._compiled: tuple[int, Forward] | None = None
        self._for_full_batch: tuple[int, Forward] | None = None

    @torch.inference_mode()
    def preload(self, pixels: Pixels) -> torch.Tensor:
        return self._preprocess(torch.from_numpy(pixels))

    @torch.inference_mode()
    def feature_width(self) -> int | None:
        output = self._check_model(self._preprocess.empty_input(2).normal_())
        return int(output.shape[-1]) if self.gives_features else None

    @torch.inference_mode()
    def compile(self, batch_size: int) -> None:
        inputs = self._preprocess.empty_input(batch_size).normal_()
        self._check_model(inputs)
        self._compiled = batch_size, compiled(self._model, inputs)

    @torch.inference_mode()
    def warm_up(self, batch_size: int, read_size: int, lengths: Iterable[int]) -> Ceiling:
        """Try the whole path once, then time the model alone."""
        self._for_full_batch = self._compiled
        shape = (batch_size, read_size, read_size, 3)
        # Noise, not zeros: a GPU draws less power on zeros, and so runs faster than it really can.
        tiles = torch.randint(0, 256, shape, dtype=torch.uint8, device=self._device)
        inputs = self._prepare(tiles)
        self._check_model(inputs)
        graphed = self._capture(inputs)
        measure_ns = round(float(os.environ.get(CEILING_VARIABLE, 1)) * SECOND)
        # The allocator needs a pass or two to settle, and a GPU's clocks a moment under its limit.
        self._repeat(inputs, measure_ns // 2, 0)
        batches, elapsed = self._repeat(inputs, measure_ns, _MIN_TIMED_BATCHES)
        return Ceiling(
            t=self._clock.now(),
            tiles_per_second=batches * batch_size * SECOND / elapsed,
            batch_ns=elapsed // batches,
            batches=batches,
            graphed=graphed,
        )

    def _prepare(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles if tiles.is_floating_point() else self._preprocess(tiles)

    def _capture(self, inputs: torch.Tensor) -> bool:
        """Whether full batches will run as a CUDA graph."""
        return False

    def _forward(self, inputs: torch.Tensor) -> Any:
        if self._for_full_batch and len(inputs) == self._for_full_batch[0]:
            return _unsqueezed(self._for_full_batch[1](inputs), len(inputs))
        return _unsqueezed(self._model(inputs), len(inputs))

    def _check_model(self, inputs: torch.Tensor) -> Any:
        """The model's output, once it is known to serve."""
        try:
            output = _unsqueezed(self._model(inputs), len(inputs))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"the model fails on {inputs.shape[-1]} px tiles in {inputs.dtype}:"
                f" {first_line(error)}; check --tile-size and --precision"
            ) from None
        is_tensor = isinstance(output, torch.Tensor)
        self.gives_features = is_tensor and output.shape[:-1] == (len(inputs),)
        if self.keeps_features and not self.gives_features:
            found = tuple(output.shape) if is_tensor else type(output).__name__
            raise InputError(f"--embeddings needs a model that returns (batch, D), not {found}")
        return output

    def _repeat(self, inputs: torch.Tensor, least_ns: int, least_batches: int) -> tuple[int, int]:
        began, batches = self._clock.now(), 0
        while batches < least_batches or self._clock.now() - began < least_ns:
            self._forward(inputs)
            batches += 1
        return batches, self._clock.now() - began

    @torch.inference_mode()
    def submit(self, batch: TileBatch, release: Release) -> None:
        began = self._clock.now()
        inputs = self._prepare(torch.as_tensor(batch.pixels))
        release(batch)
        forward_start = self._clock.now()
        output = self._forward(inputs)
        forward_end = self._clock.now()
        features = output.float().numpy() if self.keeps_features else None
        marks = BatchTimes(began, self._clock.now(), (forward_start, forward_end))
        self._finished.append(Finished(batch, marks, features))
