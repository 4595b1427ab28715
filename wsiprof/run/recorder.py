"""The session's only writer. It merges the engine's events with its own samples."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from wsiprof import children
from wsiprof.children import STOP_SIGNALS
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import Emit, End, Event, Notice, Output, Phase, RunClock, SlideOpened, codec
from wsiprof.events.facts import Run
from wsiprof.probes import page_cache
from wsiprof.run.engine_process import EngineProcess
from wsiprof.run.scribe import Scribe
from wsiprof.run.staging import staged
from wsiprof.store.journal import Journal
from wsiprof.units import size

EXIT_CODES = {"complete": 0, "failed": 1, "interrupted": 130}
# Time to end the batch in hand and save finished slides. Slurm allows 30 s by default.
_STOP_GRACE_SECONDS = 10.0
_MAX_OUTPUT_LINES = 500
_MAX_OUTPUT_CHARACTERS = 500


class Recorder:
    """Claims the path at once. `record` then runs the engine, passing each event to `watch`."""

    def __init__(self, run: Run, out: Path) -> None:
        self._run = run = msgspec.structs.replace(run, recorder_pid=os.getpid())
        self._clock = RunClock(run.monotonic_origin_ns)
        self._journal = Journal(out, run, run.settings["force"])
        self._stop_requests = 0
        self._kill_at: float | None = None
        self._engine_end: End | None = None
        self._early_events: list[Event] = []
        self._output_lines = 0
        self._last_output = ""

    def record(self, watch: Emit = lambda event: None) -> End:
        """Raises `InputError`, leaving no trace, if the engine refuses the input."""
        journal = self._journal
        with closing(journal), handling_signals(STOP_SIGNALS, self._request_stop):
            try:
                with ExitStack() as stack:
                    readied = self._ready_slides(stack)
                    engine = stack.enter_context(closing(EngineProcess(readied, self._clock)))
                    scribe = Scribe(journal, self._run, engine.pid, watch)
                    scribe.write(self._early_events)
                    self._follow(engine, scribe)
                end = self._ending(engine)
                if end.rejected:
                    journal.discard()
                    raise InputError(end.message)
                if journal.displaces_a_file and end.status != "complete":
                    journal.discard()
                    reason = end.message or "interrupted before the first batch"
                    raise RunError(
                        f"{reason}; {journal.path} was kept as it was", EXIT_CODES[end.status]
                    )
                journal.accept()
                scribe.finish(end)
            except OSError as error:
                raise RunError(
                    f"cannot write {journal.path}: {first_line(error)}; it holds the run so far"
                ) from None
        return end

    def _ready_slides(self, stack: ExitStack) -> Run:
        """Stage them and set the page cache, if that was asked for."""
        run, clock, early = self._run, self._clock, self._early_events
        folder, policy = run.settings.get("stage"), run.settings.get("cache_policy")
        if folder is None and policy not in ("warm", "drop"):
            return run
        early.append(Phase(t=clock.now(), name="staging"))
        try:
            paths, copy = stack.enter_context(
                staged(run.slide_paths, folder, lambda: self._stop_requests)
            )
        except (InputError, KeyboardInterrupt):
            self._journal.discard()
            raise
        words = [f"{size(copy.bytes)} were staged in {copy.seconds:.1f} s" if copy else None]
        for path in paths:
            if policy == "drop":
                words.append(page_cache.drop(path))
            elif policy == "warm" and not self._stop_requests:
                page_cache.warm(path)
        early += [Notice(t=clock.now(), message=word) for word in dict.fromkeys(words) if word]
        early.append(Phase(t=clock.now(), name="startup"))
        return msgspec.structs.replace(run, slide_paths=paths)

    def _request_stop(self, *_: object) -> None:
        self._stop_requests += 1

    def _follow(self, engine: EngineProcess, scribe: Scribe) -> None:
        while True:
            ended = engine.exit_code is not None
            samples = scribe.sample(last=ended)
            scribe.write([*self._events(engine), *self._output(engine), *samples])
            if ended:
                return
            self._stop_if_asked(engine)
            scribe.pause()

    def _events(self, engine: EngineProcess) -> Iterator[Event]:
        for event in map(codec.decode, engine.events.lines()):
            if isinstance(event, End):
                self._engine_end = event
            elif event:
                if isinstance(event, Phase) and event.name == "steady":
                    self._journal.accept()
                elif isinstance(event, SlideOpened):  # The engine may have read a staged copy.
                    facts = msgspec.structs.replace(
                        event.facts, path=self._run.slide_paths[event.slide]
                    )
                    event = msgspec.structs.replace(event, facts=facts)
                yield event

    def _output(self, engine: EngineProcess) -> Iterator[Event]:
        for line in engine.output.lines():
            if text := line.decode(errors="replace").rstrip()[:_MAX_OUTPUT_CHARACTERS]:
                self._last_output = text
                self._output_lines += 1
                if self._output_lines <= _MAX_OUTPUT_LINES:
                    yield Output(t=self._clock.now(), text=text)

    def _stop_if_asked(self, engine: EngineProcess) -> None:
        if self._stop_requests and self._kill_at is None:
            engine.ask_to_stop()
            self._kill_at = time.monotonic() + _STOP_GRACE_SECONDS
        elif self._kill_at and (self._stop_requests > 1 or time.monotonic() > self._kill_at):
            engine.kill()

    def _ending(self, engine: EngineProcess) -> End:
        now, code = self._clock.now(), engine.exit_code or 0
        if self._engine_end:
            return msgspec.structs.replace(self._engine_end, t=now)
        if self._stop_requests or -code in STOP_SIGNALS:
            return End(t=now, status="interrupted")
        last_words = f" after printing: {self._last_output}" if self._last_output else ""
        message = f"the engine {children.describe_exit(code)}{last_words}"
        return End(t=now, status="failed", message=message)


@contextmanager
def handling_signals(
    signals: tuple[signal.Signals, ...], handler: Callable[..., None]
) -> Iterator[None]:
    # Under nohup a hang-up is ignored, and must stay so.
    wanted = [s for s in signals if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
