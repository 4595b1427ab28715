"""What the samples have shown of one loop, brought up to date span by span."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Literal, NamedTuple

from wsiprof import events as ev
from wsiprof.analysis.timeline.lane import MAIN_THREAD
from wsiprof.events.samples import number_frames
from wsiprof.probes.own_frames import is_own
from wsiprof.probes.py_spy_traces import Stack, is_whole
from wsiprof.record.attach import frames
from wsiprof.record.attach.code import Code
from wsiprof.record.attach.frames import Work
from wsiprof.record.attach.shares import Mix, mix_of
from wsiprof.record.attach.span import Samples
from wsiprof.record.attach.tile_loop import Stage, TileLoop
from wsiprof.units import MS

_LEAST_SAMPLES = 8
_PINNING = "/torch/utils/data/_utils/pin_memory.py"


class Mark(NamedTuple):
    start: int
    end: int
    stage: Stage


class Findings:
    """`workers` is a worker's mix, and `inline` that of the loop where it read for itself.

    `wanting` is the share of time in which that worker wanted a core.
    """

    def __init__(self, pid: int) -> None:
        self._code = Code(pid)
        self._loop = TileLoop(self._code)
        self._models, self._libraries = Counter[str](), Counter[str]()
        self.thread: int | None = None
        self.thread_name = MAIN_THREAD
        self.has_loader = self.pins = False
        self.workers: Mix | None = None
        self.inline: Mix | None = None
        self.wanting = 0.0
        self.worker_has_loop = False

    @property
    def model(self) -> str | None:
        return max(self._models, key=self._models.__getitem__, default=None)

    @property
    def library(self) -> str | None:
        if self._libraries.keys() == {"native"}:
            return "cucim"
        named = (name for name in self._libraries if name != "native")
        return max(named, key=self._libraries.__getitem__, default=None)

    def add(self, samples: Samples) -> tuple[list[Mark], list[ev.Event]]:
        """The loop's stages over the span, and its stacks for the Stacks view."""
        timed = [
            (moment, thread, frames.after_fork(stack))
            for moment in samples.moments
            for thread, stack in moment.threads.items()
            if is_whole(stack)
        ]
        by_thread: dict[int, Counter[Stack]] = defaultdict(Counter)
        for moment, thread, stack in timed:
            by_thread[thread][stack] += moment.end - moment.start
        if not by_thread:
            return [], []
        self.thread = max(by_thread, key=lambda thread: self._rank(thread, by_thread[thread]))
        own = by_thread[self.thread]
        self.thread_name = MAIN_THREAD if _is_main(own) else "loop"
        self._loop.learn(own)
        stages = {stack: self._loop.stage_of(stack) for stack in own}
        for stack, ns in own.items():
            self._models.update({name: ns} if (name := frames.model_name(stack)) else {})
            self.has_loader |= _in_loader(stack)
        self.pins |= any(
            p[1].endswith(_PINNING) for each in by_thread.values() for s in each for p in s
        )
        marks = [Mark(m.start, m.end, stages[s]) for m, thread, s in timed if thread == self.thread]
        start, events = marks[0].start, list[ev.Event]()
        in_ms = {stack: -(-ns // MS) for stack, ns in own.items()}
        events += _as_event("loop", self.thread_name, in_ms, start, samples.end)
        if samples.worker:
            events += _as_event(
                "workers", MAIN_THREAD, self._add_worker(samples), start, samples.end
            )
        else:
            self._add_inline(samples, own)
        return marks, events

    def _rank(self, thread: int, stacks: Counter[Stack]) -> tuple[object, ...]:
        """The loop's thread runs the model, or else a loader, or else the job's own code."""
        signs = {sign.of for stack in stacks if (sign := frames.sign_in(stack))}
        is_at_work = any(is_own(s[-1][1]) or not frames.is_waiting(s) for s in stacks)
        is_main = _is_main(stacks)
        was_loop = thread == self.thread and self.model is not None
        return "model" in signs, was_loop, "loader" in signs, is_at_work and is_main, is_at_work

    def _count(self, stacks: Counter[Stack], inline: bool = False) -> Counter[Work]:
        counts: Counter[Work] = Counter()
        for stack, count in stacks.items():
            stack = frames.after_fork(stack)
            is_elsewhere = inline and self._loop.stage_of(stack) != "loader_wait"
            counts["idle" if is_elsewhere else frames.work_in(stack, self._code)] += count
        return counts

    def _note_libraries(self, stacks: Counter[Stack]) -> None:
        for stack, amount in stacks.items():
            if library := frames.reader_in(stack, self._code):
                self._libraries[library] += amount * 1000 // stacks.total() + 1

    def _add_worker(self, samples: Samples) -> Counter[Stack]:
        """Returns the stacks of its thread that does the work."""
        seen = {thread: self._count(stacks) for thread, stacks in samples.working.items()}
        if not (seen and samples.used):
            return Counter()
        of_loader = {
            n for n, stacks in samples.working.items() if any(map(_is_loaders_worker, stacks))
        }
        thread = max(
            of_loader or seen,
            key=lambda n: (seen[n].total() - seen[n]["idle"], n == samples.worker),
        )
        stacks: Counter[Stack] = Counter()
        for stack, count in samples.working[thread].items():
            stacks[frames.after_fork(stack)] += count
        self._note_libraries(stacks)
        self.worker_has_loop = not of_loader and any(map(frames.model_name, stacks))
        if seen[thread].keys() == {"idle"}:  # What little it runs is likely the same work.
            self.workers = self.workers and self.workers.scaled(1, 0)
        elif self.workers is None or seen[thread].total() >= _LEAST_SAMPLES:
            running = sum(map(self._count, samples.running.values()), Counter[Work]())
            self.wanting = min(1.0, sum(samples.used.times()) / samples.used_ns)
            self.workers = mix_of(seen[thread], running, self.wanting, works_alone=True)
        return stacks

    def _add_inline(self, samples: Samples, stacks: Counter[Stack]) -> None:
        seen = self._count(stacks, inline=True)
        if seen.keys() == {"idle"} or not samples.used:
            return
        self._note_libraries(
            Counter({s: n for s, n in stacks.items() if self._loop.stage_of(s) == "loader_wait"})
        )
        thread = (
            self.thread
            if self.thread in samples.used.threads
            else min(samples.used.threads, default=0)
        )
        wanting = min(1.0, sum(samples.used.times(thread)) / samples.used_ns)
        running = self._count(samples.running.get(self.thread or 0, Counter()), inline=True)
        self.inline = mix_of(seen, running, wanting, works_alone=False)


def _is_main(stacks: Counter[Stack]) -> bool:
    return any(not stack[0][1].endswith("/threading.py") for stack in stacks)


def _is_loaders_worker(stack: Stack) -> bool:
    return any(place[0] == "_worker_loop" for place in stack)


def _in_loader(stack: Stack) -> bool:
    return any(frames.TORCH_DATA in file for _, file, _ in stack)


def _as_event(
    role: Literal["loop", "workers"], thread: str, stacks: dict[Stack, int], start: int, end: int
) -> Iterator[ev.StackSamples]:
    counts: Counter[tuple[str, ...]] = Counter()
    for stack, count in stacks.items():
        names = (f"{name} ({PurePath(*PurePath(file).parts[-2:])})" for name, file, _ in stack)
        counts[thread, *names] += count
    if counts:
        listed, numbered = number_frames(counts)
        yield ev.StackSamples(t=end, start=start, role=role, frames=listed, stacks=numbered)
