"""One loop of a running job, and its workers, as the events of a lane."""

from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import cached_property
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from wsiprof import events as ev
from wsiprof.analysis import thresholds as limit
from wsiprof.events.facts import UNSEEN, Engine
from wsiprof.probes.job_family import MODEL_LIBRARIES, SLIDE_LIBRARIES, Family, has_mapped
from wsiprof.probes.job_usage import Counters, read_counters
from wsiprof.probes.nvml import Nvml
from wsiprof.probes.own_frames import own_stacks
from wsiprof.probes.py_spy import PySpy
from wsiprof.probes.py_spy_traces import Moment
from wsiprof.record.attach import slices
from wsiprof.record.attach.findings import Findings, Mark
from wsiprof.record.attach.gpu import GpuWatch
from wsiprof.record.attach.pace import pace_of_span
from wsiprof.record.attach.slices import IN_LOOP, Slice, Stages
from wsiprof.record.attach.slides import SlideWatch
from wsiprof.record.attach.span import Samples, Span
from wsiprof.units import NA

# A reader that is blocked for this much of its time is sampled twice, to find out where.
_BLOCKED = 0.1
_TRIES = 3
_PARTS: dict[str, Literal["loop", "imports"]] = {
    **dict.fromkeys(IN_LOOP, "loop"),
    "imports": "imports",
}
_HIDDEN_GPU = (
    "the job has opened a GPU that NVML does not show here, so its waits for the model count as"
    " other work; attach from inside the job's allocation or container"
)


@dataclass(frozen=True)
class Shared:
    """What a job's lanes have in common."""

    clock: ev.RunClock
    family: Family
    cores: int
    nvml: Nvml
    py_spy: PySpy = field(default_factory=PySpy)
    slide_numbers: dict[str, int] = field(default_factory=dict)
    cards: dict[int, str] = field(default_factory=dict)


