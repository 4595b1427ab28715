"""How `wsiprof.read_tiles` reports itself, as a loader, in a watched script."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import channel, jobs, slides
from .loop import LOOP
from .shared import meter


@contextmanager
def unwatched() -> Iterator[None]:
    """Its own use of OpenSlide is not the script's."""
    was_on, slides.HOOK.on = slides.HOOK.on, False
    try:
        yield
    finally:
        slides.HOOK.on = was_on


def started(began: int, workers: list[int], slide: dict[str, Any]) -> None:
    LOOP.new_loader()
    channel.queue("slide", t=began, **slide)
    channel.send(
        "loader", t=channel.now(), start=began, workers=workers, prefetch=0, pin_memory=None
    )


def job_done(job: Any, first: tuple[str, int, int, int], cells: list[int]) -> None:
    """`job` is a `WorkerBatch` on the monotonic clock."""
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
        cells=cells[: jobs.MAX_CELLS],
    )


def begin_wait() -> int:
    jobs.end_loose_reads()
    return LOOP.begin_wait()


def delivered(began: int, tiles: int) -> None:
    LOOP.end_wait(began, tiles)


def ended() -> None:
    LOOP.begin_wait()
    channel.send("loader_ended", t=channel.now())
