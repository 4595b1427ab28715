"""The decode rung: the slide's own blocks, already in memory, decoded in each way that there is."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import cycle
from typing import Literal

import numpy as np

from wsiprof.engine.kernels.codestreams import Unsupported
from wsiprof.engine.kernels.formats import MOST_PIXELS, HeaderReader, build_decoder
from wsiprof.engine.planning.prepare import PreparedSlide
from wsiprof.engine.readers.blocks import BlockReader, Stored
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import touched_blocks
from wsiprof.engine.slides.header import Ints
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.errors import InputError, first_line
from wsiprof.events import Emit, Notice, RunClock
from wsiprof.system.cgroup import usable_cores

_SECONDS = 0.2
_SAMPLE_PIXELS = 1 << 27
_MAX_BLOCKS, _MAX_GPU_BLOCKS = 256, 1024
_MAX_THREADS = 32

Timing = tuple[Literal["cpu", "gpu"], int, int, float]
Block = tuple[Stored, int, int]


def time_decoding(slide: PreparedSlide, device: str, clock: RunClock, emit: Emit) -> list[Timing]:
    def notice(message: str) -> None:
        emit(Notice(t=clock.now(), message=message))

    if refusal := slide.facts.blocks_refusal:
        notice(
            f"decoding is not timed apart, as the blocks reader cannot serve the slide: {refusal}"
        )
        return []
    source, streams = _sample(slide)
    assert source.format is not None
    most = min(_MAX_THREADS, usable_cores())
    counts = sorted({most, *(2**power for power in range(most.bit_length()))}) if streams else []
    timings: list[Timing] = [("cpu", n, 1, _on_cpu(source, streams, n)) for n in counts]
    if streams and device != "cpu":
        try:
            timings += _on_gpu(source, streams, device)
        except (Unsupported, InputError) as reason:
            notice(f"decoding on the GPU is not timed: {reason}")
    return timings


def _sample(slide: PreparedSlide) -> tuple[Source, list[Block]]:
    """Sound blocks from all over the tiles, each with its column and row, the most usual first."""
    planned = slide.plan.job(0).source
    level = planned.level
    index = block_index(read_header(planned.path), level)
    source = Source(planned.path, level, planned.size, index.format)
    blocks = index.locate(touched_blocks(source, level.snap(slide.coords) + index.format.shift)[0])
    blocks = blocks[blocks[:, 3] > 0]
    count = min(len(blocks), _MAX_BLOCKS, max(1, _SAMPLE_PIXELS // math.prod(level.block or ())))
    chosen = ((np.arange(count) + 0.5) * len(blocks) / max(1, count)).astype(int)
    blocks, sound = blocks[chosen], []
    # Large blocks allow only a few calls, so those should be typical ones.
    if 0 < count < _MAX_BLOCKS:
        blocks = blocks[np.argsort(np.abs(blocks[:, 3] - blocks[:, 3].mean()), kind="stable")]
    with closing(BlockReader(source)) as reader:
        for group, stream in sorted(reader.fetch(blocks)[0].items()):
            column, row = blocks[group, :2].tolist()
            with suppress(Exception):  # Each codec has its own class.
                reader.decode(stream, column, row)
                sound.append((stream, column, row))
    return source, sound


def _calls_per_second(call: Callable[[], object]) -> float:
    call()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < _SECONDS:
        call()
        calls += 1
    return calls / elapsed


def _on_cpu(source: Source, streams: list[Block], threads: int) -> float:
    def decode(thread: int) -> float:
        first = thread if len(streams) == _MAX_BLOCKS else 0
        turns = cycle(streams[first:] + streams[:first])
        with closing(BlockReader(source)) as reader:
            start.wait()
            return _calls_per_second(lambda: reader.decode(*next(turns)))

    start = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(decode, range(threads)))


def _on_gpu(source: Source, streams: list[Block], device: str) -> Iterator[Timing]:
    import torch

    from wsiprof.engine.kernels.nvrtc import Kernel, KernelError, upload

    assert source.format is not None and source.level.block is not None
    open_block, place = HeaderReader(source.format, source.level.block), torch.device(device)
    usual = open_block(streams[0][0] if isinstance(streams[0][0], memoryview) else memoryview(b""))
    bodies = []
    for stream, _, _ in streams:
        with suppress(Unsupported):
            if (
                isinstance(stream, memoryview)
                and (opened := open_block(stream)).header == usual.header
            ):
                bodies.append(opened.body)
    try:
        decoder = build_decoder(usual.header, place, partial(Kernel, device=place))
    except KernelError as error:
        raise InputError(first_line(error)) from None
    lengths = np.array([len(body) for body in bodies])
    spans = np.column_stack([lengths.cumsum() - lengths, lengths])
    data = np.concatenate(bodies)
    for at_once in sorted({1, min(MOST_PIXELS // math.prod(source.level.block), _MAX_GPU_BLOCKS)}):
        taken = np.resize(spans, (at_once, 2))

        def decode(taken: Ints = taken) -> None:
            decoder(upload(data[: taken.sum(axis=1).max()], place), taken)
            torch.cuda.synchronize(place)

        yield "gpu", 1, at_once, at_once * _calls_per_second(decode)
