"""Feeds jobs to the workers as buffers come free, and hands over batches as they fill."""

import os
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from wsiprof.engine.loading.pool import Pool, ProcessPool
from wsiprof.engine.loading.ring import MAX_BUFFERS, Buffers, assign, batch_bytes, pending_offset
from wsiprof.engine.loading.worker import Result, Ticket
from wsiprof.engine.readers.job import BATCH, ROW
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.events import Emit

# The model may hold one buffer while the next is being copied.
BUFFERS_IN_USE = 2


@dataclass(frozen=True)
class TileBatch:
    """Tiles in a ring buffer, valid until released. `failed` maps unreadable rows to the reason.

    Where the GPU decodes, `pixels` is a tensor on the device.
    """

    slide: int
    index: int
    indices: Ints
    pixels: Pixels
    failed: dict[int, str]
    buffer: int
    ready_behind: int
    ends_slide: bool

    def readable_rows(self) -> Ints:
        return np.delete(np.arange(len(self.indices)), list(self.failed))


@dataclass
class _Progress:
    """How far one plan has got. Jobs from `next_served` to `next_job` still lack buffers."""

    number: int
    slide: int
    plan: ReadPlan
    fd: int
    jobs_left: Counter[int]
    next_job: int = 0
    next_served: int = 0
    next_batch: int = 0
    buffers: dict[int, int] = field(default_factory=dict)
    failed: dict[int, dict[int, str]] = field(default_factory=dict)

    @property
    def dispatched(self) -> bool:
        return self.next_job == len(self.plan.job_batches)

    @property
    def served(self) -> bool:
        return self.next_served == len(self.plan.job_batches)

    def pending_offset(self, batch: int) -> int:
        return pending_offset(len(self.plan.job_bytes), batch)


def buffers_needed(plan: ReadPlan, prefetch: int) -> int:
    return min(MAX_BUFFERS, plan.peak_open_batches + prefetch + BUFFERS_IN_USE)


def plan_file(plan: ReadPlan) -> int:
    """A memory file from which workers read their jobs."""
    fd = os.memfd_create("wsiprof-plan")
    with os.fdopen(fd, "wb", closefd=False) as file:
        file.write(plan.job_bytes)
    return fd


class Loader:
    """Driven by the loop's own thread: only the loop frees buffers, so no other has work to do."""

    def __init__(self, ring: Buffers, pool: Pool, prefetch: int, emit: Emit) -> None:
        self._ring = ring
        self._pool = pool
        self.prefetch = prefetch
        self._emit = emit
        self._plans: deque[_Progress] = deque()
        self._plans_added = 0
        self._stride = 0
        self._in_use: set[int] = set()
        self._ready = 0

    @property
    def wants_plan(self) -> bool:
        return not self._plans or self._plans[-1].dispatched

    @property
    def empty(self) -> bool:
        return not self._plans

    def add(self, slide: int, plan: ReadPlan) -> None:
        if not plan.batches:
            return
        fd = plan_file(plan)
        jobs_left = Counter(batch for batches in plan.job_batches for batch in batches)
        self._plans.append(_Progress(self._plans_added, slide, plan, fd, jobs_left))
        self._plans_added += 1

    def pump(self, timeout: float = 0) -> None:
        """Start the jobs that now have room, and take in results, waiting up to `timeout`."""
        for progress in self._plans:
            while not progress.served and self._serve(progress):
                pass
            if not progress.served:
                break
        self._send_early()
        for result in self._pool.collect(timeout):
            self._absorb(result)

    def take(self) -> TileBatch | None:
        """The next batch, if it is ready."""
        if not self._plans or self._plans[0].jobs_left[self._plans[0].next_batch]:
            return None
        progress = self._plans[0]
        plan, index = progress.plan, progress.next_batch
        progress.next_batch += 1
        self._ready -= 1
        ends_slide = progress.next_batch == len(plan.batches)
        if ends_slide:
            os.close(self._plans.popleft().fd)
        indices, buffer = plan.batches[index], progress.buffers.pop(index)
        pixels = self._ring.buffer(buffer, plan.batch_size, plan.size)[: len(indices)]
        failed = progress.failed.pop(index, {})
        return TileBatch(
            progress.slide, index, indices, pixels, failed, buffer, self._ready, ends_slide
        )

    def release(self, batch: TileBatch) -> None:
        self._in_use.remove(batch.buffer)

    def fall_silent(self) -> None:
        """Report no more jobs: what follows is not part of the run's figures."""
        self._emit = lambda event: None

    def close(self) -> None:
        self._pool.close()
        while self._plans:
            os.close(self._plans.pop().fd)

    def _serve(self, progress: _Progress) -> bool:
        """Give the next job buffers, if enough are free, and send it unless it went early."""
        plan, job = progress.plan, progress.next_served
        size, room = batch_bytes(plan.batch_size, plan.size), len(self._ring.memory)
        if not self._in_use:
            self._stride = size
        capacity = min(room // self._stride, buffers_needed(plan, self.prefetch))
        if self._stride != size and (self._stride < size or capacity <= plan.peak_open_batches):
            return False  # The ring must be divided anew, and for that it must be empty.
        # A job that went early may be done already, and its batches taken.
        untaken = (batch for batch in plan.job_batches[job] if batch >= progress.next_batch)
        new = [batch for batch in untaken if batch not in progress.buffers]
        if new:
            if len(self._in_use) + len(new) > capacity:
                return False
            free = (at for at in range(0, room, self._stride) if at not in self._in_use)
            progress.buffers.update(zip(new, free, strict=False))
            self._in_use.update(progress.buffers[batch] for batch in new)
        if job == progress.next_job:
            self._send(progress)
        else:
            for batch in new:
                assign(progress.fd, progress.pending_offset(batch), progress.buffers[batch])
        progress.next_served += 1
        return True

    def _send_early(self) -> None:
        """Where the ring is what holds jobs back, let each worker decode one block meanwhile."""
        if not isinstance(self._pool, ProcessPool):
            return
        allowed = self._pool.workers - sum(p.next_job - p.next_served for p in self._plans)
        for progress in self._plans:
            plan = progress.plan
            wanted = buffers_needed(plan, self.prefetch) * batch_bytes(plan.batch_size, plan.size)
            helps = plan.one_block_a_job and wanted > len(self._ring.memory)
            while helps and allowed > 0 and not progress.dispatched:
                self._send(progress)
                allowed -= 1
            if not progress.dispatched:
                return

    def _send(self, progress: _Progress) -> None:
        plan, job = progress.plan, progress.next_job
        start, end = plan.job_offsets[job : job + 2]
        buffers = [
            progress.buffers.get(b, progress.pending_offset(b)) for b in plan.job_batches[job]
        ]
        ticket = Ticket(
            progress.number, progress.slide, job, start, end - start, plan.batch_size, buffers
        )
        self._pool.submit(ticket, progress.fd)
        progress.next_job += 1

    def _absorb(self, result: Result) -> None:
        progress = self._plans[result.plan - self._plans[0].number]
        batches = progress.plan.job_batches[result.job]
        for event in result.events:
            self._emit(event)
        if result.failed:
            rows = np.flatnonzero(np.unpackbits(np.frombuffer(result.failed, np.uint8)))
            for buffer, row in (
                progress.plan.job(result.job).targets[rows][:, [BATCH, ROW]].tolist()
            ):
                progress.failed.setdefault(batches[buffer], {})[row] = result.error or "unreadable"
        for batch in batches:
            progress.jobs_left[batch] -= 1
            self._ready += not progress.jobs_left[batch]
