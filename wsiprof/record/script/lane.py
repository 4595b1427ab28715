"""One process of a watched command: when it enters and leaves its loops, and which each is.

A loop is known by its model, which is called only after its first input has been read. So what
arrives outside a loop is held until a model says whose it is.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from operator import attrgetter

from wsiprof import events as ev
from wsiprof.analysis.thresholds import WATCHED_FIRST_BATCH_NS
from wsiprof.record.script import messages as m
from wsiprof.record.script.jobs import Opens
from wsiprof.record.script.loop import Loop
from wsiprof.record.script.loops import LoopNumbers, ModelTally, kind_of
from wsiprof.record.script.slides import SlidesSeen
from wsiprof.units import SECOND

# Passes on no known input are a warm-up, unless there are this many over this long.
_WARM_UP_PASSES, _WARM_UP_NS = 30, 5 * SECOND
_MAX_HELD = 200_000
_MAX_OPENS = 1024
# With no model, fewer reads of plain files than this are masks and pictures, and no loop.
_LEAST_FILE_READS = 30
_BEGUN = m.Waited | m.LoaderEnded


class Lane:
    def __init__(
        self, number: int, loop_numbers: LoopNumbers, slides: SlidesSeen, emit: ev.Emit
    ) -> None:
        self.number = number
        self.forgotten = 0
        self._numbers, self._slides, self._emit = loop_numbers, slides, emit
        self._opens: Opens = defaultdict(lambda: deque(maxlen=_MAX_OPENS))
        self._tally = ModelTally(number, emit)
        self._models: dict[int | None, m.Model] = {}
        self._loops: dict[int, Loop] = {}
        self._latest: Loop | None = None
        # The loop before that one, and when it gave way.
        self._earlier: tuple[Loop, int] | None = None
        self._held: deque[m.Message] = deque(maxlen=_MAX_HELD)
        self._held_loader: m.Loader | None = None
        self._warm_up: list[m.Pass] = []
        self._before_read: m.Wait | None = None
        # What has been read, and which models have run, since the latest loop was entered.
        self._sources: set[object] = set()
        self._running: set[int | None] = set()
        self._turn_is_new = False

    @property
    def started(self) -> bool:
        return self._latest is not None

    @property
    def _inside(self) -> Loop | None:
        return self._latest if self._latest and self._latest.left_at is None else None

    def add(self, message: m.Message) -> None:
        match message:
            case m.Loader():
                self._add_loader(message)
            case m.Wait(loose=True):  # Only the read will show whether the loop goes on.
                self._before_read = message
            case m.Job() if message.place != "loader":
                self._add_reads(message)
            case m.Waited(queued=True):
                wait, self._before_read = self._before_read, None
                for each in filter(None, (wait, message)):
                    self._pass_on(each)
            case m.Model():
                self._add_model(message)
            case m.Pass():
                self._add_pass(message)
            case m.Open():
                self._opens[message.pid].append(message)
            case m.Stage():
                loop = self._latest.number if self._latest else 0
                times = {"t": message.t, "start": message.start}
                self._emit(ev.StageTimed(lane=self.number, loop=loop, name=message.name, **times))
            case m.WorkerDied() | m.Job() if self._latest and not self._held_loader:
                self._latest.add(message)
            case _:
                self._pass_on(message)

    def tick(self, now: int) -> None:
        if (loader := self._held_loader) and now - loader.start > WATCHED_FIRST_BATCH_NS:
            self._release(self._numbers.best_guess(loader.site))
        if self._inside and self._before_read and now - self._before_read.t > SECOND:
            self._inside.add(self._before_read)
            self._before_read = None
        for loop in self._loops.values():
            loop.tick(now)
        self._tally.tick(now)

    def finish(self, succeeded: bool, stopped_at: int | None = None) -> None:
        if loader := self._held_loader:
            self._release(self._numbers.best_guess(loader.site))
        for loop in self._loops.values():
            loop.finish(succeeded, stopped_at)
        self._tally.flush()

    def count_what_was_held(self) -> None:
        """The command is over and no loop was found, so doubtful passes or reads count."""
        jobs = sorted((job for job in self._held if isinstance(job, m.Job)), key=attrgetter("t"))
        if any(job.slides for job in jobs) or sum(job.reads for job in jobs) < _LEAST_FILE_READS:
            jobs = [job for job in jobs if job.slides]
        if not jobs:
            self._end_warm_up()
        source = None
        for job in jobs:
            loop = self._inside
            is_new = job.place == "loop" and job.source != source
            if loop is None or is_new or loop.is_far_behind(job.start):
                loop = self._enter(self._numbers.of_kind(None), job.start, ())
            loop.count_reads(job)
            source = job.source
        self.end_process()

    def end_process(self) -> None:
        """Another may take the lane over."""
        if loader := self._held_loader:
            self._release(self._numbers.best_guess(loader.site))
        if self._inside:
            self._inside.end_process()

    def _pass_on(self, message: m.Message) -> None:
        if self._inside:
            self._inside.add(message)
        elif self._held_loader or isinstance(message, m.Span):
            self.forgotten += len(self._held) == _MAX_HELD
            self._held.append(message)

    def _add_loader(self, loader: m.Loader) -> None:
        if (held := self._held_loader) and any(isinstance(each, _BEGUN) for each in self._held):
            self._release(self._numbers.best_guess(held.site))
        if self._inside:
            self._inside.leave()
        if self._held_loader is None:
            self._held.clear()
            self._held_loader = loader
        self._warm_up.clear()
        self._held.append(loader)
        if (number := self._numbers.without_waiting(loader.site)) is not None:
            self._release(number)
        else:  # Or the sampler would take the workers for strangers meanwhile.
            loop = self._latest.number if self._latest else 0
            self._emit(
                ev.WorkersStarted(t=loader.t, lane=self.number, loop=loop, pids=loader.workers)
            )

    def _add_reads(self, job: m.Job) -> None:
        wait = self._before_read if job.place == "loop" else None
        self._before_read = None if wait else self._before_read
        loop = self._inside
        if not job.read_ns:  # A thumbnail.
            if loop and job.place == "loop":
                loop.cancel_wait()
            return
        if loop and self._turn_is_new and not loop.has_loader and job.source not in self._sources:
            loop.leave()
        self._sources.add(job.source)
        self._turn_is_new = False
        for message in filter(None, (wait, job)):
            self._pass_on(message)

    def _add_model(self, model: m.Model) -> None:
        self._models[model.number] = model
        if self._held_loader and model.weighted:
            self._release(self._numbers.of_kind(kind_of(model), self._held_loader.site))
        if self._latest and not self._held_loader and self._inside:
            self._numbers.learn_kind(self._latest.number, kind_of(model))

    def _add_pass(self, done: m.Pass) -> None:
        kind, latest = kind_of(self._models.get(done.model)), self._latest
        loader, left_at = self._held_loader, latest.left_at if latest else None
        if self._earlier and done.launched < self._earlier[1]:  # A GPU's pass is reported late.
            self._earlier[0].add(done)
            self._tally.add(self._earlier[0].number, self._models.get(done.model), done)
        elif latest and done.launched < (loader.start if loader else left_at or 0):
            self._count(latest, done)
        elif loader and kind is None:
            self._held.append(done)
        elif loader:
            self._count(self._release(self._numbers.of_kind(kind, loader.site)), done)
        elif latest and self._goes_on(latest, done):
            self._numbers.learn_kind(latest.number, kind)
            self._count(latest, done)
        elif latest is None and not (done.fed or self._held):
            self._warm_up.append(done)
            count, since = len(self._warm_up), self._warm_up[0].start
            if count >= _WARM_UP_PASSES and done.t - since >= _WARM_UP_NS:
                self._end_warm_up()
        elif done.tiles or done.model is None:
            self._warm_up.clear()
            start = _first_input(self._held, done.start)
            held = [each for each in self._held if isinstance(each, m.Span) and each.start >= start]
            self._count(self._enter(self._numbers.of_kind(kind), start, held), done)
        elif latest:  # Such as a model that sums a slide up, once its loop is over.
            self._tally.add(latest.number, self._models.get(done.model), done)

    def _goes_on(self, loop: Loop, done: m.Pass) -> bool:
        """Whether the pass belongs to the loop that was entered last."""
        if not done.tiles and done.model is not None and loop.is_far_behind(done.start):
            return False
        if loop.left_at is not None:
            return done.serial is not None or (not done.tiles and done.model in self._running)
        if loop.has_loader or not done.tiles or done.model in self._running:
            return True
        self._numbers.learn_kind(loop.number, kind := kind_of(self._models.get(done.model)))
        return self._numbers.of_kind(kind) == loop.number

    def _count(self, loop: Loop, done: m.Pass) -> None:
        model = self._models.get(done.model)
        if model and done.model not in self._running:
            loop.add(model)
        self._running.add(done.model)
        self._turn_is_new = True
        loop.add(done)
        self._tally.add(loop.number, model, done)

    def _end_warm_up(self) -> None:
        if passes := self._warm_up:
            self._warm_up = []
            kind = max((kind_of(self._models.get(done.model)) for done in passes), key=bool)
            self._enter(self._numbers.of_kind(kind), passes[0].start, passes)

    def _release(self, number: int) -> Loop:
        assert self._held_loader is not None
        return self._enter(number, self._held_loader.start, list(self._held))

    def _enter(self, number: int, time: int, messages: Sequence[m.Message]) -> Loop:
        if self._inside:
            self._inside.leave()
        if number not in self._loops:
            self._loops[number] = Loop(
                self.number, number, time, self._slides, self._opens, self._emit
            )
        if self._latest and self._latest.number != number:
            self._earlier = self._latest, time
        self._latest = loop = self._loops[number]
        self._held.clear()
        self._held_loader, self._running = None, set()
        self._sources = {job.source for job in messages if isinstance(job, m.Job)}
        loop.enter(time)
        for message in messages:
            if isinstance(message, m.Pass):
                self._count(loop, message)
            elif loop.left_at is None or not isinstance(message, m.Span):
                loop.add(message)
        return loop


def _first_input(held: Sequence[m.Message], time: int) -> int:
    """Where the reading that leads up to `time` began. Earlier reads were to find tissue."""
    source = None
    for message in reversed(held):
        assert isinstance(message, m.Span)
        place = message.source[:2] if isinstance(message, m.Job) else source
        if source and (place != source or time - message.t > SECOND):
            break
        source, time = place, min(time, message.start)
    return time
