"""A few seconds of stack samples from one loop and one of its readers."""

import signal
import time
from collections import Counter
from dataclasses import dataclass

from wsiprof.events import RunClock
from wsiprof.probes.job_usage import Counters, read_counters
from wsiprof.probes.py_spy import PySpy, PySpyCall, wait_for
from wsiprof.probes.py_spy_traces import Moment, Stack, counted_stacks, record_options, timed_stacks
from wsiprof.record.attach.pace import Pace
from wsiprof.units import SECOND

_OVERDUE_SECONDS = 10
# py-spy stops only after a sample or two, and their intervals are random.
_PATIENCE_SECONDS = 4


@dataclass(frozen=True)
class Samples:
    """`working` are a worker's stacks by thread. `running` are the reader's that wanted a core.

    `used` is what the reader used in `used_ns`.
    """

    end: int
    moments: list[Moment]
    worker: int | None
    working: dict[int, Counter[Stack]]
    running: dict[int, Counter[Stack]]
    used: Counters | None
    used_ns: int


class Span:
    """With no `worker`, the loop is the reader. py-spy writes only when it ends."""

    def __init__(
        self,
        py_spy: PySpy,
        clock: RunClock,
        pid: int,
        worker: int | None,
        pace: Pace,
        tell_running: bool,
    ) -> None:
        seconds, rate = pace
        self._py_spy, self._clock, self._worker, self._rate = py_spy, clock, worker, rate
        self._reader, self._deadline = worker or pid, time.monotonic() + seconds + _OVERDUE_SECONDS

        def start(whose: int | None, form: str, idle: bool = True) -> PySpyCall | None:
            options = record_options(form, rate, seconds, idle)
            return py_spy.start("record", whose, *options) if whose else None

        self._loop, self._working = start(pid, "chrometrace"), start(worker, "raw")
        self._running = start(self._reader if tell_running else None, "raw", idle=False)
        self._calls = [call for call in (self._loop, self._working, self._running) if call]
        self._first = self._last = clock.now(), read_counters(self._reader)

    def note(self, counters: dict[int, Counters]) -> None:
        """A worker may be gone by the end, so its latest counts are kept."""
        if self._reader in counters:
            self._last = self._clock.now(), counters[self._reader]

    @property
    def ended(self) -> bool:
        return all(call.ended for call in self._calls) or time.monotonic() > self._deadline

    def stop(self) -> None:
        for call in self._calls:
            call.process.send_signal(signal.SIGINT)

    def finish(self) -> Samples:
        wait_for(self._calls, _PATIENCE_SECONDS)
        end = self._loop.written_at() - self._clock.origin if self._loop else self._clock.now()
        # A change is seen at the next sample, which on average is one interval later.
        end -= SECOND // self._rate
        trace = self._py_spy.outcome(self._loop) if self._loop else ""
        working, running = (
            counted_stacks(call.finish()[0]) if call else {}
            for call in (self._working, self._running)
        )
        (began, before), (ended, after) = self._first, self._last
        used = after.since(before) if before and after and ended > began else None
        moments = [*timed_stacks(trace, end)]
        return Samples(end, moments, self._worker, working, running, used, ended - began)
