"""The blocks reader's counterpart on a GPU: the same jobs, into buffers on the device.

The CPU decodes any block that the kernels leave, so it alone says whether one is damaged.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

import numpy as np
import torch

from wsiprof.engine.kernels.codestreams import Decoder, FindKernel, Unsupported
from wsiprof.engine.kernels.formats import Header, HeaderReader
from wsiprof.engine.kernels.nvrtc import upload
from wsiprof.engine.kernels.scatter import scatter
from wsiprof.engine.readers.blocks import BlockReader, Stored
from wsiprof.engine.readers.job import GROUP, Job, Reading, Source
from wsiprof.engine.slides.header import Ints
from wsiprof.errors import first_line

#: Above this share of sound blocks, those that the kernels leave to the CPU are worth a word.
MOST_LEFT, MANY_LEFT = 0.25, "the GPU's kernels refuse many of its blocks"
#: Is given the CUDA events before and after a job's kernels.
OnKernels = Callable[[Any, Any], None]


@dataclass
class Device:
    """What a GPU's readers share. Only blocks with a header in `decoders` are decoded there.

    `on_fallback` is told a slide's path, and why the CPU decoded much of a job.
    """

    place: torch.device
    find: FindKernel
    cpu_threads: int
    on_kernels: OnKernels
    on_fallback: Callable[[str, str], None] | None = None
    decoders: dict[Header, Decoder] = field(default_factory=dict)

    def staging(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.place.type == "cuda")

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.place)[0]

    def wait(self) -> None:
        """Sleep until all that this thread has queued is done."""
        if self.place.type == "cuda":
            (done := torch.cuda.Event(blocking=True)).record()
            done.synchronize()

    def timing(self) -> AbstractContextManager[None]:
        return _between_events(self.on_kernels) if self.place.type == "cuda" else nullcontext()


@contextmanager
def _between_events(tell: OnKernels) -> Iterator[None]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    yield
    end.record()
    tell(start, end)


class DeviceBlockReader:
    """`left_to_cpu` counts the blocks that the kernels did not decode."""

    def __init__(self, source: Source, device: Device) -> None:
        assert source.format is not None and source.level.block is not None
        self._source, self._block, self._device = source, source.level.block, device
        self._open = HeaderReader(source.format, self._block)
        self._on_cpu = [BlockReader(source)]
        self._why_left = MANY_LEFT
        self.left_to_cpu = 0

    def close(self) -> None:
        for reader in self._on_cpu:
            reader.close()

    def read(self, job: Job, buffers: Sequence[Any]) -> Reading:
        assert job.blocks is not None
        began = monotonic_ns()
        streams, bytes_read = self._on_cpu[0].fetch(job.blocks, job.upcoming)
        fetched = monotonic_ns()
        table = self._rectangles(job, buffers)
        decoded = self._decode_on_gpu(job, streams, table)
        # A block with no data is all fill.
        self._cut(job, table, np.flatnonzero(job.blocks[:, 3] == 0), None)
        left = sorted(streams.keys() - decoded)
        self.left_to_cpu += len(left)
        errors = self._decode_on_cpu(job, streams, table, left) if left else {}
        if self._device.on_fallback and len(left) - len(errors) > MOST_LEFT * len(streams) + 1:
            self._device.on_fallback(self._source.path, self._why_left)
        self._device.wait()
        ended = monotonic_ns()
        reading = Reading(
            read_ns=ended - began,
            storage_ns=fetched - began,
            decode_ns=ended - fetched,
            bytes_read=bytes_read,
            pixels_decoded=(len(streams) - len(errors)) * self._block[0] * self._block[1],
        )
        if errors:
            reading.failed = np.flatnonzero(np.isin(job.targets[:, GROUP], list(errors))).tolist()
            column, row = job.blocks[min(errors), :2]
            reading.error = f"block {column},{row} is unreadable: {errors[min(errors)]}"
        return reading

    def _decode_on_gpu(self, job: Job, streams: Mapping[int, Stored], table: Ints) -> set[int]:
        """Returns the blocks that are done."""
        bodies: dict[Header, dict[int, memoryview]] = defaultdict(dict)
        last = None
        for group, stream in streams.items():
            if not isinstance(stream, memoryview):
                continue
            try:
                header, body = self._open(stream)
            except Unsupported:
                continue
            if header is not last:  # Hashing a header takes longer than all else here.
                last, own = header, bodies[header]
            own[group] = body
        done: set[int] = set()
        for header, own in bodies.items():
            try:
                if decoder := self._device.decoders.get(header):
                    done.update(self._launch(job, table, decoder, own))
            except torch.OutOfMemoryError:
                self._why_left = "the GPU ran out of memory for decoding"
        return done

    def _launch(
        self, job: Job, table: Ints, decoder: Decoder, bodies: dict[int, memoryview]
    ) -> list[int]:
        device, groups = self._device, np.array(list(bodies))
        lengths = np.array([len(body) for body in bodies.values()])
        starts, staged = lengths.cumsum() - lengths, device.staging([int(lengths.sum()) + 1])
        memory = staged.numpy().data
        for start, body in zip(starts.tolist(), bodies.values(), strict=True):
            memory[start : start + len(body)] = body
        data = staged.to(device.place, non_blocking=True)
        with device.timing():
            pixels, refused = decoder(data, np.column_stack([starts, lengths]))
            self._cut(job, table, groups, pixels)
        is_refused = device.staging(refused.shape).copy_(refused, non_blocking=True)
        device.wait()
        done: list[int] = groups[is_refused.numpy() == 0].tolist()
        return done

    def _decode_on_cpu(
        self, job: Job, streams: Mapping[int, Stored], table: Ints, groups: list[int]
    ) -> dict[int, str]:
        """Returns why each of those that are damaged is."""
        blocks, errors = job.blocks, {}
        assert blocks is not None
        staged = self._device.staging([len(groups), *self._block[::-1], 3])
        pixels, threads = staged.numpy(), min(len(groups), self._device.cpu_threads)
        self._on_cpu += [BlockReader(self._source) for _ in range(threads - len(self._on_cpu))]

        def decode(first: int, reader: BlockReader) -> None:
            for number in range(first, len(groups), threads):
                group = groups[number]
                try:
                    reader.decode(streams[group], *blocks[group, :2].tolist())
                    pixels[number] = reader.pixels
                except Exception as error:  # Each codec has its own class.
                    errors[group] = first_line(error)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(decode, range(threads), self._on_cpu))
        self._cut(job, table, np.array(groups), staged.to(self._device.place, non_blocking=True))
        return errors

    def _rectangles(self, job: Job, buffers: Sequence[torch.Tensor]) -> Ints:
        """A row of `scatter`'s table for each target, with its source counted from its block's."""
        assert job.blocks is not None
        size, level, pieces = self._source.size, self._source.level, job.pieces()
        batch, tile, to_x, to_y, x, y, width, height = pieces.T
        starts = np.array([buffer.data_ptr() for buffer in buffers])
        # Edge blocks are padded with anything.
        visible = (level.width, level.height) - job.blocks[job.targets[:, GROUP], :2] * self._block
        copied = np.clip(visible - pieces[:, 4:6], 0, pieces[:, 6:])
        source = 3 * (y * self._block[0] + x)
        target = starts[batch] + 3 * ((tile * size + to_y) * size + to_x)
        return np.column_stack([source, target, 3 * width, height, 3 * copied[:, 0], copied[:, 1]])

    def _cut(self, job: Job, table: Ints, groups: Ints, pixels: torch.Tensor | None) -> None:
        """Copy these blocks' `pixels` into their tiles."""
        assert job.blocks is not None
        image_of = np.full(len(job.blocks), -1)
        image_of[groups] = np.arange(len(groups))
        images = image_of[job.targets[:, GROUP]]
        rows, images = table[images >= 0], images[images >= 0]
        if pixels is None:
            rows[:, 4:] = 0
        else:
            rows[:, 0] += pixels.data_ptr() + images * pixels.stride(0)
        if len(rows):
            strides = 3 * self._block[0], 3 * self._source.size
            there = upload(rows, self._device.place)
            scatter(self._device.find, there, int(rows[:, 3].max()), *strides, self._source.fill)
