"""The session's only writer. It merges the engines' events with its own samples."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from wsiprof.analysis.report.notices import opening_lines
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import End, Event, Notice, Phase, RunClock
from wsiprof.events.facts import Run
from wsiprof.probes import page_cache
from wsiprof.record.engine.lanes import Engines
from wsiprof.record.engine.staging import staged
from wsiprof.record.launch import LaunchMember
from wsiprof.record.recorder import Recorder, Watch
from wsiprof.record.workset import Workset
from wsiprof.store.journal import Journal
from wsiprof.system.children import STOP_SIGNALS, heeded
from wsiprof.units import size

EXIT_CODES = {"complete": 0, "failed": 1, "interrupted": 130}
_OUTCOMES = {"complete": "went on to its end", "failed": "failed", "interrupted": "was interrupted"}
# A scheduler signals every process of a job, and launchers, shells and the viewer pass it on.
_ECHO_SECONDS = 5.0


class EngineRecording:
    """Claims the path at once. `record` then runs the engine, passing each event to `watch`."""

    def __init__(self, run: Run, out: Path, workset: Workset) -> None:
        self._workset = workset
        self._run = run = msgspec.structs.replace(run, recorder_pid=os.getpid())
        self._clock = RunClock(run.monotonic_origin_ns)
        self._stop_requests, self._first_request_at = 0, 0.0
        with ExitStack() as stack:
            # From before the path is claimed, so that no signal can strand a file set aside.
            stack.enter_context(handling_signals(STOP_SIGNALS, self._request_stop))
            self._journal = stack.enter_context(closing(Journal(out, run, run.settings["force"])))
            self._claim = stack.pop_all()
        lines = [*opening_lines(run), *workset.notices]
        if earlier := self._journal.earlier_attempt:
            lines.append(f"the session of the attempt before is now {earlier}")
        self._early_events: list[Event] = [Notice(t=0, message=line) for line in lines]

    def record(self, watch: Watch | None = None) -> End:
        """Raises `InputError`, leaving no trace, if the engine refuses the input."""
        journal = self._journal
        claimed, end = journal.path, None
        with self._claim:
            try:
                with ExitStack() as stack:
                    launch = stack.enter_context(closing(self._join_launch()))
                    paths = self._ready_slides(stack)
                    engines = Engines(self._run, self._workset, paths, self._clock, launch.observe)
                    stack.enter_context(closing(engines))
                    recorder = Recorder(journal, self._run, engines.pids, watch)
                    recorder.write(self._early_events)
                    self._follow(engines, recorder)
                    recorder.write(launch.closing_notices(self._clock.now()))
                end = engines.ending()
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
                recorder.finish(end)
            except OSError as error:
                outcome = "was stopped" if end is None else _OUTCOMES[end.status]
                raise RunError(
                    f"cannot write {journal.path}: {first_line(error)}; the run {outcome}, and the"
                    " session holds as much of it as there was room for"
                ) from None
        if journal.path != claimed:
            raise RunError(f"another file took the name {claimed}; the session is {journal.path}")
        return end

    def _join_launch(self) -> LaunchMember:
        try:
            return LaunchMember(self._workset)
        except RunError:
            self._journal.discard()
            raise

    def _ready_slides(self, stack: ExitStack) -> list[str]:
        """Stage them and set the page cache, if that was asked for. Returns the paths to read."""
        run, clock, early = self._run, self._clock, self._early_events
        folder, policy = run.settings.get("stage"), run.settings.get("cache_policy")
        if folder is None and policy not in ("warm", "drop"):
            return run.slide_paths
        early.append(Phase(t=clock.now(), name="staging"))
        try:
            paths, copy = stack.enter_context(
                staged(run.slide_paths, folder, lambda: self._stop_requests)
            )
        except (InputError, KeyboardInterrupt):
            self._journal.discard()
            raise
        words = [f"{size(copy.bytes)} were staged in {copy.seconds:.1f} s" if copy else None]
        for path in filter(os.path.exists, paths):
            if policy == "drop":
                words.append(page_cache.drop(path))
            elif policy == "warm" and not self._stop_requests:
                page_cache.warm(path)
        early += [Notice(t=clock.now(), message=word) for word in dict.fromkeys(words) if word]
        early.append(Phase(t=clock.now(), name="startup"))
        return paths

    def _request_stop(self, number: int, _: object) -> None:
        if not self._stop_requests:
            self._stop_requests, self._first_request_at = 1, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() > self._first_request_at + _ECHO_SECONDS:
            self._stop_requests += 1

    def _follow(self, engines: Engines, recorder: Recorder) -> None:
        while True:
            ended = engines.exited
            samples = recorder.sample(last=ended)
            recorder.write([*engines.events(), *samples])
            if engines.began:
                self._journal.accept()
            if ended:
                return
            if self._stop_requests or engines.refused:
                engines.stop(at_once=self._stop_requests != 1)
            recorder.pause()


@contextmanager
def handling_signals(
    signals: tuple[signal.Signals, ...], handler: Callable[..., None]
) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in heeded(signals)}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
