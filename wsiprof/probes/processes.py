"""CPU time, memory, page faults and state of a process and all its descendants."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from wsiprof.units import SECOND

# Finding descendants means reading every process on the host, so it is done less often.
_RESCAN_SECONDS = 2.0
TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@dataclass
class TreeReading:
    """`states` maps each pid to the kernel's letter for it, such as R, S, T or Z.

    `own_ns` maps each to its own user and kernel time. `kernel_ns` is part of `cpu_ns`.
    """

    cpu_ns: int = 0
    kernel_ns: int = 0
    rss_bytes: int = 0
    minor_faults: int = 0
    major_faults: int = 0
    states: dict[int, str] = field(default_factory=dict)
    own_ns: dict[int, tuple[int, int]] = field(default_factory=dict)


class TreeProbe:
    """What a root's tree had used when the root ended stays in the totals."""

    def __init__(self, root: int) -> None:
        self.roots = [root]
        self._families = {root: [root]}
        self._last: dict[int, TreeReading] = {}
        self._next_scan = 0.0

    def rescan(self) -> None:
        self._next_scan = time.monotonic() + _RESCAN_SECONDS
        for root in self.roots:
            with suppress(psutil.Error):
                family = psutil.Process(root).children(recursive=True)
                self._families[root] = [root, *(process.pid for process in family)]

    def read(self) -> TreeReading | None:
        if time.monotonic() > self._next_scan:
            self.rescan()
        whole = TreeReading()
        for root in self.roots:
            if reading := self._read_family(root):
                self._last[root] = reading
                whole.rss_bytes += reading.rss_bytes
                whole.states |= reading.states
                whole.own_ns |= reading.own_ns
        for name in ("cpu_ns", "kernel_ns", "minor_faults", "major_faults"):
            setattr(whole, name, sum(getattr(last, name) for last in self._last.values()))
        return whole if whole.states else None

    def _read_family(self, root: int) -> TreeReading | None:
        reading = TreeReading()
        private_pages = shared_pages = 0
        for pid in self._families.get(root, [root]):
            try:
                stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                resident, shared = map(int, Path(f"/proc/{pid}/statm").read_bytes().split()[1:3])
                reading.states[pid] = stat[0].decode()
            except (OSError, ValueError, IndexError):
                continue
            # Each pair is the process's own count and that of the children it has reaped.
            reading.minor_faults += int(stat[7]) + int(stat[8])
            reading.major_faults += int(stat[9]) + int(stat[10])
            user, kernel, reaped_user, reaped_kernel = (int(n) * TICK_NS for n in stat[11:15])
            reading.own_ns[pid] = user, kernel
            reading.cpu_ns += user + kernel + reaped_user + reaped_kernel
            reading.kernel_ns += kernel + reaped_kernel
            # Every process maps the same batch buffers and libraries, so those count once.
            private_pages += resident - shared
            shared_pages = max(shared_pages, shared)
        if reading.states.get(root, "Z") == "Z":
            return None
        reading.rss_bytes = (private_pages + shared_pages) * os.sysconf("SC_PAGE_SIZE")
        return reading
