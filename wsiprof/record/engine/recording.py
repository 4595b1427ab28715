"""A run of our engine from start to end: claim the session, ready the slides, and record."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from wsiprof.analysis.report.notices import opening_lines
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import End, Event, Notice, Phase, RunClock
from wsiprof.events.facts import Run
from wsiprof.probes import page_cache
from wsiprof.record.engine.source import EngineSource
from wsiprof.record.engine.staging import staged
from wsiprof.record.launch import LaunchMember
from wsiprof.record.recorder import EXIT_CODES, Recorder, Watch, follow
from wsiprof.record.stop_requests import StopRequests
from wsiprof.record.workset import Workset
from wsiprof.store.journal import Journal
from wsiprof.system.children import STOP_SIGNALS, handling_signals
from wsiprof.units import size

_OUTCOMES = {"complete": "went on to its end", "failed": "failed", "interrupted": "was interrupted"}


class EngineRecording:
    """Claims the path at once. `record` then runs the engine, passing each event to `watch`."""

    def __init__(self, run: Run, out: Path, workset: Workset) -> None:
        self._workset = workset
        self._run = run = msgspec.structs.replace(run, recorder_pid=os.getpid())
        self._clock = RunClock(run.monotonic_origin_ns)
        self._stops = StopRequests()
        with ExitStack() as stack:
            # From before the path is claimed, so that no signal can strand a file set aside.
            stack.enter_context(handling_signals(STOP_SIGNALS, self._stops.note))
            self._journal = stack.enter_context(closing(Journal(out, run, workset.settings.force)))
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
                    source = EngineSource(
                        self._run, self._workset, paths, self._clock, launch.observe, self._stops
                    )
                    stack.enter_context(closing(source))
                    recorder = Recorder(journal, self._run, source.pids, watch)
                    recorder.write(self._early_events)
                    end = self._follow(source, recorder)
                    recorder.write(launch.closing_notices(end.t))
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

    def _follow(self, source: EngineSource, recorder: Recorder) -> End:
        def write(events: list[Event]) -> None:
            recorder.write(events)
            if source.began:  # From here on, a file that the session replaces is given up.
                self._journal.accept()

        return follow(source, recorder.sample, write)

    def _join_launch(self) -> LaunchMember:
        try:
            return LaunchMember(self._workset)
        except (InputError, RunError):
            self._journal.discard()
            raise

    def _ready_slides(self, stack: ExitStack) -> list[str]:
        """Stage them and set the page cache, if that was asked for. Returns the paths to read."""
        run, clock, early = self._run, self._clock, self._early_events
        folder, policy = self._workset.settings.stage, self._workset.settings.cache_policy
        if folder is None and policy not in ("warm", "drop"):
            return run.slide_paths
        early.append(Phase(t=clock.now(), name="staging"))
        try:
            paths, copy = stack.enter_context(
                staged(run.slide_paths, folder, lambda: self._stops.count)
            )
        except (InputError, KeyboardInterrupt):
            self._journal.discard()
            raise
        words = [f"{size(copy.bytes)} were staged in {copy.seconds:.1f} s" if copy else None]
        for path in filter(os.path.exists, paths):
            if policy == "drop":
                words.append(page_cache.drop(path))
            elif policy == "warm" and not self._stops.count:
                page_cache.warm(path)
        early += [Notice(t=clock.now(), message=word) for word in dict.fromkeys(words) if word]
        early.append(Phase(t=clock.now(), name="startup"))
        return paths
