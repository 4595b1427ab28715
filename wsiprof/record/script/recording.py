"""The recorder of a watched command. Whatever goes wrong here, the command goes on."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from wsiprof.errors import InputError, first_line
from wsiprof.events import RunClock
from wsiprof.events.facts import Run
from wsiprof.probes.sampler import TICK_SECONDS
from wsiprof.record.recorder import Recorder, follow
from wsiprof.record.script.command import Command
from wsiprof.record.script.messages import Mailbox
from wsiprof.record.script.source import ScriptSource
from wsiprof.store.format import log_path
from wsiprof.store.journal import Journal
from wsiprof.system import children


class Outcome(NamedTuple):
    """`code` is the command's, negative for a signal. `error` is why recording stopped."""

    code: int
    error: str | None = None


class ScriptRecording:
    """Claims the path and starts the command at once. With `logged`, its output goes to a file."""

    def __init__(
        self, run: Run, out: Path, argv: Sequence[str], env: Mapping[bytes, bytes], logged: bool
    ) -> None:
        self._run = run = msgspec.structs.replace(run, recorder_pid=os.getpid())
        self._clock = RunClock(run.monotonic_origin_ns)
        self._journal = Journal(out, run, run.typed_settings.force)
        self._stack = stack = ExitStack()
        stack.callback(self._journal.close)
        try:
            self._mailbox = stack.enter_context(closing(Mailbox()))
            log = stack.enter_context(log_path(out).open("wb")) if logged else None
            self._command = stack.enter_context(
                closing(Command(argv, env, self._mailbox.path, log, run.typed_settings.apply))
            )
        except (InputError, OSError) as error:
            self._journal.discard()
            stack.close()
            if isinstance(error, InputError):
                raise
            raise InputError(f"cannot write {error.filename}: {first_line(error)}") from None
        self._journal.accept()

    def record(self) -> Outcome:
        with self._stack:
            try:
                return Outcome(self._follow())
            except Exception as error:
                reason = children.describe_error(error)
                self._mailbox.path.unlink(missing_ok=True)  # Which tells the hooks to stop sending.
            while (code := self._command.poll()) is None:
                time.sleep(TICK_SECONDS)
            return Outcome(code, f"the recording stopped early ({reason}); the command went on")

    def _follow(self) -> int:
        log = log_path(self._journal.path) if self._run.typed_settings.logged else None
        source = ScriptSource(
            self._command, self._mailbox, self._clock, log, self._run.typed_settings.apply
        )
        recorder = Recorder(self._journal, self._run, source.pids)
        end = follow(source, recorder.sample, recorder.write)
        recorder.finish(end)
        assert end.exit_code is not None
        return end.exit_code
