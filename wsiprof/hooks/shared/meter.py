"""What a thread can measure about itself, in a few microseconds."""

from __future__ import annotations

import os
import resource
import threading
import time
from collections.abc import Sequence
from typing import Any

from .signals import raise_if_scripts

FIELDS = ("cpu_ns", "run_queue_ns", "kernel_ns", "minor_faults", "major_faults", "disk_bytes")
_PROBE_EVERY_SECONDS = 0.25
# Long enough for a thread that wants the GIL to wake up and take it.
_PROBE_SLEEP_NS = 100_000
_CONTENDED_NS = 2_000_000
BUSY_SHARE = 0.25
_DATES_BYTES = 8192

Usage = tuple[Any, ...]


def schedstat(task: str = "/proc/thread-self") -> tuple[int, int] | None:
    """A thread's time on a core and waiting for one, where the kernel keeps count."""
    try:
        fd = os.open(f"{task}/schedstat", os.O_RDONLY)
        try:
            fields = os.read(fd, 100).split()
        finally:
            os.close(fd)
        return (int(fields[0]), int(fields[1])) if fields else None
    except OSError as error:
        raise_if_scripts(error)
        return None


def _io_counts(whole_process: bool) -> list[bytes] | None:
    try:
        with open("/proc/self/io" if whole_process else "/proc/thread-self/io", "rb", 0) as file:
            return file.read(300).split()[1::2]
    except OSError as error:
        raise_if_scripts(error)
        return None


def bytes_read(whole_process: bool = False) -> int | None:
    return int(counts[0]) if (counts := _io_counts(whole_process)) else None


def bytes_written() -> tuple[int, int] | None:
    """By this thread: through system calls, and towards a disk, which counts mapped files too."""
    return (int(counts[1]), int(counts[5])) if (counts := _io_counts(False)) else None


def written_between(before: Sequence[int], after: Sequence[int]) -> int:
    """From two `bytes_written`. A file's new date alone dirties a page, even a pipe's."""
    called, dirtied = (new - old for new, old in zip(after, before))
    return max(0, called, dirtied if dirtied > _DATES_BYTES else 0)


def read(whole_process: bool = False) -> Usage:
    """A value for each of `FIELDS`, and then each thread's `schedstat`."""
    tasks = ["/proc/thread-self"]
    if whole_process:
        tasks = [f"/proc/self/task/{thread}" for thread in os.listdir("/proc/self/task")]
    threads = {task: scheduled for task in tasks if (scheduled := schedstat(task))}
    usage = resource.getrusage(resource.RUSAGE_SELF if whole_process else resource.RUSAGE_THREAD)
    return (
        time.process_time_ns() if whole_process else time.thread_time_ns(),
        sum(waited for _, waited in threads.values()) if threads else None,
        round(usage.ru_stime * 1e9),
        usage.ru_minflt,
        usage.ru_majflt,
        usage.ru_inblock * 512,
        threads,
    )


def since(before: Usage, after: Usage | None = None) -> dict[str, Any]:
    """What has been used since a `read`, named as in a `WorkerBatch`."""
    # A thread that has ended takes its run-queue time with it, so a total can fall.
    return {
        name: None if old is None or new is None else max(0, new - old)
        for name, old, new in zip(FIELDS, before, after or read())
    }


def busy_threads(before: Usage, after: Usage) -> int | None:
    """How many threads wanted a core for a fair part of the time between two readings."""
    wanted = [sum(now) - sum(before[-1].get(task, ())) for task, now in after[-1].items()]
    return sum(each >= BUSY_SHARE * max(wanted) for each in wanted) or None


class GilMeter:
    """Lets go of the GIL four times a second, and times getting it back."""

    def __init__(self) -> None:
        self._due = 0.0
        self._cpu_ns: dict[int | None, int] = {}

    def probe_if_due(self) -> tuple[int, str | None] | None:
        """The wait in nanoseconds, and the thread to blame if it was long."""
        if time.monotonic() < self._due:
            return None
        wait = _gil_wait_ns() if threading.active_count() > 1 else 0
        self._due = time.monotonic() + _PROBE_EVERY_SECONDS
        return wait, self._busiest_thread() if wait >= _CONTENDED_NS else None

    def _busiest_thread(self) -> str | None:
        used = {}
        for thread in threading.enumerate():
            scheduled = schedstat(f"/proc/self/task/{thread.native_id}")
            if scheduled and thread is not threading.current_thread():
                used[thread.name] = scheduled[0] - self._cpu_ns.get(thread.native_id, 0)
                self._cpu_ns[thread.native_id] = scheduled[0]
        return max(used, key=used.__getitem__, default=None)


def _gil_wait_ns() -> int:
    sleeps, began = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, time.monotonic_ns()
    time.sleep(_PROBE_SLEEP_NS / 1e9)
    late = time.monotonic_ns() - began - _PROBE_SLEEP_NS
    # Waiting for a core makes a sleep late too, but only the GIL puts the thread to sleep again.
    return late if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - sleeps > 1 else 0
