"""The blocks reader's counterpart on a GPU: the same jobs, into buffers on the device."""

from collections.abc import Sequence
from contextlib import closing
from time import monotonic_ns
from typing import Any, Protocol

import numpy as np
import torch

from wsiprof.engine.kernels.scatter import scatter
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.job import GROUP, Job, Reading, Source
from wsiprof.engine.slides.block_file import BlockFile, Stream
from wsiprof.engine.slides.header import Ints

# Two right decoders differ by a small fraction of a level on average, and a wrong one by tens.
MAX_MEAN_ERROR = 1.0
_CHECKED_PIXELS = 1 << 20


class Decoder(Protocol):
    device: torch.device

    def decode(self, jpegs: Sequence[bytes], ycbcr: bool, shape: tuple[int, ...]) -> list[int]: ...

    def wait(self) -> None: ...


class DeviceBlockReader:
    """`errors` has the mean error of each kind of block that has been checked, and is added to."""

    def __init__(self, source: Source, decoder: Decoder, errors: dict[object, float]) -> None:
        assert source.format is not None and source.level.block is not None
        self._source, self._format, self._block = source, source.format, source.level.block
        self._decoder = decoder
        self._errors = errors
        self._kind = (self._format.ycbcr, self._format.jpeg_tables, self._block)
        self._file = BlockFile(source.path)

    def close(self) -> None:
        self._file.close()

    def read(self, job: Job, buffers: Sequence[Any]) -> Reading:
        assert job.blocks is not None
        began = monotonic_ns()
        streams, bytes_read = self._file.fetch(job.blocks, job.upcoming)
        fetched = monotonic_ns()
        addresses = self._decode(streams, len(job.blocks))
        self._cut(job, addresses, buffers)
        self._decoder.wait()
        ended = monotonic_ns()
        reading = Reading(
            read_ns=ended - began,
            storage_ns=fetched - began,
            decode_ns=ended - fetched,
            bytes_read=bytes_read,
            pixels_decoded=int(np.count_nonzero(addresses)) * self._block[0] * self._block[1],
        )
        if bad := [group for group in streams if not addresses[group]]:
            reading.failed = np.flatnonzero(np.isin(job.targets[:, GROUP], bad)).tolist()
            column, row = job.blocks[bad[0], :2]
            reason = (
                streams[bad[0]] if isinstance(streams[bad[0]], OSError) else "nvJPEG refuses it"
            )
            reading.error = f"block {column},{row} is unreadable: {reason}"
        if self._kind not in self._errors:
            self._check(job.blocks, streams, addresses, reading)
            if reading.pixel_error:
                self._errors[self._kind] = reading.pixel_error[1]
        if (error := self._errors.get(self._kind, 0)) > MAX_MEAN_ERROR:
            reading.failed = list(range(len(job.targets)))
            reading.error = (
                f"the GPU's pixels differ from the CPU's by {error:.1f} levels on average"
            )
        return reading

    def _decode(self, streams: dict[int, Stream], blocks: int) -> Ints:
        jpegs = {
            group: self._format.whole_jpeg(stream)
            for group, stream in streams.items()
            if not isinstance(stream, OSError)
        }
        addresses = np.zeros(blocks, np.int64)
        if jpegs:
            shape = (self._block[1], self._block[0], 3)
            decoded = self._decoder.decode(list(jpegs.values()), self._format.ycbcr, shape)
            addresses[list(jpegs)] = decoded
        return addresses

    def _cut(self, job: Job, addresses: Ints, buffers: Sequence[torch.Tensor]) -> None:
        assert job.blocks is not None
        size, level, groups = self._source.size, self._source.level, job.targets[:, GROUP]
        pieces = job.pieces()
        batch, tile, to_x, to_y, x, y, width, height = pieces.T
        starts = np.array([buffer.data_ptr() for buffer in buffers])
        # Edge blocks are padded with anything, and a block with no data is all fill.
        visible = (level.width, level.height) - job.blocks[groups, :2] * self._block
        copied = np.clip(visible - pieces[:, 4:6], 0, pieces[:, 6:]) * (addresses[groups, None] > 0)
        table = np.column_stack(
            [
                addresses[groups] + 3 * (y * self._block[0] + x),
                starts[batch] + 3 * ((tile * size + to_y) * size + to_x),
                *(3 * width, height, 3 * copied[:, 0], copied[:, 1]),
            ]
        )
        scatter(table, 3 * self._block[0], 3 * size, self._decoder.device, self._source.fill)

    def _check(
        self, blocks: Ints, streams: dict[int, Stream], addresses: Ints, reading: Reading
    ) -> None:
        """Compare the job's most detailed blocks with the CPU's decoding of them."""
        (width, height), level, device = self._block, self._source.level, self._decoder.device
        detailed = [group for group in np.argsort(-blocks[:, 3]).tolist() if addresses[group]]
        copy = torch.empty((height, width, 3), dtype=torch.uint8, device=device)
        errors = []
        with closing(BlockReader(self._source)) as cpu:
            for group in detailed[: max(1, _CHECKED_PIXELS // (width * height))]:
                column, row = blocks[group, :2].tolist()
                try:
                    cpu.decode(streams[group], column, row)
                except Exception:  # A corrupt block says nothing about the rest.
                    continue
                whole = [addresses[group], copy.data_ptr(), *(3 * width, height) * 2]
                scatter(np.array([whole]), 3 * width, 3 * width, device, self._source.fill)
                inside = np.s_[: level.height - row * height, : level.width - column * width]
                ours, theirs = copy.cpu().numpy()[inside], cpu.pixels[inside]
                errors.append((np.maximum(ours, theirs) - np.minimum(ours, theirs)).ravel())
        if errors:
            error = np.concatenate(errors)
            reading.pixel_error = int(error.max()), float(error.mean())
