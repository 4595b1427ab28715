"""Samples one process of a watched command at a low rate, from its start to its end."""

import os
import signal
from contextlib import suppress

import psutil

from wsiprof.events import Event, RunClock
from wsiprof.probes.own_frames import parse_trace
from wsiprof.probes.processes import is_alive
from wsiprof.probes.py_spy import PySpy, PySpyCall, wait_for
from wsiprof.probes.py_spy_traces import record_options
from wsiprof.units import SECOND

# Seconds, and samples a second. py-spy writes only when it ends, so the first spans are short.
# A start of it costs about 40 ms of a core and a sample 1 ms, so a long job gets fewer of both.
_SPANS = ((2, 10), (3, 10), (5, 10), (10, 10), (20, 4))
_MAX_CANDIDATES = 64
_RETRY_NS = 500_000_000


class CommandStackProbe:
    """It follows the first lane's process, or else the Python that has done the most work."""

    def __init__(self, clock: RunClock, py_spy: PySpy) -> None:
        self._clock, self._py_spy = clock, py_spy
        self._pythons: dict[int, bool] = {}
        self._call: PySpyCall | None = None
        self._last_seen: dict[int, int] = {}
        self._followed, self._spans, self._not_before = 0, 0, 0
        self._rate = 1
        self.lane_pid = 0
        self.loop_thread: int | None = None

    def add_python(self, pid: int, traceable: bool) -> None:
        """Until a process is `traceable`, Yama may keep py-spy out of it."""
        if len(self._pythons) >= _MAX_CANDIDATES:
            self._pythons = {each: known for each, known in self._pythons.items() if is_alive(each)}
        if pid in self._pythons or len(self._pythons) < _MAX_CANDIDATES:
            self._pythons[pid] = traceable

    def tick(self) -> list[Event]:
        events: list[Event] = []
        if call := self._call:
            if not call.ended:
                self._note_threads(call.pid)
                if call.pid != self.lane_pid and is_alive(self.lane_pid):
                    call.process.send_signal(signal.SIGINT)
                return []
            events = self._collect(call)
        if self._clock.now() >= self._not_before and (pid := self._choose()):
            self._spans = self._spans + 1 if pid == self._followed else 0
            self._followed, self._last_seen = pid, {}
            seconds, self._rate = _SPANS[min(self._spans, len(_SPANS) - 1)]
            options = record_options("chrometrace", self._rate, seconds)
            self._call = self._py_spy.start("record", pid, *options)
        return events

    def close(self, patience: float = 1.0) -> list[Event]:
        if not (call := self._call):
            return []
        call.process.send_signal(signal.SIGINT)
        wait_for([call], patience)
        return self._collect(call)

    def _choose(self) -> int | None:
        if is_alive(self.lane_pid):
            return self.lane_pid
        worked = {}
        for pid in list(self._pythons):
            with suppress(psutil.Error):
                if is_alive(pid):
                    worked[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        self._pythons = {pid: self._pythons[pid] for pid in worked}
        return max(worked, key=worked.__getitem__, default=None)

    def _note_threads(self, pid: int) -> None:
        with suppress(OSError):
            threads = map(int, os.listdir(f"/proc/{pid}/task"))  # noqa: PTH208
            self._last_seen.update(dict.fromkeys(threads, self._clock.now()))

    def _collect(self, call: PySpyCall) -> list[Event]:
        self._call, end = None, call.written_at() - self._clock.origin
        text = self._py_spy.outcome(
            call, last_try=False, is_allowed=self._pythons.get(call.pid, True)
        )
        # A thread that was there at the last look may have lived to the end.
        latest = max(self._last_seen.values(), default=0)
        ends = {thread: seen for thread, seen in self._last_seen.items() if seen < latest}
        # A change is seen at the next sample, which on average is one interval later.
        end -= SECOND // self._rate
        stacks = parse_trace(text, end, call.pid, self.loop_thread, ends)
        if stacks is None:
            self._not_before = self._clock.now() + _RETRY_NS
        return [stacks] if stacks else []
