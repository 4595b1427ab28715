"""Each model's tiles and forward time, where a run has several."""

from msgspec.structs import replace

from wsiprof.engine.execution.stage_clock import BatchTimes
from wsiprof.events import Emit, ModelTotals, RunClock
from wsiprof.events.facts import Engine
from wsiprof.units import SECOND


class ModelTimes:
    def __init__(self, engine: Engine, clock: RunClock, emit: Emit) -> None:
        assert engine.weights
        self._clock, self._emit, self._reported = clock, emit, 0
        models = [(engine.model, engine.weights), *((m.model, m.weights) for m in engine.further)]
        self._totals = [
            ModelTotals(t=0, name=name, parameters=w.parameters, twin=0, tiles=0, forward_ns=0)
            for name, w in models
        ]

    def add(self, tiles: int, marks: BatchTimes) -> None:
        assert marks.forward
        start, finish = marks.forward
        own_share = 1 - (marks.decoding_ns or 0) / max(1, finish - start)
        for number, end in marks.model_ends.items():
            old, spent = self._totals[number], round((end - start) * own_share)
            self._totals[number] = replace(
                old, tiles=old.tiles + tiles, forward_ns=old.forward_ns + spent
            )
            start = end
        if self._clock.now() - self._reported >= SECOND:
            self.report()

    def report(self) -> None:
        self._reported = self._clock.now()
        for each in self._totals:
            self._emit(replace(each, t=self._reported))
