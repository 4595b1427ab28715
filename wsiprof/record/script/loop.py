"""One watched loop: from its hooks' messages to the events that the engine would have sent."""

from collections import Counter
from dataclasses import replace

import msgspec

from wsiprof import events as ev
from wsiprof.events.facts import UNSEEN, Engine
from wsiprof.record.script import messages as m
from wsiprof.record.script.batches import Origin, Turns
from wsiprof.record.script.jobs import Opens, WorkerJobs
from wsiprof.record.script.loops import NAMED_STAGE
from wsiprof.record.script.slides import SlidesSeen
from wsiprof.units import MS, SECOND

# A loop may fetch ahead of its model. Past this many batches, it is taken to have no model.
_LOOKAHEAD = 3
_WAITING_EVERY_NS = 200 * MS
_MAX_REMEMBERED = 256


class Loop:
    """A lane is in a loop from `enter` to `leave`, and may enter it again, as for each slide."""

    def __init__(
        self, lane: int, number: int, start: int, slides: SlidesSeen, opens: Opens, emit: ev.Emit
    ) -> None:
        self.number = number
        self._emit: ev.Emit = lambda event: emit(
            msgspec.structs.replace(event, lane=lane, loop=number)
        )
        self._readers = WorkerJobs(lane, number, slides, opens, self._emit)
        self._turns = Turns(start)
        #: When it was left, or None while the lane is in it.
        self.left_at: int | None = start
        #: Whether its loader may have more batches.
        self.has_loader = False
        self._loader: m.Loader | None = None
        self._starting: m.Loader | None = None
        self._entered_at: int | None = None
        self._model: m.Model | None = None
        self._engine: Engine | None = None
        self._thread: tuple[int, str] | None = None
        self._largest = self._largest_bytes = self._counted = 0
        self._ran = self._modelless = False
        # Once the loop's own waits are seen, those of its readers no longer stand in for them.
        self._has_queue = False
        self._delivered: dict[int, tuple[m.Waited, Origin]] = {}
        self._wait: m.Wait | None = None
        self._said_waiting = self._last_turn_ns = self._said_shares = 0
        self._shared: Counter[tuple[int, int]] = Counter()
        self._emit(ev.Phase(t=start, name="steady"))

    def enter(self, time: int) -> None:
        """With new input. The time since it was left belongs to none of the loop's stages."""
        self._settle(self._turns.settle())
        self._has_queue = False
        self._entered_at = time = max(time, self.left_at or time)
        self.left_at = None
        self._emit(ev.LoopEntered(t=time))

    def leave(self, time: int = 0) -> None:
        """At `time`, or else when its latest turn ended."""
        if self.left_at is None:
            self.left_at = max(time, self._turns.reached, self._entered_at or 0)
            self._wait, self.has_loader = None, False
            self._emit(ev.LoopLeft(t=self.left_at))

    def end_process(self) -> None:
        """A wait that ended in an error was still the loop's."""
        self.leave(self._turns.last_wait if self.has_loader else 0)

    def cancel_wait(self) -> None:
        self._wait = None

    def is_far_behind(self, time: int) -> bool:
        """Whether so long has passed since its latest turn that the script has gone on."""
        return time > self._turns.reached + max(SECOND, 2 * self._last_turn_ns)

    def add(self, message: m.Message) -> None:
        match message:
            case m.Loader():
                self._start_loader(message)
            case m.Wait() if message.in_loop or not self._has_queue:
                self._wait = message
                self._turns.note_aside(message.gc_ns, message.written_bytes, self._is_fresh)
                if not message.in_flight:
                    self._settle(self._turns.settle(message.t, waits_now=True))
            case m.Waited():
                self._end_wait(message)
            case m.LoaderEnded():
                self._emit(ev.LoaderEnded(t=message.t))
                self.leave(message.t)
            case m.Job():
                self._add_job(message)
            case m.Model():
                if not (self._ran and self._model and self._model.weighted):
                    self._model = message
                self._note_thread(message.t, message.thread)
            case m.Pass():
                self._add_pass(message)
            case m.WorkerDied():
                died = {"worker": message.worker, "exit_code": message.exit_code}
                self._emit(ev.WorkerDied(t=message.t, **died))
            case m.Gil():
                self._emit(ev.GilProbe(t=message.t, wait_ns=message.wait_ns, holder=message.holder))

    @property
    def _is_fresh(self) -> bool:
        """Whether it has been entered, and has had no input since."""
        return self._entered_at is not None and self._turns.last_wait <= self._entered_at

    def tick(self, now: int) -> None:
        if self._wait and now - self._said_waiting > _WAITING_EVERY_NS:
            since = max(self._wait.t, self._turns.end)
            # With a pass in flight the GPU may be busy yet, though hardly for a whole second.
            if now - since > (SECOND if self._wait.in_flight else _WAITING_EVERY_NS):
                self._said_waiting = now
                self._emit(ev.Waiting(t=now, start=since))
        if self.left_at is not None and now - self.left_at > SECOND:
            self._settle(self._turns.settle())
        if now - self._said_shares > SECOND:
            self._say_shares(now)

    def finish(self, succeeded: bool, stopped_at: int | None = None) -> None:
        if not self._ran:
            self._count_without_model()
        self._settle(self._turns.settle())
        end = self._turns.end
        self._say_shares(end)
        # What a script does after its last batch is no stall, unless it was cut short there.
        if (
            succeeded
            or self.left_at is not None
            or (stopped_at and not self.is_far_behind(stopped_at))
        ):
            self.leave()
            self._emit(ev.Phase(t=end, name="finish"))

    def count_reads(self, job: m.Job) -> None:
        """With no model and no loader, each job is a batch."""
        self._add_job(job)
        self._settle(self._turns.add_without_model(job.t, job.reads, self._take_loose()))
        self._announce(job.t)

    def _note_thread(self, time: int, thread: tuple[int, str]) -> None:
        if thread != self._thread:
            self._thread = thread
            self._emit(ev.LoopThread(t=time, thread=thread[0], name=thread[1]))

    def _start_loader(self, loader: m.Loader) -> None:
        self._turns.note_wait(loader.start, loader.t, is_input=False)
        self._loader, self._starting, self.has_loader = loader, loader, True
        self._counted = 0
        self._readers.start_loader(loader)
        if not self._ran:
            self._note_thread(loader.t, loader.thread)
        self._announce(loader.t)

    def _end_wait(self, waited: m.Waited) -> None:
        self._has_queue |= waited.queued
        if waited.in_loop or not self._has_queue:
            self._wait = None
            self._turns.note_wait(waited.start, waited.t)
        if waited.serial is None:
            return
        origin = self._readers.deliver()
        if loader := self._starting:
            self._starting, self._entered_at = None, None
            origin = replace(origin, since=loader.start)
            self._emit(ev.LoaderStarted(t=waited.t, start=loader.start))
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
        self._readers.add(job)
        # Where a wait for the script's own readers is not seen, an idle model is taken for it.
        if job.place == "loop" or (
            job.place == "elsewhere" and not (self.has_loader or self._has_queue)
        ):
            self._turns.note_wait(job.start, job.t)

    def _take_loose(self) -> Origin:
        since, self._entered_at = self._entered_at, None
        return replace(self._readers.take_loose(), since=since)

    def _add_pass(self, done: m.Pass) -> None:
        self._ran = True
        tiles = done.tiles
        if done.serial is not None:  # Some were counted before it was known that there is a model.
            tiles, self._counted = max(0, tiles - self._counted), max(0, self._counted - tiles)
        origin = self._take_loose() if tiles or done.model is None else self._readers.latest
        if done.serial is not None and done.serial in self._delivered:
            waited, origin = self._delivered[done.serial]
            self._delivered[done.serial] = waited, replace(origin, since=None)
        elif self.has_loader:
            origin = replace(origin, since=self._first_of_loader())
        self._largest = max(self._largest, tiles)
        self._announce(done.start)
        self._share_out(origin, tiles)
        self._settle(self._turns.add_pass(done.start, done.t, tiles, origin))
        if self.left_at is not None and done.t > self.left_at:
            # The model was still at work on the loader's last batches.
            self._emit(ev.CommandPart(t=done.t, start=self.left_at, name="loop"))
            self.left_at = done.t

    def _first_of_loader(self) -> int | None:
        """When the loader was started, if no turn has begun since. It may give only coordinates."""
        assert self._loader is not None
        return self._loader.start if self._turns.reached <= self._loader.start else None

    def _count_without_model(self) -> None:
        """With no model, a batch is what the loader gave."""
        for waited, origin in self._delivered.values():
            self._share_out(origin, waited.tiles or 0)
            self._settle(self._turns.add_without_model(waited.t, waited.tiles or 0, origin))
            self._counted += waited.tiles or 0
        self._delivered.clear()

    def _share_out(self, origin: Origin, tiles: int) -> None:
        for slide, share in origin.others:
            self._shared[origin.slide, slide] += round(share * tiles)

    def _say_shares(self, now: int) -> None:
        self._said_shares = now
        if shares := [(*slides, tiles) for slides, tiles in self._shared.items() if tiles]:
            self._emit(ev.TilesShared(t=now, shares=shares))
        self._shared.clear()

    def _settle(self, batches: list[ev.Batch]) -> None:
        for batch in batches:
            self._last_turn_ns = batch.t - batch.start
            self._emit(batch)

    def _announce(self, time: int) -> None:
        loader, model = self._loader, self._model if self._ran else None
        queued = len(loader.workers) * loader.prefetch if loader else 0
        engine = Engine(
            model=model.name if model else NAMED_STAGE if self._ran else UNSEEN,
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
            dense_share=model.dense_share if model else None,
            tf32=model.tf32 if model else None,
        )
        if engine != self._engine:
            self._engine, gpu = engine, model.gpu if model else None
            self._emit(ev.EngineReady(t=time, engine=engine, gpu=gpu))
