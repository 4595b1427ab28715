"""Python stacks: dumps of a stall, and the samples that `--stacks` asks for."""

import os
import signal
import time
from collections.abc import Mapping
from typing import NamedTuple

from wsiprof.events import Event, RunClock, StackDump
from wsiprof.hooks.shared.ptrace import allow_stack_dumps
from wsiprof.probes.processes import is_alive
from wsiprof.probes.py_spy import PySpy, PySpyCall, wait_for
from wsiprof.probes.py_spy_output import Role, parse_dump, parse_samples

SAMPLES_PER_SECOND = 20
# py-spy writes only when it ends. The first spans are short, so that the view fills early.
_SPAN_SECONDS = (1, 2, 3, 5)
_MAX_DUMPED_PROCESSES = 17
_DUMP_TIMEOUT_SECONDS = 10
_DUMP_TRIES = 4


class _Dump(NamedTuple):
    call: PySpyCall
    asked: int
    role: Role
    tries: int = 1


class StackProbe:
    """`roles` is the sampler's own table of the run's processes, which it keeps up."""

    def __init__(self, clock: RunClock, roles: Mapping[int, Role]) -> None:
        self._clock = clock
        self._roles = roles
        self.py_spy = PySpy()
        self._dumps: list[_Dump] = []
        self._span: tuple[PySpyCall, int, dict[int, Role]] | None = None
        self._spans_begun = 0

    @property
    def reason(self) -> str | None:
        return self.py_spy.reason

    def dump(self, lane: int, suspects: tuple[int, ...] = ()) -> None:
        """Begin dumps of a lane's loop and workers. With too many, `suspects` go first."""
        chosen = [(pid, role) for pid, role in self._roles.items() if role.lane == lane]
        chosen.sort(key=lambda item: (item[1].worker is not None, item[1].worker not in suspects))
        for pid, role in chosen[:_MAX_DUMPED_PROCESSES]:
            if call := self.py_spy.start("dump", pid, "--json"):
                self._dumps.append(_Dump(call, self._clock.now(), role))

    def keep_sampling(self, root: int) -> None:
        if self._span is None:
            seconds = _SPAN_SECONDS[min(self._spans_begun, len(_SPAN_SECONDS) - 1)]
            self._spans_begun += 1
            options = ["--idle", "--threads", "--subprocesses", "--function", "--format", "raw"]
            options += ["--rate", str(SAMPLES_PER_SECOND), "--duration", str(seconds)]
            if call := self.py_spy.start("record", root, *options):
                self._span = call, self._clock.now(), dict(self._roles)

    def stop_sampling(self) -> None:
        if self._span:
            self._span[0].process.send_signal(signal.SIGINT)

    def collect(self, force: bool = False) -> list[Event]:
        events: list[Event] = []
        for dump in list(self._dumps):
            overdue = time.monotonic() - dump.call.began > _DUMP_TIMEOUT_SECONDS
            if force or overdue or dump.call.ended:
                self._dumps.remove(dump)
                events += self._finish_dump(dump, force or overdue or dump.tries == _DUMP_TRIES)
        if self._span:
            call, start, roles = self._span
            roles.update(self._roles)
            if force or call.ended:
                self._span = None
                events += parse_samples(self.py_spy.outcome(call), roles, start, self._clock.now())
        return events

    def _finish_dump(self, dump: _Dump, last_try: bool) -> list[Event]:
        pid = dump.call.pid
        if threads := parse_dump(self.py_spy.outcome(dump.call, last_try)):
            return [StackDump(t=dump.asked, pid=pid, threads=threads, **dump.role._asdict())]
        # A running process can change its stack while that is being read.
        if not last_try and is_alive(pid) and (call := self.py_spy.start("dump", pid, "--json")):
            self._dumps.append(dump._replace(call=call, tries=dump.tries + 1))
        return []

    def close(self, patience: float = 1.0) -> list[Event]:
        self.stop_sampling()
        sampling = [self._span[0]] if self._span else []
        wait_for([dump.call for dump in self._dumps] + sampling, patience)
        return self.collect(force=True)


def why_no_stacks() -> str | None:
    """Try a dump of this process, which lets py-spy in as the run's processes do."""
    allow_stack_dumps(os.getpid())
    probe = StackProbe(RunClock(), {os.getpid(): Role(0)})
    for _ in range(_DUMP_TRIES):
        probe.dump(0)
        if probe.close(_DUMP_TIMEOUT_SECONDS):
            return None
    return probe.reason or "py-spy gave no stack"
