"""Sends requests to an engine that stays up, and follows each trial into a timeline."""

import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.errors import InputError, RunError
from wsiprof.events import codec
from wsiprof.events.facts import Run
from wsiprof.probes.sampler import Sampler
from wsiprof.protocol import TrialRequest, TrialResult
from wsiprof.record.engine.process import EngineProcess, LinePipe
from wsiprof.record.recorder import follow
from wsiprof.system import children

_FACTS = (ev.EngineReady, ev.Ceiling, ev.WorkersStarted, ev.Notice, ev.DecodeChecked)


@dataclass(frozen=True)
class Trial:
    timeline: Timeline
    result: TrialResult
    load_seconds: float | None


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C does."""
    with children.handling_signals(children.STOP_SIGNALS, signal.default_int_handler):
        yield


class TrialSource:
    """An engine that stays up. As a source of events, it has exited once it has answered."""

    def __init__(self, clock: ev.RunClock) -> None:
        self._clock = clock
        self._answers = LinePipe()
        self._engine = EngineProcess(clock, self._answers)
        self._last_output = ""
        self.pids = [self._engine.pid]
        self.answer: TrialResult | None = None

    def ask(self, request: TrialRequest) -> None:
        self.answer = None
        self._engine.send(msgspec.json.encode(request) + b"\n")

    def exited(self) -> bool:
        # Asked first, so that an answer given just before the end is not missed.
        gone = self._engine.exit_code is not None
        if lines := self._answers.lines():
            self.answer = msgspec.json.decode(lines[0], type=TrialResult)
        return gone or self.answer is not None

    def events(self) -> list[ev.Event]:
        for line in filter(None, self._engine.output.lines()):
            self._last_output = f" after printing: {line.decode(errors='replace')[:300]}"
        return [*filter(None, map(codec.decode, self._engine.events.lines()))]

    def wait(self, seconds: float) -> None:
        select.select([self._answers], [], [], seconds)

    def ending(self) -> ev.End:
        now, answer = self._clock.now(), self.answer
        if answer is None:
            message = f"the engine {self._engine.describe_end()}{self._last_output}"
            return ev.End(t=now, status="failed", message=message)
        if answer.error:
            return ev.End(t=now, status="failed", message=answer.error, rejected=answer.rejected)
        return ev.End(t=now, status="complete")

    def close(self) -> None:
        self._engine.close()
        self._answers.close()


class Driver:
    """The engine starts at the first request, and again after one that failed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._clock = ev.RunClock(run.monotonic_origin_ns)
        self._source: TrialSource | None = None
        self._lasting: dict[object, ev.Event] = {}

    def perform(self, request: TrialRequest, before: Callable[[], object] = bool) -> Trial:
        """`before` is called once all is ready. Raises `InputError` or `RunError`."""
        timeline = Timeline(self._run)
        setting_up: list[ev.Event] = []
        try:
            ready = self._ask(request, setting_up.append)
            before()
            for event in setting_up:
                if isinstance(event, _FACTS):
                    timeline.add(event)
            for event in (*self._lasting.values(), *self._sampler.tick(everything=True)):
                timeline.add(event)
            outcome = self._ask(msgspec.structs.replace(request, go=True), timeline.add)
        except BaseException:
            self.close()
            raise
        timeline.add(ev.End(t=self._clock.now(), status="complete"))
        return Trial(timeline, outcome, ready.load_seconds)

    def close(self) -> None:
        if self._source:
            self._sampler.close()
            self._source.close()
        self._source = None

    def _start(self) -> TrialSource:
        self._source = TrialSource(self._clock)
        self._sampler = Sampler(self._source.pids[0], self._clock)
        return self._source

    def _ask(self, request: TrialRequest, keep: ev.Emit) -> TrialResult:
        def write(events: list[ev.Event]) -> None:
            for event in events:
                self._sampler.observe(event)
                if isinstance(event, ev.GpuIdentified | ev.Limit):
                    self._lasting[getattr(event, "subject", None)] = event
                keep(event)

        source = self._source or self._start()
        source.ask(request)
        end = follow(source, lambda last: self._sampler.tick(everything=last and request.go), write)
        if end.status == "failed" or source.answer is None:
            raise (InputError if end.rejected else RunError)(end.message)
        return source.answer