class SampledLane:
    """Counts are read for each slice of time, and wait for the stacks of their span."""

    def __init__(self, number: int, pid: int, shared: Shared, emit: ev.Emit) -> None:
        self.number, self.pid, self._shared = number, pid, shared
        self._emit: ev.Emit = lambda event: emit(replace(event, lane=number))
        self._found = Findings(pid)
        self._slides = SlideWatch(pid, shared.py_spy, shared.slide_numbers)
        self._workers: list[int] = []
        self._most_workers = self._threads = self._ticks = self._spans = self._failures = 0
        self._thread = pid
        self._span: Span | None = None
        self._marks: list[Mark] = []
        self._waiting: list[Slice] = []
        self._slices = 0
        self._edge, self._counters = shared.clock.now(), dict[int, Counters]()
        self.gpu = GpuWatch(pid, shared.nvml, shared.cards)
        self._held: list[Moment] = []
        self._told: dict[str, object] = {}
        self._last_end: int | None = None
        self._still_since: int | None = None
        #: From when until when its stacks are known.
        self.sampled: tuple[int, int] | None = None
        self.is_blind = False
        self._emit(ev.LaneStarted(t=self._edge, pid=pid))

    def tick(self, workers: list[int]) -> None:
        now = self._shared.clock.now()
        if workers != self._workers:
            self._workers, self._most_workers = workers, len(workers) or self._most_workers
            self._emit(ev.WorkersStarted(t=now, pids=workers))
        readers = workers or [self.pid]
        self._ticks += 1
        self._slides.look(readers[self._ticks % len(readers)], now)
        if not self._counters or now >= self._edge + limit.SLICE_NS:
            self._end_slice(now)
        if self._span and self._span.ended:
            self._take(self._span.finish())
        if self.is_blind:
            self._send_slices(now)
        elif self._span is None:
            self._span = self._begin_span()

    def stop(self) -> None:
        if self._span:
            self._span.stop()

    def finish(self) -> None:
        """After `stop`."""
        self._end_slice(now := self._shared.clock.now())
        self._slides.close()
        self.gpu.close()
        if self._span:
            self._take(self._span.finish(), is_last=True)
        self._send_slices(self.sampled[1] + limit.SLICE_NS if self.sampled else now)
        self._emit(ev.Phase(t=self._last_end or now, name="finish"))

    def _begin_span(self) -> Span:
        pace = pace_of_span(self._spans, self._shared.cores)
        worker = self._workers[self._spans % len(self._workers)] if self._workers else None
        mix = self._found.workers if worker else self._found.inline
        is_blocked = sum(mix.blocked.values()) >= _BLOCKED if mix else not self._spans
        self._spans += 1
        return Span(self._shared.py_spy, self._shared.clock, self.pid, worker, pace, is_blocked)

    def _end_slice(self, now: int) -> None:
        readings = {pid: read_counters(pid) for pid in self._workers}
        readings[self.pid] = read_counters(self.pid, self._thread)
        before, self._counters = self._counters, {p: each for p, each in readings.items() if each}
        if self._span:
            self._span.note(self._counters)
        if self.gpu.search(now):  # The recorder samples it from now on.
            self._describe(now)
        start, self._edge = self._edge, now
        if self.pid not in before or self.pid not in self._counters or now <= start:
            return
        # A worker that is new has used all that it has in this slice.
        used = {p: c.since(before.get(p, Counters({}))) for p, c in self._counters.items()}
        workers = {n: used[pid] for n, pid in enumerate(self._workers) if pid in used}
        gpu = self.gpu.take()
        self._slices += 1
        each = Slice(
            self._slices,
            start,
            now,
            used[self.pid],
            self._thread,
            workers,
            gpu,
            self._slides.current,
        )
        self._threads = max(self._threads, each.loop.busy_threads)
        self._waiting.append(each)
        self._note_standstill(each)

    def _note_standstill(self, each: Slice) -> None:
        since, is_still = (
            self._still_since,
            max(each.cores, each.gpu.share if each.gpu else 0) < limit.STANDSTILL_CORES,
        )
        self._still_since = (each.start if since is None else since) if is_still else None
        until = each.end if is_still else each.start
        if since is not None and until - since >= limit.STANDSTILL_NS:
            self._emit(ev.Standstill(t=each.end, start=since, over=not is_still))

    def _take(self, samples: Samples, is_last: bool = False) -> None:
        self._span, found = None, self._found
        samples, self._held = changed(samples, moments=self._held + samples.moments), []
        marks, stacks = found.add(samples)
        if not marks:
            self._failures += 1
            is_hopeless = self._shared.py_spy.is_refused or self._failures >= _TRIES
            self.is_blind = is_hopeless and not self._marks
            return
        for pid in self._workers if found.worker_has_loop else ():
            self._shared.family.note_loop(pid)
        if any(mark.stage in IN_LOOP for mark in marks):
            self._shared.family.note_loop(self.pid)
        elif self._spans == 1 and not is_last:  # It may have seen only one part of a slow loop.
            self._held = samples.moments
            return
        self._follow_thread(samples.end)
        for event in (*stacks, *self._parts(samples, marks)):
            self._emit(event)
        self._marks = [mark for mark in self._marks if mark.end > self._edge - limit.RECENT_NS]
        self._marks += marks
        self._send_slices(samples.end)

    def _follow_thread(self, now: int) -> None:
        thread, counters = self._found.thread, self._counters.get(self.pid)
        if thread and thread != self._thread and counters and thread in counters.threads:
            self._thread, self._counters[self.pid] = thread, counters._replace(written=None)
            self._emit(ev.LoopThread(t=now, thread=thread, name=self._found.thread_name))

    def _parts(self, samples: Samples, marks: list[Mark]) -> list[ev.Event]:
        """For the whole job's bar. The time between two spans goes with the later."""
        events: list[ev.Event] = []
        unsent = self._waiting[0].start if self._waiting else marks[0].start
        start = self._marks[-1].end if self._marks else unsent
        self.sampled = (self.sampled or (start,))[0], marks[-1].end
        if self.number == 0:
            stacks = own_stacks(samples.moments, samples.end, self.pid, self._found.thread, {})
            events += [stacks] if stacks else []
        for name, group in groupby(marks, lambda mark: _PARTS.get(mark.stage)):
            end = [*group][-1].end
            events += [ev.CommandPart(t=end, start=min(start, end), name=name)] if name else []
            start = end
        return events

    def _is_news(self, subject: str, value: object) -> bool:
        is_news = self._told.get(subject) != value
        self._told[subject] = value
        return is_news

    @cached_property
    def _may_have_model(self) -> bool:
        """A quick one may be in no sample."""
        return self.is_blind or has_mapped(self.pid, MODEL_LIBRARIES)

    @cached_property
    def _has_openslide(self) -> bool:
        return has_mapped(self.pid, SLIDE_LIBRARIES)

    def _describe(self, now: int) -> None:
        found = self._found
        engine = Engine(
            model=found.model or (NA if self._may_have_model else UNSEEN),
            device="cuda" if self.gpu.gpu else "cpu",
            batch_size=None,
            workers=self._most_workers,
            prefetch=0,
            tile_size=None,
            torch_threads=self._threads if found.model and not self.gpu.is_hidden else None,
            pin_memory=found.pins if found.has_loader else None,
        )
        if self._is_news("engine", engine):
            self._emit(ev.EngineReady(t=now, engine=engine, gpu=self.gpu.gpu))
        if self.gpu.is_hidden and self._is_news("hidden GPU", True):
            self._emit(ev.Notice(t=now, message=_HIDDEN_GPU))
        if found.library and self._is_news("library", found.library):
            self._emit(ev.FileRead(t=now, library=found.library, path=None))
        assumed = "openslide" if self._slides.current is not None and self._has_openslide else None
        for opened in self._slides.news(found.library or assumed):
            self._emit(opened)

    def _send_slices(self, until: int) -> None:
        """Time outside the loop is held back until the loop is seen again, as under `run`."""
        ready = [each for each in self._waiting if each.end <= until]
        if not ready or not (self._marks or self.is_blind):
            return
        del self._waiting[: len(ready)]
        self._describe(ready[0].start)
        usual = slices.stages_between(self._marks, 0, until)
        for each in ready:
            if each.slide is None:
                each = changed(each, slide=self._slides.current)
            if self.is_blind:
                self._send(each, slices.without_stacks(each))
                continue
            sampled = slices.stages_between(self._marks, each.start, each.end) or usual
            if sampled.keys() & IN_LOOP:
                self._send(each, slices.with_gpu(sampled, each.gpu))

    def _send(self, each: Slice, stages: Stages) -> None:
        if self._last_end is None:
            self._emit(ev.Phase(t=each.start, name="steady"))
        elif self._last_end < each.start:
            gap = changed(each, start=self._last_end, end=each.start, loop=Counters({}))
            self._emit(slices.as_batch(gap, slices.with_gpu({}, None)))
        self._last_end = each.end
        mix = self._found.workers if each.workers else self._found.inline
        reading = mix.running["reading"] + mix.blocked["reading"] if mix else 0
        amplification = self._slides.amplification(each.slide, reading)
        waiting = stages["loader_wait"] or 0
        for job in slices.as_jobs(each, self._found, waiting, amplification):
            self._emit(job)
        self._emit(slices.as_batch(each, stages))
