"""The readings that the recorder takes from outside the run."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from wsiprof.events.base import Event
from wsiprof.events.facts import Gpu, ThreadStack


class Pressure(msgspec.Struct, frozen=True, array_like=True):
    """The kernel's running PSI totals, in microseconds."""

    cpu_some: int | None = None
    cpu_full: int | None = None
    memory_some: int | None = None
    memory_full: int | None = None
    io_some: int | None = None
    io_full: int | None = None


class SystemSample(Event, frozen=True, kw_only=True):
    """PSI, and the engine's process tree. CPU time and faults are running totals.

    Workers are named by pid, since a sample may cross the news that they were replaced.
    `blocked_pids` are in uninterruptible sleep. The rest are running totals too: what processes
    that are neither a loop nor a worker took of the run's cores, and how much of that in the
    kernel; what the hypervisor took; and the periods of the tightest CPU quota.
    """

    host: Pressure | None = None
    cgroup: Pressure | None = None
    cpu_ns: int | None = None
    rss_bytes: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    stopped_pids: tuple[int, ...] = ()
    dead_pids: tuple[int, ...] = ()
    blocked_pids: tuple[int, ...] = ()
    others_cpu_ns: int | None = None
    others_kernel_ns: int | None = None
    steal_ns: int | None = None
    quota_periods: int | None = None
    throttled_periods: int | None = None


class LoopSample(Event, frozen=True, kw_only=True):
    """Running totals for the loop's thread, and for all the threads of its process."""

    cpu_ns: int
    run_queue_ns: int
    threads_cpu_ns: int
    threads_run_queue_ns: int


class StackDump(Event, frozen=True, kw_only=True):
    """One process's threads when a stall was noticed. With no `worker`, it is the loop's."""

    pid: int
    threads: list[ThreadStack]
    worker: int | None = None


class StackSamples(Event, frozen=True, kw_only=True):
    """How often each stack was seen since `start`.

    A stack is indexes into `frames`, outermost first, and begins with its thread's name.
    """

    start: int
    role: Literal["loop", "workers"]
    frames: list[str]
    stacks: list[tuple[list[int], int]]


def number_frames(
    counts: Mapping[tuple[str, ...], int],
) -> tuple[list[str], list[tuple[list[int], int]]]:
    """The `frames` and `stacks` of a `StackSamples`, from how often each stack was seen."""
    numbers: dict[str, int] = {}
    stacks = [
        ([numbers.setdefault(frame, len(numbers)) for frame in stack], count)
        for stack, count in counts.items()
    ]
    return [*numbers], stacks


class FileSystem(Event, frozen=True, kw_only=True):
    """The file system that the lane now reads from."""

    type: str
    mount: str


class GpuIdentified(Event, frozen=True, kw_only=True):
    """The engine's GPU, with what NVML adds to its description."""

    gpu: Gpu


class GpuSample(Event, frozen=True, kw_only=True):
    """NVML's readings of the whole device. `clock_events` is its bit mask of reasons."""

    utilization: float | None = None
    memory_bytes: int | None = None
    power_w: float | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    clock_events: int | None = None


class GpuBusy(Event, frozen=True, kw_only=True):
    """The driver's own record: a kernel ran for `fraction` of the time from `start` to `t`."""

    start: int
    fraction: float


class GpuProcesses(Event, frozen=True, kw_only=True):
    """How many other processes have the GPU open, and the share of time that they kept it busy."""

    others: int
    others_busy: float | None = None


class GpuUnused(Event, frozen=True, kw_only=True):
    """The model is on the CPU, though NVML lists this GPU."""

    name: str
