"""Python stacks from py-spy, which reads another process's memory and never pauses it.

Each py-spy is a short process of its own that is polled, so a slow one holds up no sample.
"""

import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsiprof.errors import first_line
from wsiprof.events import Event, RunClock, StackDump
from wsiprof.hooks.shared.ptrace import allow_stack_dumps
from wsiprof.probes.py_spy_output import Role, parse_dump, parse_samples

SAMPLES_PER_SECOND = 20
# py-spy writes only when it ends. The first spans are short, so that the view fills early.
_SPAN_SECONDS = (1, 2, 3, 5)
_MAX_DUMPED_PROCESSES = 17
_DUMP_TIMEOUT_SECONDS = 10
_DUMP_TRIES = 4
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def find_py_spy() -> str | None:
    """The one installed beside wsiprof, whose folder is often not on the PATH."""
    beside = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    return shutil.which("py-spy", path=os.pathsep.join([*beside, os.environ.get("PATH", "")]))


def explain_failure(printed: str, yama: Path = _YAMA) -> str:
    if not re.search("permission denied|not permitted", printed, re.IGNORECASE):
        return f"py-spy failed: {first_line(RuntimeError(printed)).removeprefix('Error: ')}"
    scope = 0
    with suppress(OSError, ValueError):
        scope = int(yama.read_text())
    if scope > 1:
        return f"ptrace is denied; kernel.yama.ptrace_scope is {scope}, and 1 would allow it"
    return (
        "ptrace is denied; the SYS_PTRACE capability would allow it, as with Docker's"
        " --cap-add SYS_PTRACE or Kubernetes' securityContext.capabilities.add"
    )


class _Call:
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

    def finish(self) -> tuple[str, str]:
        """End it if need be, and return its result and its errors."""
        self.process.kill()
        self.process.wait()
        texts = []
        for fd in (self._result, self._errors):
            texts.append(os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace"))
            os.close(fd)
        return texts[0], texts[1]


class _Dump(NamedTuple):
    call: _Call
    asked: int
    role: Role
    tries: int = 1


class StackProbe:
    """`roles` is the sampler's own table of the run's processes, which it keeps up."""

    def __init__(self, clock: RunClock, roles: Mapping[int, Role]) -> None:
        self._clock = clock
        self._roles = roles
        self._program = find_py_spy()
        self._dumps: list[_Dump] = []
        self._span: tuple[_Call, int, dict[int, Role]] | None = None
        self._spans_begun = 0
        self._worked = False
        self.reason: str | None = None

    def _call(self, verb: str, pid: int, *options: str) -> _Call | None:
        if self._program is None:
            self.reason = self.reason or "py-spy is not installed; run `pip install py-spy`"
            return None
        try:
            return _Call(self._program, verb, pid, *options)
        except OSError as error:
            self.reason = f"py-spy cannot be started: {first_line(error)}"
            return None

    def dump(self, lane: int, suspects: tuple[int, ...] = ()) -> None:
        """Begin dumps of a lane's loop and workers. With too many, `suspects` go first."""
        chosen = [(pid, role) for pid, role in self._roles.items() if role.lane == lane]
        chosen.sort(key=lambda item: (item[1].worker is not None, item[1].worker not in suspects))
        for pid, role in chosen[:_MAX_DUMPED_PROCESSES]:
            if call := self._call("dump", pid, "--json"):
                self._dumps.append(_Dump(call, self._clock.now(), role))

    def keep_sampling(self, root: int) -> None:
        if self._span is None:
            seconds = _SPAN_SECONDS[min(self._spans_begun, len(_SPAN_SECONDS) - 1)]
            self._spans_begun += 1
            options = ["--idle", "--threads", "--subprocesses", "--function", "--format", "raw"]
            options += ["--rate", str(SAMPLES_PER_SECOND), "--duration", str(seconds)]
            if call := self._call("record", root, *options):
                self._span = call, self._clock.now(), dict(self._roles)

    def stop_sampling(self) -> None:
        if self._span:
            self._span[0].process.send_signal(signal.SIGINT)

    def collect(self, force: bool = False) -> list[Event]:
        events: list[Event] = []
        for dump in list(self._dumps):
            overdue = time.monotonic() - dump.call.began > _DUMP_TIMEOUT_SECONDS
            if force or overdue or dump.call.process.poll() is not None:
                self._dumps.remove(dump)
                events += self._finish_dump(dump, force or overdue or dump.tries == _DUMP_TRIES)
        if self._span:
            call, start, roles = self._span
            roles.update(self._roles)
            if force or call.process.poll() is not None:
                self._span = None
                events += parse_samples(self._outcome(call), roles, start, self._clock.now())
        return events

    def _finish_dump(self, dump: _Dump, last_try: bool) -> list[Event]:
        pid = dump.call.pid
        if threads := parse_dump(self._outcome(dump.call, last_try)):
            return [StackDump(t=dump.asked, pid=pid, threads=threads, **dump.role._asdict())]
        # A running process can change its stack while that is being read.
        if not last_try and _is_alive(pid) and (call := self._call("dump", pid, "--json")):
            self._dumps.append(dump._replace(call=call, tries=dump.tries + 1))
        return []

    def close(self, patience: float = 1.0) -> list[Event]:
        self.stop_sampling()
        deadline = time.monotonic() + patience
        for call in [dump.call for dump in self._dumps] + ([self._span[0]] if self._span else []):
            with suppress(subprocess.TimeoutExpired):
                call.process.wait(max(0, deadline - time.monotonic()))
        return self.collect(force=True)

    def _outcome(self, call: _Call, last_try: bool = True) -> str:
        result, errors = call.finish()
        self._worked |= bool(result)
        if errors and not self._worked:
            reason = explain_failure(errors)
            if reason.startswith("ptrace is denied"):
                self.reason, self._program = reason, None
            elif last_try and _is_alive(call.pid):
                self.reason = reason
        return result


def why_no_stacks() -> str | None:
    """Try a dump of this process, which lets py-spy in as the run's processes do."""
    allow_stack_dumps(os.getpid())
    probe = StackProbe(RunClock(), {os.getpid(): Role(0)})
    for _ in range(_DUMP_TRIES):
        probe.dump(0)
        if probe.close(_DUMP_TIMEOUT_SECONDS):
            return None
    return probe.reason or "py-spy gave no stack"


def _is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}/exe").exists()
