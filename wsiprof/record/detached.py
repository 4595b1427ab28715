"""A recorder in a session of its own, which goes on if the viewer or its terminal goes away."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from wsiprof.errors import InputError, RunError
from wsiprof.events.facts import Run
from wsiprof.record.attach.recording import AttachedRecording
from wsiprof.record.engine.recording import EngineRecording
from wsiprof.record.recorder import EXIT_CODES
from wsiprof.record.script.recording import ScriptRecording
from wsiprof.record.workset import Workset
from wsiprof.system import children, shortages
from wsiprof.units import printable

_GAVE_UP = "gave up: "
_CLAIMED = b"claimed\n"


class DetachedRecording:
    """Returns once the session file exists, or raises the reason that it cannot be made."""

    def __init__(
        self, run: Run, out: Path, argv: Sequence[str] = (), workset: Workset | None = None
    ) -> None:
        self._watched = not (run.origin.own_loop or run.attached)
        # In memory, since what it has to say may be that the disk is full.
        self._errors = os.fdopen(os.memfd_create("wsiprof-errors"), "w+b")
        self._process = children.spawn(
            "wsiprof.record.detached",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        try:
            self._begin(run, out, argv, workset)
        except KeyboardInterrupt:
            self._process.terminate()
            self._process.wait()
            raise

    def _begin(self, run: Run, out: Path, argv: Sequence[str], workset: Workset | None) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError), self._process.stdin as request:
            environment = list(children.original_environment().items())
            request.write(
                msgspec.json.encode(
                    (run, str(out), [*map(os.fsencode, argv)], environment, workset)
                )
            )
        with self._process.stdout as reply:
            if reply.readline() != _CLAIMED:
                self.wait()
                raise RunError("the recorder ended before it began the session")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def error(self) -> str | None:
        """Why the recorder gave up, if it has."""
        if self.running:
            return None
        self._errors.seek(0)
        printed = self._errors.read().decode(errors="replace").strip()
        if _GAVE_UP not in printed and shortages.lacks_threads(printed):
            return shortages.out_of_processes()
        if _GAVE_UP not in printed and "Traceback" not in printed:
            return None
        return printed.splitlines()[-1].removeprefix(_GAVE_UP)

    def stop(self) -> None:
        if not self._watched:
            self._process.terminate()
        elif self.running:  # As Ctrl-C would, had the command the terminal.
            os.killpg(self._process.pid, signal.SIGINT)

    def wait(self) -> int:
        """The exit code for the run. Raises the recorder's own error, if it had one."""
        code = self._process.wait()
        if error := self.error:
            raise RunError(error, code if code >= 0 else 1)
        return code if code >= 0 else EXIT_CODES["interrupted"]


def _claimed() -> None:
    with suppress(BrokenPipeError):  # The viewer has gone, which never ends a run.
        os.write(sys.stdout.fileno(), _CLAIMED)


def main() -> int:
    request = tuple[Run, str, list[bytes], list[tuple[bytes, bytes]], Workset | None]
    run, out, argv, environment, workset = msgspec.json.decode(
        sys.stdin.buffer.read(), type=request
    )
    try:
        if workset:
            recorder = EngineRecording(run, Path(out), workset)
            _claimed()
            return EXIT_CODES[recorder.record().status]
        if run.attached:
            children.die_with_parent()  # Nobody would know that it still samples the job.
            sampler = AttachedRecording(run, Path(out))
            _claimed()
            sampler.record()
            return 0
        watcher = ScriptRecording(
            run, Path(out), [*map(os.fsdecode, argv)], dict(environment), logged=True
        )
        _claimed()
        code, error = watcher.record()
        code = code if code >= 0 else 128 - code
        if error:
            raise RunError(error, code)
        return code
    except (InputError, RunError) as error:
        print(_GAVE_UP + printable(str(error)), file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
