"""What one process of a running job has used, and which files it has open, from /proc."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsiprof.hooks.shared.meter import BUSY_SHARE, schedstat, written_between


class Counters(NamedTuple):
    """`threads` has each thread's time on a core and queueing for one. The rest are bytes.

    `written` is through system calls, and `dirtied` towards a disk.
    """

    threads: dict[int, tuple[int, int]]
    read: int | None = None
    from_disk: int | None = None
    written: int | None = None
    dirtied: int | None = None

    def since(self, earlier: "Counters") -> "Counters":
        threads = {}
        for thread, (cpu, queue) in self.threads.items():
            cpu_before, queue_before = earlier.threads.get(thread, (0, 0))
            threads[thread] = max(0, cpu - cpu_before), max(0, queue - queue_before)
        pairs = zip(self[1:], earlier[1:], strict=True)
        return Counters(threads, *(None if a is None or b is None else a - b for a, b in pairs))

    def times(self, thread: int | None = None) -> tuple[int, int]:
        """Of one thread, or of all."""
        chosen = [each for number, each in self.threads.items() if thread in (None, number)]
        return sum(cpu for cpu, _ in chosen), sum(queue for _, queue in chosen)

    @property
    def saved(self) -> int | None:
        if self.written is None or self.dirtied is None:
            return None
        return written_between((0, 0), (self.written, self.dirtied))

    @property
    def busy_threads(self) -> int:
        wanted = [*map(sum, self.threads.values())]
        return sum(each >= BUSY_SHARE * max(wanted) for each in wanted if each)


def thread_times(pid: int) -> dict[int, tuple[int, int]] | None:
    """Each thread's time on a core and queueing for one. None once the process has gone."""
    tasks = f"/proc/{pid}/task"
    try:
        readings = {int(tid): schedstat(f"{tasks}/{tid}") for tid in os.listdir(tasks)}  # noqa: PTH208
    except OSError:
        return None
    return {tid: reading for tid, reading in readings.items() if reading}


def read_counters(pid: int, writer: int | None = None) -> Counters | None:
    """`written` is by the thread `writer`, or by the main one. None once the process has gone."""
    if (threads := thread_times(pid)) is None:
        return None
    # The process's own count takes in what the children that it has reaped had used.
    with suppress(OSError, IndexError):
        io = [*map(int, Path(f"/proc/{pid}/task/{writer or pid}/io").read_bytes().split()[1::2])]
        return Counters(threads, io[0], io[4], io[1], io[5])
    return Counters(threads)


def open_files(pid: int) -> list[str]:
    """In the order of their descriptors. No file is touched, so a hung mount holds nothing up."""
    paths = []
    with suppress(OSError):
        for fd in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):  # noqa: PTH208
            with suppress(OSError):
                paths.append(os.readlink(f"/proc/{pid}/fd/{fd}"))  # noqa: PTH115
    return paths
