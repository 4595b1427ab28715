"""A process's control groups, and the CPU and memory that they leave it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC_SELF = Path("/proc/self")


def proc_of(pid: int | None) -> Path:
    """What the functions here take for that process, or for this one with None."""
    return PROC_SELF.with_name(str(pid)) if pid else PROC_SELF


def allowed_cores(proc: Path = PROC_SELF) -> set[int]:
    return os.sched_getaffinity(int(proc.name) if proc.name.isdigit() else 0)


def directories(controller: str | None, proc: Path = PROC_SELF) -> Iterator[Path]:
    """Our group's folder and then its ancestors: for a v1 controller, or for v2 with None."""
    # Another process's groups are shown as we would see them, so it is our mounts that count.
    ours = proc.with_name("self") if proc.name.isdigit() else proc
    try:
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (ours / "mountinfo").read_text().splitlines()]
    except OSError:
        return
    groups = [
        Path(path) for _, names, path in memberships if (controller or "") in names.split(",")
    ]
    for fields in mounts if groups else []:
        root, mount_point, kind, options = Path(fields[3]), Path(fields[4]), fields[-3], fields[-1]
        holds_controller = kind == "cgroup" and controller in options.split(",")
        if holds_controller if controller else kind == "cgroup2":
            # A container may have only its own group mounted, under a path that it cannot see.
            inside = groups[0].relative_to(root) if groups[0].is_relative_to(root) else Path()
            yield from (mount_point / part for part in (inside, *inside.parents))
            return


def _tightest_quota(proc: Path) -> tuple[float, Path] | None:
    sources = [[folder / "cpu.max"] for folder in directories(None, proc)]
    sources += [
        [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]
        for folder in directories("cpu", proc)
    ]
    limits = []
    for files in sources:
        try:
            quota, period = " ".join(file.read_text() for file in files).split()
            limits.append((int(quota) / int(period), files[0].parent))
        except (OSError, ValueError):  # No such file, or "max".
            continue
    return min((limit for limit in limits if limit[0] > 0), default=None)


def cpu_quota(proc: Path = PROC_SELF) -> float | None:
    """The tightest limit on our group or any ancestor, in cores."""
    return tightest[0] if (tightest := _tightest_quota(proc)) else None


def quota_stat_file(proc: Path = PROC_SELF) -> Path | None:
    """Where throttling is counted, which is in the group that holds the limit."""
    return tightest[1] / "cpu.stat" if (tightest := _tightest_quota(proc)) else None


def is_own(proc: Path = PROC_SELF) -> bool | None:
    """Whether our v2 group is narrower than the host. Only the true root has no type."""
    folder = next(directories(None, proc), None)
    return None if folder is None else (folder / "cgroup.type").exists()


def usable_cores(proc: Path = PROC_SELF) -> int:
    """Cores that affinity and quota allow. `os.cpu_count` would count the whole host's."""
    cores = len(allowed_cores(proc))
    quota = cpu_quota(proc)
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def oom_kills(proc: Path = PROC_SELF) -> int | None:
    """How many of our group's processes the kernel has killed for want of memory."""
    files = [folder / "memory.events" for folder in directories(None, proc)]
    files += [folder / "memory.oom_control" for folder in directories("memory", proc)]
    for file in files:
        with suppress(OSError, KeyError, ValueError):
            return int(dict(map(str.split, file.read_text().splitlines()))["oom_kill"])
    return None


def process_limit(proc: Path = PROC_SELF) -> int | None:
    """The tightest limit on the processes and threads of our group or any ancestor."""
    limits = []
    for folder in (*directories(None, proc), *directories("pids", proc)):
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int((folder / "pids.max").read_text()))
    return min(limits, default=None)


def usable_memory(proc: Path = PROC_SELF) -> int:
    """The machine's memory in bytes, or the tightest limit on our group or any ancestor."""
    files = [folder / "memory.max" for folder in directories(None, proc)]
    files += [folder / "memory.limit_in_bytes" for folder in directories("memory", proc)]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in files:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(file.read_text()))
    return min(limits)
