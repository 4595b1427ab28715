"""Runs the model on a GPU, with the next batch's copy overlapping it and no synchronisation."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.cuda import nvtx

from wsiprof.engine.execution.arithmetic import sustained_tflops
from wsiprof.engine.execution.cpu import CpuRunner, Inputs
from wsiprof.engine.execution.network import Network
from wsiprof.engine.execution.optimise import graphed
from wsiprof.engine.execution.runner import Finished, Release
from wsiprof.engine.execution.stage_clock import BatchTimes
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.loading.ring import Ring
from wsiprof.engine.slides.header import Pixels
from wsiprof.events import Ceiling, RunClock
from wsiprof.units import MS

# One batch running, and two queued behind it so that a late host leaves no gap.
DEPTH = 3
# A short batch is padded to one of this many sizes, since each new shape stalls cuDNN once.
_SHAPES = 8


class _Slot:
    """The memory and timing events of one batch in flight, reused once it has finished."""

    def __init__(self, models: int) -> None:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(5 + models)]
        self.copy_start, self.copy_end, self.start, self.forward_start, self.end = events[:5]
        self.model_ends = events[5:]
        self.tiles = torch.empty(0)
        self.features = [torch.empty(0)] * models
        #: The numbers of the models that its batch went through.
        self.ran: list[int] = []


@dataclass
class _Flight:
    batch: TileBatch
    slot: _Slot
    submitted: int
    release: Release | None


class CudaRunner(CpuRunner):
    asynchronous = True
    _timed_seconds = 0.5  # A GPU's pace is far more even than a CPU's.
    _counted_tiles = None  # All, since a new shape would have cuDNN search again.

    def __init__(
        self, networks: Sequence[Network], keep_features: bool, clock: RunClock, serial_copy: bool
    ) -> None:
        super().__init__(networks, keep_features, clock)
        self._compute = torch.cuda.current_stream(self._device)
        self._copy = self._compute if serial_copy else torch.cuda.Stream(self._device)
        self._idle = deque(_Slot(len(networks)) for _ in range(DEPTH))
        self._flights: deque[_Flight] = deque()
        self._batch_size = self._step = 1
        self._inputs = [torch.empty(0)] * len(networks)
        # An event whose time on the host's clock is known. Each batch's end becomes the next one.
        self._anchor = torch.cuda.Event(enable_timing=True)
        self._anchor_ns = 0
        self._batch_ns = 0
        self._decodings: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._has_decoded = False

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def full(self) -> bool:
        return not self._idle

    def pin(self, ring: Ring) -> bool:
        status = torch.cuda.cudart().cudaHostRegister(ring.memory.ctypes.data, len(ring.memory), 0)
        if int(status):
            # The failure stays on record, and the next kernel launch would report it as its own.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
        return not int(status)

    def unpin(self, ring: Ring) -> None:
        torch.cuda.cudart().cudaHostUnregister(ring.memory.ctypes.data)

    @torch.inference_mode()
    def preload(self, pixels: Pixels) -> torch.Tensor:
        shape = (self._padded(len(pixels)), *pixels.shape[1:])
        tiles = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        tiles[: len(pixels)] = torch.from_numpy(pixels)
        return self._networks[0].preprocess(tiles)

    def inputs_that_fit(self) -> int:
        free, _ = torch.cuda.mem_get_info(self._device)
        return int(free // 4 // self._networks[0].preprocess.empty_input(1).nbytes)

    def peak_bytes(self) -> int:
        # Reserved, not allocated: a graph's memory is held but counts as free between launches.
        peak = torch.cuda.max_memory_reserved(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    def compile(self, batch_size: int) -> None:
        torch.backends.cudnn.benchmark = True
        super().compile(batch_size)

    @torch.inference_mode()
    def warm_up(self, batch_size: int, read_size: int, lengths: Iterable[int]) -> Ceiling:
        self._step = -(-batch_size // _SHAPES)
        self._batch_size = batch_size
        for network in self._networks:
            network.for_full_batch = None
        torch.cuda.empty_cache()
        self._inputs = [each.preprocess.empty_input(batch_size) for each in self._networks]
        # cuDNN searches for its best kernels at full size. For other sizes a guess will do.
        torch.backends.cudnn.benchmark = True
        ceiling = super().warm_up(batch_size, read_size, lengths)
        torch.backends.cudnn.benchmark = False
        self._batch_ns = ceiling.batch_ns
        # Allocating memory or loading a kernel can stall the device, so it is all done now.
        shape = (batch_size, read_size, read_size, 3)
        dummy = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        for slot in self._idle:
            self._launch(slot, dummy)
        for rows in {self._padded(length) for length in lengths} - {batch_size}:
            torch.cuda.synchronize(self._device)
            self._launch(self._idle[0], dummy[:rows])
        torch.cuda.synchronize(self._device)
        self._anchor.record(self._compute)
        self._anchor.synchronize()
        self._anchor_ns = self._clock.now()
        return ceiling

    def _sustained_tflops(self) -> float:
        return sustained_tflops(self._device)

    def _buffer(self, number: int, rows: int) -> torch.Tensor | None:
        # One buffer serves every batch, since its writer and its reader are on one stream.
        return self._inputs[number][:rows] if rows <= len(self._inputs[number]) else None

    def _capture(self, network: Network, inputs: torch.Tensor) -> bool:
        # A factory's model may do things in Python at each call, which a graph would skip.
        replay = graphed(network.forward, inputs) if network.encoder.from_timm else None
        if replay:
            network.for_full_batch = len(inputs), replay
        return replay is not None

    def _repeat(self, inputs: Inputs, least_ns: int, least_batches: int) -> tuple[int, int]:
        torch.cuda.synchronize(self._device)
        ends: deque[torch.cuda.Event] = deque()
        began, batches = self._clock.now(), 0
        while batches < least_batches or self._clock.now() - began < least_ns:
            self._forward_all(inputs)
            batches += 1
            ends.append(self._compute.record_event())
            if len(ends) == DEPTH:
                ends.popleft().synchronize()
        torch.cuda.synchronize(self._device)
        return batches, self._clock.now() - began

    @torch.inference_mode()
    def submit(self, batch: TileBatch, release: Release, skipped: Collection[int] = ()) -> None:
        flight = _Flight(batch, self._idle.popleft(), self._clock.now(), release)
        self._launch(flight.slot, torch.as_tensor(batch.pixels), skipped)
        self._flights.append(flight)

    def note_decoding(self, start: Any, end: Any) -> None:
        self._decodings.append((start, end))
        self._has_decoded = True

    def begin_range(self, stage: str) -> None:
        nvtx.range_push(stage)

    def end_range(self) -> None:
        nvtx.range_pop()

    def _padded(self, length: int) -> int:
        rounded = -(-length // self._step) * self._step
        return min(rounded, max(length, self._batch_size))

    def _launch(self, slot: _Slot, pixels: torch.Tensor, skipped: Collection[int] = ()) -> None:
        rows, preloaded = self._padded(len(pixels)), pixels.is_floating_point()
        with nvtx.range("copy"), torch.cuda.stream(self._copy):
            fits = len(slot.tiles) >= rows and slot.tiles.shape[1:] == pixels.shape[1:]
            if not (fits or preloaded):
                slot.tiles = pixels.new_zeros((rows, *pixels.shape[1:]), device=self._device)
            slot.copy_start.record(self._copy)
            if not preloaded:
                slot.tiles[: len(pixels)].copy_(pixels, non_blocking=True)
            slot.copy_end.record(self._copy)
        self._compute.wait_event(slot.copy_end)
        slot.start.record(self._compute)
        with nvtx.range("preprocess"):
            inputs = self._prepare(pixels if preloaded else slot.tiles[:rows], skipped)
        slot.forward_start.record(self._compute)
        slot.ran, outputs = list(inputs), {}
        for number, each in inputs.items():
            with nvtx.range("forward"):
                outputs[number] = self._networks[number].forward(each)
            slot.model_ends[number].record(self._compute)
        for number, output in outputs.items() if self.keeps_features else ():
            if len(slot.features[number]) < rows:
                slot.features[number] = torch.empty(
                    output.shape, dtype=torch.float32, pin_memory=True
                )
            with nvtx.range("write"):
                slot.features[number][:rows].copy_(output.float(), non_blocking=True)
        slot.end.record(self._compute)

    def collect(self) -> list[Finished]:
        finished = []
        # Asked first: a batch that has ended has been copied, so its buffer is released below.
        ended = 0
        while ended < len(self._flights) and self._flights[ended].slot.end.query():
            ended += 1
        for flight in self._flights:
            if flight.release and flight.slot.copy_end.query():
                flight.release(flight.batch)
                flight.release = None
        for _ in range(ended):
            flight = self._flights.popleft()
            batch, slot = flight.batch, flight.slot
            kept = slot.ran if self.keeps_features else ()
            features = {n: slot.features[n][: len(batch.indices)].numpy().copy() for n in kept}
            finished.append(Finished(batch, self._read_marks(flight), features))
            self._idle.append(slot)
        return finished

    def _read_marks(self, flight: _Flight) -> BatchTimes:
        """The slot's events on the host's clock."""
        slot = flight.slot
        events = (
            *(slot.copy_start, slot.copy_end, slot.start, slot.forward_start),
            *(slot.model_ends[number] for number in slot.ran),
            slot.end,
        )
        times = list(map(self._time_of, events))
        decoding = self._decoding_ns(times[3], times[-2], len(flight.batch.indices))
        # The clocks drift apart. Nothing ran before it was submitted, or after it was seen done.
        drift = max(0, flight.submitted - times[0]) + min(0, self._clock.now() - times[-1])
        copy_start, copy_end, start, forward_start, *ends, end = (t + drift for t in times)
        self._anchor, slot.end = slot.end, self._anchor
        self._anchor_ns = end
        by_model = dict(zip(slot.ran, ends, strict=True))
        forward, copy = (forward_start, ends[-1]), (copy_start, copy_end)
        return BatchTimes(start, end, forward, copy, by_model, decoding)

    def _time_of(self, event: torch.cuda.Event) -> int:
        return self._anchor_ns + round(float(self._anchor.elapsed_time(event)) * MS)

    def _decoding_ns(self, start: int, end: int, tiles: int) -> int | None:
        """What decoding took from a forward pass.

        The two share the GPU, so it is the time beyond the model's own, up to their overlap.
        """
        if not self._has_decoded:
            return None
        overlap = 0
        for _ in range(len(self._decodings)):
            began, ended = pair = self._decodings.popleft()
            until = self._time_of(ended) if ended.query() else end + 1
            if began.query():
                overlap += max(0, min(until, end) - max(self._time_of(began), start))
            if until > end:
                self._decodings.append(pair)
        alone = self._batch_ns * self._padded(tiles) // self._batch_size
        return max(0, min(overlap, end - start - alone))
