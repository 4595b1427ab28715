"""Helper processes that never outlive the process that started them.

They are plain subprocesses. Forking is unsafe beside CUDA, and multiprocessing's spawn would
import the user's main script again.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wsiprof.errors import RunError, first_line
from wsiprof.hooks.shared.ptrace import allow_stack_dumps
from wsiprof.system import cgroup, shortages

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PARENT_VARIABLE = "WSIPROF_PARENT"
_PR_SET_PDEATHSIG = 1
#: For helpers that do no linear algebra, where a thread pool would only cost memory and start-up.
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Child(subprocess.Popen[bytes]):
    def __init__(self, command: list[str], **options: Any) -> None:
        self._oom_kills = cgroup.oom_kills()
        super().__init__(command, **options)

    @property
    def ran_out_of_memory(self) -> bool:
        return self.returncode == -signal.SIGKILL and cgroup.oom_kills() != self._oom_kills

    def describe_end(self) -> str:
        """Once it has ended."""
        if self.ran_out_of_memory:
            return f"was killed as {shortages.out_of_memory()}"
        return describe_exit(self.returncode)


def spawn(
    module: str, *arguments: object, env: Mapping[str, str | None] | None = None, **options: Any
) -> Child:
    """Run one of our modules with this interpreter and its import path. None unsets a variable."""
    # The kernel sends the death signal when the parent *thread* ends, so only the main thread
    # may ask for it. Other threads' children end when they find their sockets closed.
    on_main_thread = threading.current_thread() is threading.main_thread()
    environment = {
        **os.environ,
        **(env or {}),
        "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path),
        _PARENT_VARIABLE: str(os.getpid()) if on_main_thread else "",
    }
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    variables = {name: value for name, value in environment.items() if value is not None}
    try:
        return Child(command, env=variables, **{"stdin": subprocess.DEVNULL, **options})
    except BlockingIOError:
        raise RunError(shortages.out_of_processes()) from None


def die_with_parent() -> None:
    """Have the kernel kill this process, even stopped or in native code, when its parent ends."""
    if parent := os.environ.pop(_PARENT_VARIABLE, ""):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != int(parent):
            os._exit(1)


def become_helper() -> None:
    """Leave stopping to the parent: terminals and schedulers signal every process of a job."""
    die_with_parent()
    allow_stack_dumps()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def heeded(signals: Iterable[signal.Signals]) -> list[signal.Signals]:
    """Those that may be given a handler. Under nohup a hang-up is ignored, and must stay so."""
    return [s for s in signals if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]


@contextmanager
def handling_signals(
    signals: Iterable[signal.Signals], handler: Callable[..., object]
) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in heeded(signals)}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def describe_error(error: BaseException) -> str:
    """For one that nobody foresaw, whose kind may say more than its text."""
    return f"{type(error).__name__}: {first_line(error)}"


def original_environment() -> dict[bytes, bytes]:
    """As this process was given it. Python itself adds to it, as with LC_CTYPE in the C locale."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    return {name: value for name, _, value in (e.partition(b"=") for e in entries) if name}
