"""Who else uses the run's cores, and whether a quota holds them back."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from wsiprof.probes.job_usage import thread_times
from wsiprof.probes.processes import TICK_NS, TreeReading
from wsiprof.system import cgroup


class CoreProbe:
    def __init__(self, proc: Path = cgroup.PROC_SELF, stat: Path = Path("/proc/stat")) -> None:
        self._stat = stat
        self._quota_stat = cgroup.quota_stat_file(proc)
        self._labels = {f"cpu{core}".encode() for core in cgroup.allowed_cores(proc)}
        self._last_own: dict[int, tuple[int, int]] = {}
        self._bystanders_ns = self._bystanders_kernel_ns = 0

    def read(self, tree: TreeReading, working: Collection[int]) -> dict[str, int]:
        """Fields of a `SystemSample`. Descendants that are not `working` count as others."""
        for pid, (user, kernel) in tree.own_ns.items():
            if pid not in working and (last := self._last_own.get(pid)):
                self._bystanders_ns += user + kernel - sum(last)
                self._bystanders_kernel_ns += kernel - last[1]
        self._last_own = tree.own_ns
        return self._read_cores(tree) | self._read_quota()

    def _read_cores(self, tree: TreeReading) -> dict[str, int]:
        with suppress(OSError, ValueError):
            lines = (line.split(maxsplit=9) for line in self._stat.read_bytes().splitlines())
            cores = [map(int, fields[1:9]) for fields in lines if fields[0] in self._labels]
            user, nice, kernel, _, _, _, _, steal = (
                sum(column) * TICK_NS for column in zip(*cores, strict=True)
            )
            if user + kernel:  # Some sandboxes print only zeros.
                return {
                    "others_cpu_ns": user + nice + kernel - tree.cpu_ns + self._bystanders_ns,
                    "others_kernel_ns": kernel - tree.kernel_ns + self._bystanders_kernel_ns,
                    "steal_ns": steal,
                }
        return {}

    def _read_quota(self) -> dict[str, int]:
        if self._quota_stat:
            with suppress(OSError, ValueError, KeyError):
                counts = dict(map(str.split, self._quota_stat.read_text().splitlines()))
                return {
                    "quota_periods": int(counts["nr_periods"]),
                    "throttled_periods": int(counts["nr_throttled"]),
                }
        return {}


class ThreadsProbe:
    """One process's threads. What a thread used stays in the totals after it has ended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._loop = pid
        self._loop_cpu_ns = self._loop_queue_ns = 0
        self._last: dict[int, tuple[int, int]] = {}
        self._cpu_ns = self._queue_ns = 0

    def follow(self, thread: int) -> None:
        """The loop is now run by this thread. Its totals go on from those of the one before."""
        self._loop = thread

    def read(self) -> dict[str, int] | None:
        """Fields of a `LoopSample`."""
        if (threads := thread_times(self._pid)) is None:
            return None
        for tid, (cpu, queue) in threads.items():
            last_cpu, last_queue = self._last.get(tid, (0, 0))
            self._cpu_ns += cpu - last_cpu
            self._queue_ns += queue - last_queue
            if tid == self._loop:
                self._loop_cpu_ns += cpu - last_cpu
                self._loop_queue_ns += queue - last_queue
        self._last = threads
        if self._loop not in threads:
            return None
        return {
            "cpu_ns": self._loop_cpu_ns,
            "run_queue_ns": self._loop_queue_ns,
            "threads_cpu_ns": self._cpu_ns,
            "threads_run_queue_ns": self._queue_ns,
        }
