"""Trying the kernels on a job's most detailed blocks, beside the CPU's decoder."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from wsiprof.engine.loading.gpu.reader import Device, DeviceBlockReader
from wsiprof.engine.readers.blocks import BlockReader
from wsiprof.engine.readers.job import Job

_CHECKED_PIXELS = 1 << 19


class Trial(NamedTuple):
    """Errors are in levels of 255. `left` is the share of sound blocks that the kernels refused."""

    max_error: int
    mean_error: float
    left: float


def try_kernels(job: Job, device: Device) -> Trial | None:
    """None if the CPU finds all of those blocks damaged."""
    block = job.source.level.block
    assert job.blocks is not None and block is not None
    count = max(1, _CHECKED_PIXELS // (block[0] * block[1]))
    blocks = job.blocks[np.argsort(-job.blocks[:, 3], kind="stable")[:count]]
    blocks, size = blocks[blocks[:, 3] > 0], min(block)
    # Each block gives one tile.
    numbers = np.arange(len(blocks))
    targets = np.column_stack([numbers, blocks[:, :2] * block, 0 * numbers, numbers])
    job = Job(replace(job.source, size=size), targets, blocks, len(blocks))
    theirs = np.zeros((len(blocks), size, size, 3), np.uint8)
    ours = torch.zeros(theirs.shape, dtype=torch.uint8, device=device.place)
    with (
        closing(BlockReader(job.source)) as cpu,
        closing(DeviceBlockReader(job.source, device)) as gpu,
    ):
        damaged = cpu.read(job, [theirs]).failed
        gpu.read(job, [ours])
    if (sound := len(blocks) - len(damaged)) == 0:
        return None
    found = ours.cpu().numpy()
    error = np.delete(np.maximum(found, theirs) - np.minimum(found, theirs), damaged, axis=0)
    return Trial(int(error.max()), float(error.mean()), (gpu.left_to_cpu - len(damaged)) / sound)
