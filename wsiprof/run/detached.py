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
from wsiprof.units import printable

_GAVE_UP = "gave up: "
_CLAIMED = b"claimed\n"


class DetachedRecording:
    """Returns once the session file exists, or raises the reason that it cannot be made."""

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
        if self.running:
            return None
        self._errors.seek(0)
        printed = self._errors.read().decode(errors="replace").strip()
        if _GAVE_UP not in printed and "Traceback" not in printed:
            return None
        return printed.splitlines()[-1].removeprefix(_GAVE_UP)

    def stop(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        """The exit code for the run. Raises the recorder's own error, if it had one."""
        code = self._process.wait()
        if error := self.error:
            raise RunError(error, code)
        return code if code >= 0 else EXIT_CODES["interrupted"]


def main() -> int:
    run, out = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Run, str])
    try:
        recorder = Recorder(run, Path(out))
        sys.stdout.buffer.write(_CLAIMED)
        sys.stdout.flush()
        return EXIT_CODES[recorder.record().status]
    except (InputError, RunError) as error:
        print(_GAVE_UP + printable(str(error)), file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
