"""Sends orders to an engine, and records each pass as a recorder would."""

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
from wsiprof.probes.sampler import TICK_SECONDS, Sampler
from wsiprof.protocol import TrialRequest, TrialResult
from wsiprof.record.engine.process import EngineProcess, LinePipe
from wsiprof.record.engine.source import handling_signals
from wsiprof.system import children

_FACTS = (ev.EngineReady, ev.Ceiling, ev.WorkersStarted, ev.Notice, ev.DecodeChecked)


@dataclass(frozen=True)
class Trial:
    timeline: Timeline
    outcome: TrialResult
    load_seconds: float | None


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and SIGHUP act as Ctrl-C does."""
    with handling_signals(children.STOP_SIGNALS, signal.default_int_handler):
        yield


class Driver:
    """The engine starts at the first order, and again after one that failed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._clock = ev.RunClock(run.monotonic_origin_ns)
        self._engine: EngineProcess | None = None
        self._last_output = ""
        self._lasting: dict[object, ev.Event] = {}

    def perform(self, order: TrialRequest, before: Callable[[], object] = bool) -> Trial:
        """`before` is called once all is ready. Raises `InputError` or `RunError`."""
        timeline = Timeline(self._run)
        setting_up: list[ev.Event] = []
        try:
            ready = self._ask(order, setting_up.append)
            before()
            for event in setting_up:
                if isinstance(event, _FACTS):
                    timeline.add(event)
            for event in (*self._lasting.values(), *self._sampler.tick(everything=True)):
                timeline.add(event)
            outcome = self._ask(msgspec.structs.replace(order, go=True), timeline.add)
        except BaseException:
            self.close()
            raise
        timeline.add(ev.End(t=self._clock.now(), status="complete"))
        return Trial(timeline, outcome, ready.load_seconds)

    def close(self) -> None:
        if self._engine:
            self._sampler.close()
            self._engine.close()
            self._outcomes.close()
        self._engine = None

    def _start(self) -> EngineProcess:
        self._outcomes = LinePipe()
        self._engine = EngineProcess(self._clock, self._outcomes)
        self._sampler = Sampler(self._engine.pid, self._clock)
        return self._engine

    def _ask(self, order: TrialRequest, keep: ev.Emit) -> TrialResult:
        engine = self._engine or self._start()
        engine.send(msgspec.json.encode(order) + b"\n")
        while True:
            select.select([self._outcomes], [], [], TICK_SECONDS)
            code, answers = engine.exit_code, self._outcomes.lines()
            samples = self._sampler.tick(everything=bool(answers) and order.go)
            for event in (*filter(None, map(codec.decode, engine.events.lines())), *samples):
                self._sampler.observe(event)
                if isinstance(event, ev.GpuIdentified | ev.Limit):
                    self._lasting[getattr(event, "subject", None)] = event
                keep(event)
            for line in filter(None, engine.output.lines()):
                self._last_output = f" after printing: {line.decode(errors='replace')[:300]}"
            if answers:
                outcome = msgspec.json.decode(answers[0], type=TrialResult)
                if outcome.error:
                    raise (InputError if outcome.rejected else RunError)(outcome.error)
                return outcome
            if code is not None:
                raise RunError(f"the engine {engine.describe_end()}{self._last_output}")
