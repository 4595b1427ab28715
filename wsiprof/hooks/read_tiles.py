"""How `wsiprof.read_tiles` reports itself, as a loader, in a watched script."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import channel, files, jobs, slides
from .loop import LOOP
from .shared import meter


@contextmanager
def unwatched() -> Iterator[None]:
    """Its own use of the slide libraries is not the script's."""
    hooks = [hook for hook in (slides.HOOK, files.HOOK) if hook.on]
    for hook in hooks:
        hook.on = False
    try:
        yield
    finally:
        for hook in hooks:
            hook.on = True


def started(began: int, workers: list[int], slide: dict[str, Any]) -> None:
    channel.queue("slide", t=began, **slide)
    LOOP.start_loader(began, workers=workers, prefetch=0, pin_memory=None)


def job_done(job: Any, source: Any, first: tuple[int, int], cells: list[int]) -> None:
    """`job` is a `WorkerBatch` on the monotonic clock, and `source` what it read from."""
    reads = jobs.SlideReads(source.size)
    reads.count = job.tiles
    reads.cells = dict.fromkeys(cells, (job.t - job.start) // max(1, job.tiles))
    reads.queue(source.path, source.level.index)
    channel.send(
        "job",
        t=job.t,
        start=job.start,
        place="loader",
        worker=job.worker,
        tiles=job.tiles,
        usage={name: getattr(job, name) for name in meter.FIELDS},
        bytes_read=job.bytes_read,
        read_ns=job.t - job.start,
        read_cpu_ns=job.cpu_ns,
        pixels_covered=job.pixels_covered,
        pixels_decoded=job.pixels_decoded,
        first=first,
        thread=threading.get_native_id(),
    )


def begin_wait() -> int:
    jobs.end_loose_reads()
    return LOOP.begin_wait()


def delivered(began: int, tiles: int) -> None:
    LOOP.end_wait(began, tiles)


def ended() -> None:
    LOOP.begin_wait()
    channel.send("loader_ended", t=channel.now())
