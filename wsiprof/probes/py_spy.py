"""Running py-spy, which reads another process's memory and never pauses it.

Each py-spy is a short process of its own that is polled, so a slow one holds up no sample.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wsiprof.errors import first_line
from wsiprof.probes.processes import is_alive

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def find_py_spy() -> str | None:
    """The one installed beside wsiprof, whose folder is often not on the PATH."""
    beside = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    return shutil.which("py-spy", path=os.pathsep.join([*beside, os.environ.get("PATH", "")]))


def explain_failure(printed: str, yama: Path = _YAMA) -> str:
    if not re.search("permission denied|not permitted", printed, re.IGNORECASE):
        return f"py-spy failed: {first_line(RuntimeError(printed)).removeprefix('Error: ')}"
    scope = _ptrace_scope(yama)
    if scope > 1:
        return f"ptrace is denied; kernel.yama.ptrace_scope is {scope}, and 1 would allow it"
    return (
        "ptrace is denied; the SYS_PTRACE capability would allow it, as with Docker's"
        " --cap-add SYS_PTRACE or Kubernetes' securityContext.capabilities.add"
    )


def _ptrace_scope(yama: Path) -> int:
    with suppress(OSError, ValueError):
        return int(yama.read_text())
    return 0


def how_to_allow(pid: int, yama: Path = _YAMA) -> str:
    """For a process that we did not start, and were refused."""
    scope = _ptrace_scope(yama)
    if scope > 2:
        return "this machine lets nobody read stacks, so start the job under `wsiprof run`"
    if os.geteuid() == 0:
        inside = f"docker exec -it --privileged CONTAINER wsiprof attach {pid}"
        return f"to read stacks, come in with more rights, as with: {inside}"
    as_root = shlex.join(["sudo", sys.executable, "-m", "wsiprof", "attach", str(pid)])
    for_all = "; or allow it until the next boot: sudo sysctl kernel.yama.ptrace_scope=0"
    return f"to read stacks, run: {as_root}{for_all if scope else ''}"


class PySpyCall:
    """One run of py-spy. It writes to memory files, which cannot fill up as a pipe would."""

    def __init__(self, program: str, verb: str, pid: int, *options: str) -> None:
        self.pid, self.began = pid, time.monotonic()
        self._result, self._errors = os.memfd_create("stacks"), os.memfd_create("errors")
        dumps = verb == "dump"
        output = () if dumps else ("--output", f"/proc/self/fd/{self._result}")
        try:
            self.process = subprocess.Popen(
                [program, verb, "--nonblocking", "--pid", str(pid), *options, *output],
                stdin=subprocess.DEVNULL,
                stdout=self._result if dumps else subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[self._result],
                process_group=0,
            )
        except OSError:
            os.close(self._result)
            os.close(self._errors)
            raise

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    def written_at(self) -> int:
        """When it wrote its result, on the monotonic clock."""
        return time.monotonic_ns() - max(0, time.time_ns() - os.fstat(self._result).st_mtime_ns)

    def finish(self) -> tuple[str, str]:
        """End it if need be, and return its result and its errors."""
        self.process.kill()
        self.process.wait()
        texts = []
        for fd in (self._result, self._errors):
            texts.append(os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace"))
            os.close(fd)
        return texts[0], texts[1]


def wait_for(calls: Iterable[PySpyCall], seconds: float) -> None:
    """Until all have ended, or for that long in all."""
    deadline = time.monotonic() + seconds
    for call in calls:
        with suppress(subprocess.TimeoutExpired):
            call.process.wait(max(0, deadline - time.monotonic()))


class PySpy:
    """`reason` is why there are no stacks, once that is known."""

    def __init__(self) -> None:
        self._program = find_py_spy()
        self._worked = False
        self.reason: str | None = None

    @property
    def is_refused(self) -> bool:
        """Whether no later call can work."""
        return self._program is None

    def start(self, verb: str, pid: int, *options: str) -> PySpyCall | None:
        if self._program is None:
            self.reason = self.reason or "py-spy is not installed; run `pip install py-spy`"
            return None
        try:
            return PySpyCall(self._program, verb, pid, *options)
        except OSError as error:
            self.reason = f"py-spy cannot be started: {first_line(error)}"
            return None

    def outcome(self, call: PySpyCall, last_try: bool = True, is_allowed: bool = True) -> str:
        """A refusal says nothing of other processes unless this one `is_allowed` to be read."""
        result, errors = call.finish()
        self._worked |= bool(result)
        if errors and is_allowed and not self._worked:
            reason = explain_failure(errors)
            if reason.startswith("ptrace is denied"):
                self.reason, self._program = reason, None
            elif last_try and is_alive(call.pid):
                self.reason = reason
        return result
