"""The user's command, started as their shell would have started it but for the hooks."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from wsiprof.errors import InputError, first_line
from wsiprof.hooks import site
from wsiprof.hooks.channel import APPLY_VARIABLE, CHANNEL_VARIABLE
from wsiprof.hooks.shared.ptrace import TRACER_VARIABLE
from wsiprof.record.script.changes import for_hooks
from wsiprof.system.children import STOP_SIGNALS

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
# A signal to a whole job reaches each of its processes within this long.
_SPREAD_SECONDS = 0.05
_WITNESS_SECONDS = 1.0
_WITNESS = """
import os, signal, sys
numbers = [int(number) for number in sys.argv[1:]]
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in numbers:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
while os.read(0, 1):
    os.write(1, bytes(1))
"""


class _Witness:
    """A process that only says which signals it gets.

    Terminals and schedulers signal every process of a job, and the command must not get such a
    signal again from us. Only a second process can tell it from one that was sent to us alone.
    """

    def __init__(self, numbers: list[signal.Signals]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            arguments = (str(int(number)) for number in numbers)
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _WITNESS, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdout is not None
        self._reports = self._process.stdout
        os.set_blocking(self._reports.fileno(), False)

    def signals(self) -> set[int]:
        """On a crowded machine it may not have run yet, so it is asked, and answers with a 0."""
        assert self._process.stdin is not None
        seen = set(self._reports.read() or b"") - {0}
        with suppress(BrokenPipeError), selectors.PollSelector() as answers:
            answers.register(self._reports, selectors.EVENT_READ)
            os.write(self._process.stdin.fileno(), b"?")
            while 0 not in seen and answers.select(_WITNESS_SECONDS):
                seen |= set(self._reports.read() or bytes(1))
        return seen - {0}

    def close(self) -> None:
        self._process.kill()
        with self._process:  # Which closes its pipes and waits for it.
            pass


class Command:
    """It shares our terminal and process group. With a `log`, its output goes there instead."""

    def __init__(
        self,
        argv: Sequence[str],
        given: Mapping[bytes, bytes],
        channel: Path,
        log: BinaryIO | None,
        changes: Sequence[str] = (),
    ) -> None:
        hooks = str(Path(site.__file__).parent)
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        env |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [hooks, env.get("PYTHONPATH")])),
            CHANNEL_VARIABLE: str(channel),
            TRACER_VARIABLE: str(os.getpid()),
        }
        env.pop(APPLY_VARIABLE, None)
        if changes:
            env[APPLY_VARIABLE] = for_hooks(changes)
        # A signal that we were started with ignored must stay so, for the command to inherit.
        numbers = [signal.Signals[name] for name in _RELAYED]
        numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._received: set[int] = set()
        self.interrupted_at: int | None = None
        self._witness = _Witness(numbers)
        self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        self.began_at = time.monotonic_ns()
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                close_fds=False,
                stdin=subprocess.DEVNULL if log else None,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            self.close()
            raise InputError(f"cannot run {argv[0]}: {first_line(error)}") from None
        self.pid = self._process.pid

    def _note(self, number: int, _: object) -> None:
        self._received.add(number)
        if number in STOP_SIGNALS:
            self.interrupted_at = time.monotonic_ns()

    def poll(self) -> int | None:
        """Pass on the signals that were sent to us alone, and return the exit code, if any."""
        if self._received and self._process.poll() is None:
            time.sleep(_SPREAD_SECONDS)
            received, self._received = self._received, set()
            shared = self._witness.signals()
            with suppress(ProcessLookupError):
                for number in received:
                    if number not in shared or os.getpgid(self.pid) != os.getpgrp():
                        self._process.send_signal(number)
        return self._process.poll()

    def wait(self, seconds: float) -> None:
        """Or less, if it ends meanwhile."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def close(self) -> None:
        self._witness.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
