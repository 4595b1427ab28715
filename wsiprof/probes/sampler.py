"""All the probes of one run, each at its own pace."""

from collections.abc import Callable

from wsiprof.events import (
    EngineReady,
    Event,
    GpuIdentified,
    Limit,
    Phase,
    RunClock,
    SystemSample,
    WorkersStarted,
)
from wsiprof.probes.nvml import GpuProbe, Nvml
from wsiprof.probes.pressure import PressureProbe
from wsiprof.probes.processes import TreeProbe

TICK_SECONDS = 0.1
_TICKS_PER_SYSTEM_SAMPLE = 2


class Sampler:
    def __init__(self, engine_pid: int, clock: RunClock, nvml: Callable[[], Nvml] = Nvml) -> None:
        self._clock = clock
        self._tree = TreeProbe(engine_pid)
        self._host, self._cgroup = PressureProbe.for_host(), PressureProbe.for_cgroup()
        self._open_nvml = nvml
        self._gpu: GpuProbe | None = None
        self._gpu_limits: dict[str, str] = {}
        self._workers: list[int] = []
        self._steady = False
        self._ticks = 0
        self._reported: set[str] = set()
        self._news: list[Event] = []

    def observe(self, event: Event) -> None:
        """Learn from the engine what there is to watch."""
        if isinstance(event, Phase):
            self._steady = event.name == "steady"
        elif isinstance(event, WorkersStarted):
            self._workers = event.pids
            self._tree.rescan()
        elif isinstance(event, EngineReady) and event.gpu is None:
            no_model = event.engine.weights is None
            self._gpu_limits["GPU"] = "no model runs" if no_model else "the model runs on the CPU"
        elif isinstance(event, EngineReady) and event.gpu:
            nvml = self._open_nvml()
            self._gpu_limits = nvml.limits
            if (handle := nvml.find(event.gpu.uuid)) is not None:
                self._gpu = GpuProbe(nvml, handle, self._clock)
                gpu = self._gpu.describe(event.gpu)
                self._news.append(GpuIdentified(t=self._clock.now(), gpu=gpu))

    def tick(self) -> list[Event]:
        events, self._news = self._news, []
        if self._gpu:
            events += self._gpu.read()
        if self._ticks % _TICKS_PER_SYSTEM_SAMPLE == 0:
            events.append(self._sample_system())
        self._ticks += 1
        limits = {"host PSI": self._host.reason, "cgroup PSI": self._cgroup.reason}
        for subject, reason in (limits | self._gpu_limits).items():
            if reason and subject not in self._reported:
                self._reported.add(subject)
                events.append(Limit(t=self._clock.now(), subject=subject, reason=reason))
        return events

    def _sample_system(self) -> SystemSample:
        now, host, cgroup = self._clock.now(), self._host.read(), self._cgroup.read()
        if not self._steady:
            # A process found late would bring all its start-up CPU time into one sample.
            self._tree.rescan()
        tree = self._tree.read()
        if tree is None:
            return SystemSample(t=now, host=host, cgroup=cgroup)
        states = [(pid, tree.states.get(pid, "X")) for pid in self._workers]
        return SystemSample(
            t=now,
            host=host,
            cgroup=cgroup,
            cpu_ns=tree.cpu_ns,
            rss_bytes=tree.rss_bytes,
            minor_faults=tree.minor_faults,
            major_faults=tree.major_faults,
            stopped_pids=tuple(pid for pid, state in states if state in "Tt"),
            dead_pids=tuple(pid for pid, state in states if state in "ZX"),
        )
