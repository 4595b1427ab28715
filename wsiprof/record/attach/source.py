"""A running job as a source of events. It is only looked at, and never sent a signal."""

import time
from itertools import count

from wsiprof import events as ev
from wsiprof.events.facts import Run
from wsiprof.probes.job_family import Family
from wsiprof.probes.nvml import Nvml
from wsiprof.probes.py_spy import how_to_allow
from wsiprof.record.attach.lane import SampledLane, Shared
from wsiprof.record.attach.pace import extra_pause
from wsiprof.record.stop_requests import StopRequests
from wsiprof.record.tools.watch import ToolWatch
from wsiprof.units import SECOND

_MOST_LANES = 16
_BLIND = "so the loop's sleep is taken for waiting, and the GPU's utilisation for the model"


class AttachedSource:
    """It ends with the job, at the run's --duration, or when asked to stop."""

    def __init__(self, run: Run, stops: StopRequests) -> None:
        assert run.attached is not None
        self.pids, self._stops = [run.attached], stops
        self._clock, self._family = ev.RunClock(run.monotonic_origin_ns), Family(run.attached)
        self._shared = Shared(self._clock, self._family, run.machine.usable_cores, Nvml())
        self._until = (run.typed_settings.duration or float("inf")) * SECOND + self._clock.now()
        self._lanes: dict[int, SampledLane] = {}
        self._tools = ToolWatch()
        self._news: list[ev.Event] = []
        self._is_over = self._told_of_blindness = False
        self._sampled: tuple[int, int] | None = None

    def hear(self, event: ev.Event) -> None:
        for lane in self._lanes.values():
            if lane.number == event.lane:
                lane.gpu.hear(event)

    def exited(self) -> bool:
        is_due = self._clock.now() >= self._until
        self._is_over = is_due or bool(self._stops.count) or not self._family.is_alive
        return self._is_over

    def events(self) -> list[ev.Event]:
        now, loops = self._clock.now(), {} if self._is_over else self._family.loops()
        ended = [lane for pid, lane in self._lanes.items() if pid not in loops]
        for lane in ended:
            lane.stop()
        for lane in ended:
            lane.finish()
        self._tell_of_blindness(now)
        self._tell_of_samples()
        self._lanes = {pid: lane for pid, lane in self._lanes.items() if pid in loops}
        for pid, workers in loops.items():
            if pid not in self._lanes and len(self._lanes) < _MOST_LANES:
                taken = {lane.number for lane in self._lanes.values()}
                number = next(n for n in count() if n not in taken)
                self._lanes[pid] = SampledLane(number, pid, self._shared, self._emit)
            if pid in self._lanes:
                self._lanes[pid].tick(workers)
        if self._is_over and not self._family.is_alive:
            self._emit(ev.Notice(t=now, message="the job ended"))
        news, self._news = self._news, []
        return news + self._tools.hear(news, now)

    def _emit(self, event: ev.Event) -> None:
        self._news.append(event)

    def _tell_of_samples(self) -> None:
        """The whole job is as much of it as has been sampled."""
        spans = [*filter(None, (self._sampled, *(lane.sampled for lane in self._lanes.values())))]
        if spans and (whole := (min(spans)[0], max(end for _, end in spans))) != self._sampled:
            self._sampled = whole
            self._emit(ev.CommandPart(t=whole[1], start=whole[0], name="whole"))

    def _tell_of_blindness(self, now: int) -> None:
        if self._told_of_blindness or not any(lane.is_blind for lane in self._lanes.values()):
            return
        self._told_of_blindness = True
        reason = self._shared.py_spy.reason or "py-spy gave no stack"
        if reason.startswith("ptrace is denied"):
            reason = "ptrace is denied"
            self._emit(ev.Notice(t=now, message=f"{reason}; {how_to_allow(self.pids[0])}"))
        self._emit(ev.Limit(t=now, subject="stacks", reason=f"{reason}, {_BLIND}"))

    def wait(self, seconds: float) -> None:
        time.sleep(seconds + extra_pause(self._clock.now(), self._shared.cores))

    def ending(self) -> ev.End:
        return ev.End(t=self._clock.now(), status="complete")
