"""torch's DataLoader: its start-up, the loop's waits for it, and each worker's batches."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import channel, jobs
from .batches import count_bytes, count_images
from .guard import Hook
from .loop import LOOP
from .shared.ptrace import allow_stack_dumps

HOOK = Hook("the DataLoader")
_TIMED = "_wsiprof_times_collate"
_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


def install(torch: ModuleType) -> None:
    data = torch.utils.data

    def begin_fetch(args: tuple[Any, ...], _: object) -> jobs.Job | None:
        if jobs.in_loader():
            return None
        fetcher, worker = args[0], data.get_worker_info()
        if not vars(fetcher).get(_TIMED):
            vars(fetcher)[_TIMED] = True
            HOOK.patch(fetcher, "collate_fn", _begin_collate, _end_collate)
        return jobs.Job("loader", bool(worker or jobs.POOLED), worker.id if worker else None)

    HOOK.patch(data.DataLoader, "__iter__", _begin_start, _end_start)
    HOOK.patch(data.dataloader._BaseDataLoaderIter, "__next__", _begin_next, _end_next)
    HOOK.patch(data.dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", _dismiss, None)
    for fetcher in (
        data._utils.fetch._MapDatasetFetcher,
        data._utils.fetch._IterableDatasetFetcher,
    ):
        HOOK.patch(fetcher, "fetch", begin_fetch, _end_fetch)
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(HOOK.call, _dismiss_all)


def as_start(start: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Measures another way to get a loader's iterator."""
    return HOOK.wrap(start, _begin_start, _end_start)


def _after_fork() -> None:
    _iterators.clear()
    HOOK.call(allow_stack_dumps)


def _end_fetch(job: jobs.Job, batch: Any, error: BaseException | None) -> None:
    job.end(None if error else count_images(batch))


def _outside_reads(job: jobs.Job) -> tuple[int, int]:
    """Two clocks that stand still during reads, since some collate functions do the reading."""
    return channel.now() - job.read_ns - job.open_ns, job.cpu_clock() - job.read_cpu_ns


def _begin_collate(*_: object) -> tuple[jobs.Job, tuple[int, int]] | None:
    return (job, _outside_reads(job)) if (job := jobs.current()) else None


def _end_collate(token: tuple[jobs.Job, tuple[int, int]], *_: object) -> None:
    job, began = token
    job.collate_ns, job.collate_cpu_ns = (
        now - then for now, then in zip(_outside_reads(job), began)
    )


def _begin_start(args: tuple[Any, ...], _: object) -> tuple[Any, int] | None:
    if jobs.in_loader():
        return None
    jobs.end_loose_reads()
    LOOP.report()
    return args[0], channel.now()


def _end_start(token: tuple[Any, int], iterator: Any, error: BaseException | None) -> None:
    loader, began = token
    if error:
        return
    _iterators.add(iterator)
    LOOP.start_loader(
        began,
        workers=[worker.pid for worker in getattr(iterator, "_workers", ())],
        prefetch=int(loader.prefetch_factor or 0),
        pin_memory=bool(loader.pin_memory),
    )


def _begin_next(args: tuple[Any, ...], _: object) -> tuple[Any, int] | None:
    if jobs.in_loader():
        return None
    jobs.end_loose_reads()
    return args[0], LOOP.begin_wait()


def _end_next(token: tuple[Any, int], batch: Any, error: BaseException | None) -> None:
    iterator, began = token
    if error is None:
        LOOP.end_wait(began, count_images(batch), count_bytes(batch))
        return
    LOOP.report()
    if isinstance(error, StopIteration):
        channel.send("loader_ended", t=channel.now())
    else:
        channel.send("waited", t=channel.now(), start=began)
        _report_deaths(iterator)


def _report_deaths(iterator: Any) -> None:
    for number, worker in enumerate(getattr(iterator, "_workers", ())):
        if worker.exitcode:
            channel.send("worker_died", t=channel.now(), worker=number, exit_code=worker.exitcode)
            _iterators.discard(iterator)
            return


def _dismiss(args: tuple[Any, ...], _: object) -> None:
    if (iterator := args[0]) in _iterators:
        _report_deaths(iterator)
        _iterators.discard(iterator)


def _dismiss_all() -> None:
    for iterator in list(_iterators):
        _report_deaths(iterator)
