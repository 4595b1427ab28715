"""From a slide's tiles to a stream of batches: the plan, the ring that it needs, and taking them.

`read_tiles`, a run and the trials all go this way.
"""

from collections.abc import Iterator
from typing import NamedTuple

from wsiprof.engine.loading.loader import Loader, TileBatch, buffers_needed
from wsiprof.engine.loading.ring import batch_bytes, default_prefetch, fit_batches
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import ReadPlan, plan_reads
from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.header import Ints

_WAIT_SECONDS = 0.1


class Stream(NamedTuple):
    """The memory allows `buffers` batches of `batch_limit`, which a small slide does not reach."""

    plan: ReadPlan
    batch_limit: int
    buffers: int

    def is_cramped(self, workers: int) -> bool:
        """Whether these workers would be faster with more buffers."""
        wanted = self.plan.peak_open_batches + default_prefetch(self.plan, workers)
        return min(wanted, len(self.plan.batches)) > self.buffers

    def ring_bytes(self, prefetch: int, repeats: bool = False) -> int:
        """Of a ring for this slide alone, which may be read over and over."""
        plan = self.plan
        stride = batch_bytes(plan.batch_size, plan.size)
        room = self.buffers * batch_bytes(self.batch_limit, plan.size)
        buffers = buffers_needed(plan, prefetch)
        return min(room, stride * (buffers if repeats else min(buffers, len(plan.batches))))


def plan_stream(
    source: Source,
    index: BlockIndex | None,
    origins: Ints,
    *,
    batch_size: int,
    workers: int,
    ring_bytes: int,
    gpu: bool = False,
) -> Stream:
    """The batches shrink where too few would fit in `ring_bytes`."""
    batch_limit, buffers = fit_batches(ring_bytes, batch_size, source.size)
    plan = plan_reads(
        source,
        index,
        origins,
        batch_size=max(1, min(batch_limit, len(origins))),
        buffers=buffers,
        workers=workers,
        gpu=gpu,
    )
    return Stream(plan, batch_limit, buffers)


def batches_of(loader: Loader, plan: ReadPlan) -> Iterator[TileBatch]:
    """Waits for each batch. The caller releases it."""
    loader.add(0, plan)
    while not loader.empty:
        while (batch := loader.take()) is None:
            loader.pump(_WAIT_SECONDS)
        yield batch
