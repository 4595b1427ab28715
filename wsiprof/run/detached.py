"""A recorder in a session of its own, which goes on if the viewer or its terminal goes away."""

import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from wsiprof import children
from wsiprof.errors import InputError, RunError
from wsiprof.events.facts import Run
from wsiprof.run.recorder import EXIT_CODES, Recorder

_CLAIMED = b"claimed\n"


class DetachedRecording:
    """Returns once the session file exists, or raises `InputError` if it cannot be made."""

    def __init__(self, run: Run, out: Path) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the recording)
        self._process = children.spawn(
            "wsiprof.run.detached",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        with self._process.stdin as request:
            request.write(msgspec.json.encode((run, str(out))))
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
        if self._process.poll() not in (1, 2):
            return None
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else None

    def stop(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        """The exit code for the run. Raises the recorder's own error, if it had one."""
        code = self._process.wait()
        if error := self.error:
            raise InputError(error) if code == 2 else RunError(error)
        return code if code >= 0 else EXIT_CODES["interrupted"]


def main() -> int:
    run, out = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Run, str])
    try:
        recorder = Recorder(run, Path(out))
        sys.stdout.buffer.write(_CLAIMED)
        sys.stdout.flush()
        return EXIT_CODES[recorder.record().status]
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main())
