"""All the probes of one run, each at its own pace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.events.facts import Gpu
from wsiprof.probes.command_stacks import CommandStackProbe
from wsiprof.probes.cores import CoreProbe, ThreadsProbe
from wsiprof.probes.file_systems import file_system
from wsiprof.probes.nvml import GpuProbe, Nvml
from wsiprof.probes.pressure import PressureProbe
from wsiprof.probes.processes import TreeProbe
from wsiprof.probes.py_spy_output import Role
from wsiprof.probes.stacks import StackProbe
from wsiprof.system.cgroup import proc_of
from wsiprof.system.children import describe_error

TICK_SECONDS = 0.1
_TICKS_PER_SYSTEM_SAMPLE = 2
_TICKS_PER_GPU_PROCESSES = 5


@dataclass
class _Lane:
    """One loop's process, and what it works with."""

    pid: int
    threads: ThreadsProbe
    workers: list[int] = field(default_factory=list)
    gpu_uuid: str | None = None
    gpu: GpuProbe | None = None
    described: Gpu | None = None
    #: The loop that it is in, or was in last.
    loop: int = 0


class Sampler:
    """With `stacks`, the whole steady phase is sampled with py-spy.

    A `watched` command's workers end when they please, so only its hooks can say that one died.
    Its stacks are always sampled, at a low rate. One that is `attached` to has a cgroup and cores
    of its own, and its source samples the stacks.
    """

    def __init__(
        self,
        engine_pid: int,
        clock: ev.RunClock,
        nvml: Callable[[], Nvml] = Nvml,
        stacks: bool = False,
        watched: bool = False,
        attached: bool = False,
    ) -> None:
        self._attached, self._proc = attached, proc_of(engine_pid if attached else None)
        self._root = engine_pid
        self._clock = clock
        self._failures: dict[str, str] = {}
        self._tree, self._host = TreeProbe(engine_pid), PressureProbe.for_host()
        self._cgroup = PressureProbe({})
        with self.guarding("cgroup PSI"):
            self._cgroup = PressureProbe.for_cgroup(self._proc)
        self._open_nvml = nvml
        self._gpu_limits: dict[str, str] = {}
        self._lanes = {0: _Lane(engine_pid, ThreadsProbe(engine_pid))}
        self._roles = {engine_pid: Role(0)}
        self.stacks = StackProbe(clock, self._roles)
        self._command = CommandStackProbe(clock, self.stacks.py_spy)
        self._file_systems: dict[tuple[int, int], tuple[str, str] | None] = {}
        self._identified: set[tuple[int, int, str]] = set()
        self._samples_stacks, self._watched = stacks, watched
        self._pids: set[int] = set()
        self._steady: set[int] = set()
        self._begun: set[int] = set()
        self._lanes_started: set[int] = set()
        self._ticks = 0
        self._reported: set[str] = set()
        self._news: list[ev.Event] = []

    @cached_property
    def _nvml(self) -> Nvml:
        return self._open_nvml()

    @cached_property
    def _cores(self) -> CoreProbe:
        return CoreProbe(self._proc)

    @contextmanager
    def guarding(self, subject: str) -> Iterator[None]:
        """Whatever a probe raises costs one reading, and is told once, as a limit."""
        try:
            yield
        except Exception as error:
            self._failures.setdefault(subject, f"its probe failed with {describe_error(error)}")

    def add_engine(self, pid: int) -> None:
        """The next lane's."""
        self._lanes[len(self._lanes)] = _Lane(pid, ThreadsProbe(pid))
        self._tree.roots.append(pid)
        self._list_roles()
        if self._samples_stacks:
            reason = "only lane 0 is sampled; stalls are dumped in every lane"
            self._news.append(ev.Limit(t=self._clock.now(), subject="--stacks", reason=reason))

    def observe(self, event: ev.Event) -> None:
        """Learn from the engine what there is to watch."""
        if isinstance(event, ev.Phase):
            self._steady.discard(event.lane)
            if event.name == "steady":
                self._steady.add(event.lane)
            if event.name in ("steady", "finish"):
                self._begun.add(event.lane)
            if not self._steady:
                with self.guarding("stacks"):
                    self.stacks.stop_sampling()
        elif isinstance(event, ev.LaneStarted):
            self._lanes[event.lane] = _Lane(event.pid, ThreadsProbe(event.pid))
            self._list_roles()
            if event.lane == min(self._lanes_started | {event.lane}) and not self._attached:
                self._command.lane_pid = event.pid
            self._lanes_started.add(event.lane)
        elif isinstance(event, ev.PythonStarted):
            self._command.add_python(event.pid, event.traceable)
        elif isinstance(event, ev.LoopEntered):
            self._lanes[event.lane].loop = event.loop
        elif isinstance(event, ev.LoopThread):
            self._lanes[event.lane].threads.follow(event.thread)
            if self._lanes[event.lane].pid == self._command.lane_pid:
                self._command.loop_thread = event.thread
        elif isinstance(event, ev.SlideOpened | ev.FileRead):
            with self.guarding("file system"):
                self._note_file(event)
        elif isinstance(event, ev.WorkersStarted):
            self._lanes[event.lane].workers = event.pids
            self._list_roles()
            with self.guarding("processes"):
                self._tree.rescan()
        elif isinstance(event, ev.EngineReady):
            with self.guarding("GPU samples"):
                self._note_device(event)

    def _note_file(self, read: ev.SlideOpened | ev.FileRead) -> None:
        found = file_system(
            read.facts.path if isinstance(read, ev.SlideOpened) else read.path or ""
        )
        if found and found != self._file_systems.get((read.lane, read.loop)):
            self._file_systems[read.lane, read.loop] = found
            self._news.append(
                ev.FileSystem(
                    t=read.t, lane=read.lane, loop=read.loop, type=found[0], mount=found[1]
                )
            )

    def _note_device(self, ready: ev.EngineReady) -> None:
        lane, whose = self._lanes[ready.lane], {"lane": ready.lane, "loop": ready.loop}
        if ready.gpu:
            if lane.gpu_uuid != ready.gpu.uuid:
                self._watch_gpu(ready.lane, ready.gpu)
            if (
                lane.described
                and (key := (ready.lane, ready.loop, ready.gpu.uuid)) not in self._identified
            ):
                self._identified.add(key)
                self._news.append(
                    ev.GpuIdentified(t=self._clock.now(), gpu=lane.described, **whose)
                )
        elif ready.engine.model == "none":
            self._gpu_limits["GPU"] = "no model runs"
        elif ready.engine.torch_threads and "GPU" not in self._gpu_limits:
            self._gpu_limits["GPU"] = "the model runs on the CPU"
            for handle in self._nvml.handles()[:1]:
                name = self._nvml.call("GPU name", "nvmlDeviceGetName", handle) or "a GPU"
                self._news.append(ev.GpuUnused(t=self._clock.now(), name=name, **whose))

    def _list_roles(self) -> None:
        self._roles.clear()
        for number, lane in self._lanes.items():
            self._roles.update({pid: Role(number, n) for n, pid in enumerate(lane.workers)})
            self._roles[lane.pid] = Role(number)

    def _watch_gpu(self, number: int, gpu: Gpu) -> None:
        self._gpu_limits = self._nvml.limits
        lane = self._lanes[number]
        lane.gpu_uuid, lane.described = gpu.uuid, None
        if (handle := self._nvml.find(gpu.uuid)) is not None:
            lane.gpu = GpuProbe(self._nvml, handle, self._clock, number)
            lane.described = lane.gpu.describe(gpu)

    def tick(self, everything: bool = False) -> list[ev.Event]:
        """`everything` also reads the probes whose turn it is not."""
        if everything:
            self._ticks = 0
        news, self._news, events = self._news, [], list[ev.Event]()
        for lane in self._lanes.values():
            if lane.gpu:
                with self.guarding("GPU samples"):
                    events += lane.gpu.read()
                if self._ticks % _TICKS_PER_GPU_PROCESSES == 0:
                    sharing = sum(each.gpu_uuid == lane.gpu_uuid for each in self._lanes.values())
                    with self.guarding("GPU processes"):
                        events += filter(None, [lane.gpu.read_processes(self._pids, sharing)])
        if self._ticks % _TICKS_PER_SYSTEM_SAMPLE == 0:
            with self.guarding("loop threads"):
                events += self._sample_loops()
            events.append(self._sample_system())
        self._ticks += 1
        with self.guarding("stacks"):
            events += self.stacks.collect()
            if self._samples_stacks and self._steady and (self._watched or 0 in self._steady):
                self.stacks.keep_sampling(self._root)
            events += self._command.tick()
        return news + self._in_their_loops(events) + self._new_limits()

    def close(self) -> list[ev.Event]:
        """The readings that were still being taken."""
        events: list[ev.Event] = []
        with self.guarding("stacks"):
            events += self.stacks.close() + self._command.close()
        return self._in_their_loops(events) + self._new_limits()

    def _in_their_loops(self, events: list[ev.Event]) -> list[ev.Event]:
        loops = {number: lane.loop for number, lane in self._lanes.items() if lane.loop}
        return [replace(e, loop=loops[e.lane]) if e.lane in loops else e for e in events]

    def _new_limits(self) -> list[ev.Event]:
        limits = {"host PSI": self._host.reason, "cgroup PSI": self._cgroup.reason}
        limits |= {"stacks": self.stacks.reason, **self._gpu_limits, **self._failures}
        new = {s: reason for s, reason in limits.items() if reason and s not in self._reported}
        self._reported.update(new)
        return [ev.Limit(t=self._clock.now(), subject=s, reason=new[s]) for s in new]

    def _sample_loops(self) -> list[ev.Event]:
        return [
            ev.LoopSample(t=self._clock.now(), lane=number, **reading)
            for number, lane in self._lanes.items()
            if number in self._steady and (reading := lane.threads.read())
        ]

    def _sample_system(self) -> ev.SystemSample:
        now, host, cgroup, tree, cores = self._clock.now(), None, None, None, {}
        with self.guarding("host PSI"):
            host = self._host.read()
        with self.guarding("cgroup PSI"):
            cgroup = self._cgroup.read()
        with self.guarding("processes"):
            if not self._steady or len(self._begun) < len(self._tree.roots):
                # A process found late would bring all its start-up CPU time into one sample.
                self._tree.rescan()
            tree = self._tree.read()
        if tree is None:
            return ev.SystemSample(t=now, host=host, cgroup=cgroup)
        with self.guarding("cores"):
            cores = self._cores.read(tree, self._roles)
        self._pids = set(tree.states)
        workers = [pid for lane in self._lanes.values() for pid in lane.workers]

        def in_state(letters: str) -> tuple[int, ...]:
            return tuple(pid for pid in workers if tree.states.get(pid, "X") in letters)

        return ev.SystemSample(
            t=now,
            host=host,
            cgroup=cgroup,
            cpu_ns=tree.cpu_ns,
            rss_bytes=tree.rss_bytes,
            minor_faults=tree.minor_faults,
            major_faults=tree.major_faults,
            stopped_pids=in_state("Tt"),
            dead_pids=() if self._watched else in_state("ZX"),
            blocked_pids=in_state("D"),
            **cores,
        )
