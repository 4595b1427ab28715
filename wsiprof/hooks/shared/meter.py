"""What a thread can measure about itself, in a few microseconds."""

from __future__ import annotations

import os
import resource
import threading
import time
from typing import Any

FIELDS = ("cpu_ns", "run_queue_ns", "kernel_ns", "minor_faults", "major_faults", "disk_bytes")
_PROBE_EVERY_SECONDS = 0.25
# Long enough for a thread that wants the GIL to wake up and take it.
_PROBE_SLEEP_NS = 100_000
_CONTENDED_NS = 2_000_000

Usage = tuple[Any, ...]


def raise_if_scripts(error: OSError) -> None:
    """A script's alarm handler may raise TimeoutError anywhere. The kernel's have a number."""
    if error.errno is None:
        raise error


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


def bytes_read(whole_process: bool = False) -> int | None:
    try:
        with open("/proc/self/io" if whole_process else "/proc/thread-self/io", "rb", 0) as file:
            return int(file.read(100).split()[1])
    except OSError as error:
        raise_if_scripts(error)
        return None


def _run_queue_ns(whole_process: bool) -> int | None:
    tasks = ["/proc/thread-self"]
    if whole_process:
        tasks = [f"/proc/self/task/{thread}" for thread in os.listdir("/proc/self/task")]
    waits = [scheduled[1] for task in tasks if (scheduled := schedstat(task))]
    return sum(waits) if waits else None


def read(whole_process: bool = False) -> Usage:
    usage = resource.getrusage(resource.RUSAGE_SELF if whole_process else resource.RUSAGE_THREAD)
    return (
        time.process_time_ns() if whole_process else time.thread_time_ns(),
        _run_queue_ns(whole_process),
        round(usage.ru_stime * 1e9),
        usage.ru_minflt,
        usage.ru_majflt,
        usage.ru_inblock * 512,
    )


def since(before: Usage, whole_process: bool = False) -> dict[str, Any]:
    """What has been used since a `read`, named as in a `WorkerBatch`."""
    # A thread that has ended takes its run-queue time with it, so a total can fall.
    return {
        name: None if old is None or new is None else max(0, new - old)
        for name, old, new in zip(FIELDS, before, read(whole_process))
    }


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
