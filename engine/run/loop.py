"""The inference loop: take a batch, run it, save it, and account for the time."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from wsiprof.engine.execution.runner import Finished, Runner
from wsiprof.engine.execution.stage_clock import StageClock
from wsiprof.engine.loading.loader import TileBatch
from wsiprof.engine.planning.feed import SlideFeed
from wsiprof.engine.planning.prepare import PreparedSlide
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.run.model_times import ModelTimes
from wsiprof.engine.slides.header import Features, Ints
from wsiprof.events import Emit, GilProbe, Phase, RunClock, TilesFailed, Waiting
from wsiprof.hooks.shared.meter import GilMeter
from wsiprof.units import MS, SECOND

# With batches on the GPU, look this often for their end. With none, only a result can wake us.
_DEVICE_POLL_SECONDS = 0.0005
_IDLE_POLL_SECONDS = 0.02
_WAITING_EVERY_NS = 200 * MS


class Batches(Protocol):
    """A `Loader`, or something that has its batches at hand."""

    @property
    def wants_plan(self) -> bool: ...

    @property
    def empty(self) -> bool: ...

    def add(self, slide: int, plan: ReadPlan) -> None: ...

    def pump(self, timeout: float = 0) -> None: ...

    def take(self) -> TileBatch | None: ...

    def release(self, batch: TileBatch) -> None: ...


class Sink(Protocol):
    def add(self, model: int, indices: Ints, features: Features) -> None: ...

    def finish(self, slide: PreparedSlide) -> None: ...


class Loop:
    def __init__(
        self,
        feed: SlideFeed,
        loader: Batches,
        runner: Runner,
        writer: Sink | None,
        clock: RunClock,
        emit: Emit,
        totals: ModelTimes | None = None,
    ) -> None:
        self._feed = feed
        self._loader = loader
        self._runner = runner
        self._writer = writer
        self._clock = clock
        self._emit = emit
        self._totals = totals
        self._slides: dict[int, PreparedSlide] = {}
        self._unfinished: PreparedSlide | None = None
        self._first_batch_at: int | None = None
        self._last_waiting = 0
        self._stage_clock = StageClock(clock.now(), writes=writer is not None)
        self._gil = GilMeter()
        self.failed_tiles = 0

    def run(self, first: PreparedSlide, duration: float | None, stop: Callable[[], bool]) -> bool:
        """Run until the tiles or the time are used up. Returns False if `stop` ended it sooner."""
        self._emit(Phase(t=self._stage_clock.end, name="steady"))
        self._add(first)
        waiting_since = None
        while not (self._loader.empty and self._feed.exhausted):
            if stop() or self._out_of_time(duration):
                break
            if self._runner.full:
                time.sleep(_DEVICE_POLL_SECONDS)
                self._keep_workers_fed()
            else:
                if waiting_since is None:
                    waiting_since = self._clock.now()
                    self._runner.begin_range("loader_wait")
                self._keep_workers_fed()
                if batch := self._loader.take():
                    self._stage_clock.note_wait(waiting_since, self._clock.now())
                    self._runner.end_range()
                    waiting_since = None
                    self._first_batch_at = self._first_batch_at or self._clock.now()
                    finished = self._slides[batch.slide].finished
                    self._runner.submit(batch, self._loader.release, finished)
                else:
                    self._wait(waiting_since)
            self._settle_finished()
            if probed := self._gil.probe_if_due():
                self._emit(GilProbe(t=self._clock.now(), wait_ns=probed[0], holder=probed[1]))
        if waiting_since is not None:
            self._runner.end_range()
        while self._runner.busy:
            time.sleep(_DEVICE_POLL_SECONDS)
            self._settle_finished()
        if self._totals:
            self._totals.report()

        complete = not stop() or (self._loader.empty and self._feed.exhausted)
        if complete and self._writer and self._unfinished:
            self._writer.finish(self._unfinished)
        return complete

    def _out_of_time(self, duration: float | None) -> bool:
        if duration is None or self._first_batch_at is None:
            return False
        return self._clock.now() - self._first_batch_at >= duration * SECOND

    def _add(self, slide: PreparedSlide) -> None:
        self._slides[slide.number] = slide
        self._loader.add(slide.number, slide.plan)
        self._feed.look_ahead()

    def _keep_workers_fed(self) -> None:
        if self._loader.wants_plan and (slide := self._feed.poll()):
            self._add(slide)
        self._feed.look_ahead()
        self._loader.pump()

    def _wait(self, since: int) -> None:
        self._loader.pump(_DEVICE_POLL_SECONDS if self._runner.busy else _IDLE_POLL_SECONDS)
        now, since = self._clock.now(), max(since, self._stage_clock.end)
        if not self._runner.busy and now - max(since, self._last_waiting) > _WAITING_EVERY_NS:
            self._last_waiting = now
            self._emit(Waiting(t=now, start=since))

    def _settle_finished(self) -> None:
        for finished in self._runner.collect():
            batch, marks = finished.batch, finished.marks
            slide = self._slides[batch.slide]
            if batch.failed:
                self._report_failures(batch, slide)
            if self._writer:
                began = self._clock.now()
                self._runner.begin_range("write")
                self._write(self._writer, finished, slide)
                self._runner.end_range()
                if self._runner.asynchronous:
                    self._stage_clock.note_write(began, self._clock.now())
                else:
                    marks = replace(marks, end=self._clock.now())
            x, y = slide.coords[batch.indices[0]].tolist()
            self._emit(self._stage_clock.settle(batch, marks, x, y))
            if self._totals:
                self._totals.add(len(batch.indices) - len(batch.failed), marks)
            if batch.ends_slide and not self._feed.repeats:
                del self._slides[batch.slide]

    def _write(self, writer: Sink, finished: Finished, slide: PreparedSlide) -> None:
        batch = finished.batch
        rows = batch.readable_rows() if batch.failed else slice(None)
        for model, features in finished.features.items():
            writer.add(model, batch.indices[rows], features[rows])
        self._unfinished = None if batch.ends_slide else slide
        if batch.ends_slide:
            writer.finish(slide)

    def _report_failures(self, batch: TileBatch, slide: PreparedSlide) -> None:
        self.failed_tiles += len(batch.failed)
        coords = [(x, y) for x, y in slide.coords[batch.indices[sorted(batch.failed)]].tolist()]
        message = next(iter(batch.failed.values()))
        now = self._clock.now()
        self._emit(TilesFailed(t=now, slide=batch.slide, coords=coords, message=message))
