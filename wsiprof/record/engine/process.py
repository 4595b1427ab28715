"""The engine as the recorder sees it: a process that sends events and may print things."""

import fcntl
import os
import signal
import subprocess
from contextlib import suppress

import msgspec

from wsiprof.events import RunClock
from wsiprof.hooks.shared.ptrace import TRACER_VARIABLE
from wsiprof.protocol import RunRequest
from wsiprof.record.shares import launchers_thread_limit
from wsiprof.system import children
from wsiprof.units import MIB

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "6"}
_MAX_READS = 64


class LinePipe:
    """The reading end of a pipe, as whole lines, never blocking."""

    def __init__(self) -> None:
        self._fd, self.write_fd = os.pipe()
        os.set_blocking(self._fd, False)
        with suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, MIB)
        self._rest = b""

    def fileno(self) -> int:
        return self._fd

    def lines(self) -> list[bytes]:
        chunks = [self._rest]
        with suppress(BlockingIOError):
            while len(chunks) < _MAX_READS and (chunk := os.read(self._fd, MIB)):
                chunks.append(chunk)
        *lines, rest = b"".join(chunks).split(b"\n")
        self._rest = rest[-16 * MIB :]
        return lines

    def close(self) -> None:
        os.close(self._fd)


class EngineProcess:
    """It has a process group of its own, so the terminal's Ctrl-C reaches only the recorder.

    Given a pipe for `results`, it takes no request but waits for trials.
    """

    def __init__(
        self, clock: RunClock, results: LinePipe | None = None, shared_fd: int | None = None
    ) -> None:
        self.events, self.output = LinePipe(), LinePipe()
        extra = [results.write_fd] if results else []
        self._process = children.spawn(
            "wsiprof.engine.trials" if results else "wsiprof.engine",
            *(self.events.write_fd, clock.origin, *extra),
            env={**_QUIET, **launchers_thread_limit(), TRACER_VARIABLE: str(os.getpid())},
            pass_fds=[self.events.write_fd, *extra, *filter(None, [shared_fd])],
            stdin=subprocess.PIPE,
            stdout=self.output.write_fd,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        for fd in (self.events.write_fd, self.output.write_fd, *extra):
            os.close(fd)
        self.pid = self._process.pid

    def assign(self, request: RunRequest) -> None:
        self.send(msgspec.json.encode(request))
        self._close_input()

    def send(self, message: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def _close_input(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def describe_end(self) -> str:
        return self._process.describe_end()

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._close_input()
        self.events.close()
        self.output.close()
