"""One watched loop: from its hooks' messages to the events that the engine would have sent."""

from collections import deque
from dataclasses import replace
from operator import attrgetter

from wsiprof import events as ev
from wsiprof.events.facts import UNSEEN, Engine
from wsiprof.record.script import messages as m
from wsiprof.record.script.batches import Origin, Turns
from wsiprof.record.script.jobs import WorkerJobs
from wsiprof.record.script.slides import SlidesSeen
from wsiprof.units import MS, SECOND

# A loop may fetch ahead of its model. Past this many batches, it is taken to have no model.
_LOOKAHEAD = 3
# Passes on no known input are a warm-up, unless there are this many over this long.
_WARM_UP_PASSES, _WARM_UP_NS = 30, 5 * SECOND
_WAITING_EVERY_NS = 200 * MS
_MAX_REMEMBERED = 256
_MAX_EARLY_JOBS = 200_000


class Lane:
    def __init__(self, number: int, slides_seen: SlidesSeen, emit: ev.Emit) -> None:
        self.number = number
        self.forgotten = 0
        self._emit = emit
        self._readers = WorkerJobs(number, slides_seen, emit)
        self._turns: Turns | None = None
        self._loader: m.Loader | None = None
        self._starting: m.Loader | None = None
        self._exhausted = False
        self._model: m.Model | None = None
        self._engine: Engine | None = None
        self._largest = self._largest_bytes = self._counted = 0
        self._ran = self._modelless = False
        self._delivered: dict[int, tuple[m.Waited, Origin]] = {}
        self._early: deque[m.Job | m.Waited] = deque(maxlen=_MAX_EARLY_JOBS)
        self._warm_up: list[m.Pass] = []
        self._wait: m.Wait | None = None
        self._said_waiting = self._last_turn_ns = 0

    @property
    def started(self) -> bool:
        return self._turns is not None

    def add(self, message: m.Message) -> None:
        match message:
            case m.Loader():
                self._start_loader(message)
            case m.Wait():
                self._wait = message
                if self._turns and not message.in_flight:
                    self._settle(self._turns.settle(message.t, waits_now=True))
            case m.Waited():
                self._end_wait(message)
            case m.LoaderEnded():
                self._wait, self._exhausted = None, True
                self._emit(ev.LoaderEnded(t=message.t, lane=self.number))
            case m.Job():
                self._add_job(message)
            case m.Open():
                self._readers.note_open(message)
            case m.Model():
                if not (self._ran and self._model and self._model.weighted):
                    self._model = message
            case m.Pass():
                self._add_pass(message)
            case m.WorkerDied():
                died = {"worker": message.worker, "exit_code": message.exit_code}
                self._emit(ev.WorkerDied(t=message.t, lane=self.number, **died))
            case m.Gil() if self.started:
                wait_ns, holder = message.wait_ns, message.holder
                self._emit(
                    ev.GilProbe(t=message.t, lane=self.number, wait_ns=wait_ns, holder=holder)
                )
            case m.Stage():
                name, start = message.name, message.start
                self._emit(ev.StageTimed(t=message.t, lane=self.number, name=name, start=start))

    def tick(self, now: int) -> None:
        if self._turns and self._wait and now - self._said_waiting > _WAITING_EVERY_NS:
            since = max(self._wait.t, self._turns.end)
            # With a pass in flight the GPU may be busy yet, though hardly for a whole second.
            if now - since > (SECOND if self._wait.in_flight else _WAITING_EVERY_NS):
                self._said_waiting = now
                self._emit(ev.Waiting(t=now, lane=self.number, start=since))

    def count_what_was_held(self) -> None:
        """The command is over and no loop was found, so doubtful passes or reads count."""
        if self._warm_up and not self._early:
            self._end_warm_up()
        else:
            self._count_without_model()

    def finish(self, succeeded: bool, stopped_at: int | None = None) -> None:
        if self._turns:
            if not self._ran:
                self._count_without_model()
            self._settle(self._turns.settle())
            # What a script does after its last batch is no stall, unless it was cut short there.
            end, patience = self._turns.end, max(SECOND, 2 * self._last_turn_ns)
            if succeeded or self._exhausted or (stopped_at and stopped_at < end + patience):
                self._emit(ev.Phase(t=end, lane=self.number, name="finish"))

    def _start(self, time: int) -> Turns:
        if self._turns is None:
            self._turns = Turns(self.number, time)
            self._emit(ev.Phase(t=time, lane=self.number, name="steady"))
            early, self._early = self._early, deque()
            for message in early:
                if message.start >= time:
                    self.add(message)
        return self._turns

    def _start_loader(self, loader: m.Loader) -> None:
        self._warm_up.clear()
        turns = self._start(loader.start)
        turns.note_wait(loader.start, loader.t)
        self._loader, self._starting, self._exhausted = loader, loader, False
        self._counted = 0
        self._readers.start_loader(loader)
        self._announce(loader.t)

    def _end_wait(self, waited: m.Waited) -> None:
        self._wait = None
        if self._turns is None:
            self._early.append(waited)
            return
        self._turns.note_wait(waited.start, waited.t)
        if waited.serial is None:
            return
        origin = self._readers.deliver()
        if loader := self._starting:
            self._starting, origin = None, replace(origin, since=loader.start)
            self._emit(ev.LoaderStarted(t=waited.t, lane=self.number, start=loader.start))
        if waited.tiles:
            self._largest_bytes = max(self._largest_bytes, waited.nbytes)
            self._largest = max(self._largest, waited.tiles)
            self._delivered[waited.serial] = waited, origin
            self._delivered.pop(waited.serial - _MAX_REMEMBERED, None)
            self._announce(waited.t)
        # A thread that prefetches can be any way ahead of a model that is slow to start.
        ahead = _LOOKAHEAD if waited.in_loop else _MAX_REMEMBERED // 2
        modelled = self._ran or (self._model is not None and self._model.fed)
        if not modelled and (self._modelless or len(self._delivered) > ahead):
            self._modelless = True
            self._count_without_model()

    def _add_job(self, job: m.Job) -> None:
        if job.place == "loop":
            self._wait = None
        if job.place != "loader" and not job.read_ns:
            return
        if self._turns is None:
            self.forgotten += len(self._early) == _MAX_EARLY_JOBS
            self._early.append(job)
            return
        self._readers.add(job)
        # A wait for the script's own readers is not seen, so an idle model is taken for it.
        if job.place == "loop" or (job.place == "elsewhere" and not self._loader):
            self._turns.note_wait(job.start, job.t)

    def _add_pass(self, done: m.Pass) -> None:
        if self._turns is None and not (done.fed or self._early):
            self._warm_up.append(done)
            held, since = len(self._warm_up), self._warm_up[0].start
            if held >= _WARM_UP_PASSES and done.t - since >= _WARM_UP_NS:
                self._end_warm_up()
        elif self._turns or done.tiles or done.named:
            self._warm_up.clear()
            self._count_pass(self._start(self._first_input(done.start)), done)

    def _end_warm_up(self) -> None:
        passes, self._warm_up = self._warm_up, []
        for done in passes:
            self._count_pass(self._start(passes[0].start), done)

    def _first_input(self, time: int) -> int:
        """Where the reading that leads up to `time` began. Earlier reads were to find tissue."""
        source = None
        for message in reversed(self._early):
            place = message.first[:2] if isinstance(message, m.Job) and message.first else source
            if source and (place != source or time - message.t > SECOND):
                break
            source, time = place, min(time, message.start)
        return time

    def _count_pass(self, turns: Turns, done: m.Pass) -> None:
        self._ran = True
        tiles = done.tiles
        if done.serial is not None:  # Some were counted before it was known that there is a model.
            tiles, self._counted = max(0, tiles - self._counted), max(0, self._counted - tiles)
        origin = self._readers.take_loose() if tiles or done.named else self._readers.latest
        if done.serial is not None and done.serial in self._delivered:
            waited, origin = self._delivered[done.serial]
            self._delivered[done.serial] = waited, replace(origin, since=None)
        self._largest = max(self._largest, tiles)
        self._announce(done.start)
        self._settle(turns.add_pass(done.start, done.t, tiles, origin))

    def _count_without_model(self) -> None:
        """With no model a batch is what the loader gave, and with no loader either, each job."""
        if self._turns is None and self._early:
            jobs = sorted(
                (job for job in self._early if isinstance(job, m.Job)), key=attrgetter("t")
            )
            began, self._early = min(early.start for early in self._early), deque()
            turns = self._start(began)
            for job in jobs:
                self._add_job(job)
                self._settle(turns.add_without_model(job.t, job.reads, self._readers.latest))
            self._announce(turns.end)
        for waited, origin in self._delivered.values():
            assert self._turns is not None
            self._settle(self._turns.add_without_model(waited.t, waited.tiles or 0, origin))
            self._counted += waited.tiles or 0
        self._delivered.clear()

    def _settle(self, batches: list[ev.Batch]) -> None:
        for batch in batches:
            self._last_turn_ns = batch.t - batch.start
            self._emit(batch)

    def _announce(self, time: int) -> None:
        loader, model = self._loader, self._model if self._ran else None
        queued = len(loader.workers) * loader.prefetch if loader else 0
        engine = Engine(
            model=model.name if model else "a named stage" if self._ran else UNSEEN,
            device=model.device if model else "cpu",
            batch_size=self._largest or None,
            workers=self._readers.count,
            prefetch=queued,
            tile_size=model.tile_size if model else None,
            precision=model.precision if model else None,
            torch_threads=model.threads if model else None,
            shm_queue_bytes=queued * self._largest_bytes or None,
            batch_bytes=self._largest_bytes or None,
            pin_memory=loader.pin_memory if loader else None,
            libraries=dict(model.libraries) if model else None,
        )
        if engine != self._engine:
            self._engine, gpu = engine, model.gpu if model else None
            self._emit(ev.EngineReady(t=time, lane=self.number, engine=engine, gpu=gpu))
