"""Runs the models in the loop's own thread. The CUDA runner builds on it."""

import os
from collections.abc import Collection, Iterable, Sequence

import torch

from wsiprof.engine.execution.arithmetic import flops_per_tile
from wsiprof.engine.execution.network import Network
from wsiprof.engine.execution.optimise import compiled
from wsiprof.engine.execution.runner import Finished, Release, Runner
from wsiprof.engine.execution.stage_clock import BatchTimes
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.slides.header import Pixels
from wsiprof.events import Ceiling, RunClock
from wsiprof.units import SECOND

#: How long the model is timed alone, where a second is too long to wait, as it is in tests.
CEILING_VARIABLE = "WSIPROF_CEILING_SECONDS"
_MIN_TIMED_BATCHES = 3

#: By the number of their model.
Inputs = dict[int, torch.Tensor]


class CpuRunner(Runner):
    #: How many tiles the arithmetic is counted on.
    _counted_tiles: int | None = 1
    _timed_seconds = 1.0

    def __init__(self, networks: Sequence[Network], keep_features: bool, clock: RunClock) -> None:
        super().__init__(clock)
        self._networks, self._device = networks, networks[0].device
        self.keeps_features = keep_features

    @torch.inference_mode()
    def preload(self, pixels: Pixels) -> torch.Tensor:
        return self._networks[0].preprocess(torch.from_numpy(pixels))

    @torch.inference_mode()
    def compile(self, batch_size: int) -> None:
        for network in (each for each in self._networks if not each.is_fused):
            inputs = network.preprocess.empty_input(batch_size).normal_()
            network.check(inputs, self.keeps_features)
            network.compiled = batch_size, compiled(network, inputs)

    @torch.inference_mode()
    def warm_up(self, batch_size: int, read_size: int, lengths: Iterable[int]) -> Ceiling:
        """Try the whole path once, then time the models alone."""
        shape = (batch_size, read_size, read_size, 3)
        # Noise, not zeros: a GPU draws less power on zeros, and so runs faster than it really can.
        inputs = self._prepare(torch.randint(0, 256, shape, dtype=torch.uint8, device=self._device))
        graphs, flops = [], []
        for number, network in enumerate(self._networks):
            network.for_full_batch = network.compiled
            network.check(inputs[number], self.keeps_features)
            flops.append(flops_per_tile(network, inputs[number][: self._counted_tiles]))
            graphs.append(self._capture(network, inputs[number]))
        self.gives_features = self._networks[0].gives_features
        given = os.environ.get(CEILING_VARIABLE)
        measure_ns = round(float(given or self._timed_seconds) * SECOND)
        # The allocator needs a pass or two to settle, and a GPU's clocks a moment under its limit.
        self._repeat(inputs, round(float(given or 1) * SECOND) // 2, 0)
        batches, elapsed = self._repeat(inputs, measure_ns, _MIN_TIMED_BATCHES)
        return Ceiling(
            t=self._clock.now(),
            tiles_per_second=batches * batch_size * SECOND / elapsed,
            batch_ns=elapsed // batches,
            batches=batches,
            graphed=all(graphs),
            flops_per_tile=None if None in flops else sum(filter(None, flops)),
            card_tflops=self._sustained_tflops(),
            faster_ways=tuple(
                way
                for way in self._networks[0].faster_ways
                if all(way in each.faster_ways for each in self._networks)
            ),
        )

    def _prepare(self, tiles: torch.Tensor, skipped: Collection[int] = ()) -> Inputs:
        if tiles.is_floating_point():
            return {0: tiles}
        images = self._networks[0].preprocess.shrink(tiles)
        return {
            number: network.preprocess.finish(images, self._buffer(number, len(tiles)))
            for number, network in enumerate(self._networks)
            if number not in skipped
        }

    def _sustained_tflops(self) -> float | None:
        return None

    def _buffer(self, number: int, rows: int) -> torch.Tensor | None:
        """Memory for a model's input, where that must stay in one place."""
        return None

    def _capture(self, network: Network, inputs: torch.Tensor) -> bool:
        """Whether full batches will run as a CUDA graph."""
        return False

    def _forward_all(self, inputs: Inputs) -> None:
        for number, each in inputs.items():
            self._networks[number].forward(each)

    def _repeat(self, inputs: Inputs, least_ns: int, least_batches: int) -> tuple[int, int]:
        began, batches = self._clock.now(), 0
        while batches < least_batches or self._clock.now() - began < least_ns:
            self._forward_all(inputs)
            batches += 1
        return batches, self._clock.now() - began

    @torch.inference_mode()
    def submit(self, batch: TileBatch, release: Release, skipped: Collection[int] = ()) -> None:
        began = self._clock.now()
        inputs = self._prepare(torch.as_tensor(batch.pixels), skipped)
        release(batch)
        forward_start, outputs, ends = self._clock.now(), {}, {}
        for number, each in inputs.items():
            outputs[number] = self._networks[number].forward(each)
            ends[number] = self._clock.now()
        kept = {n: each.float().numpy() for n, each in outputs.items() if self.keeps_features}
        marks = BatchTimes(
            began, self._clock.now(), (forward_start, max(ends.values())), None, ends
        )
        self._finished.append(Finished(batch, marks, kept))
