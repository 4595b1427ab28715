"""`wsiprof run`: profile somebody's own command."""

import os
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wsiprof.cli.report import print_report
from wsiprof.cli.terminal import require_terminal
from wsiprof.cli.tui import watch_recording
from wsiprof.errors import InputError
from wsiprof.record.detached import DetachedRecording
from wsiprof.record.preflight import plan_watch
from wsiprof.record.script.recording import ScriptRecording
from wsiprof.sessions.session import load
from wsiprof.system import children
from wsiprof.units import printable


def run_command(
    argv: Sequence[str],
    out: Path | None,
    *,
    tui: bool,
    stacks: bool,
    force: bool,
    theme: str | None,
    keep_detail: bool = False,
    apply: Sequence[str] = (),
) -> int:
    run, out = plan_watch(
        argv, out, stacks=stacks, force=force, logged=tui, keep_detail=keep_detail, apply=apply
    )
    if tui:
        require_terminal("run --tui", "run")
        return watch_recording(DetachedRecording(run, out, argv), out, theme, stderr=True)
    outcome = ScriptRecording(
        run, out, argv, children.original_environment(), logged=False
    ).record()
    # The terminal may have hung up, or the command removed the session, and its code still counts.
    with suppress(OSError, InputError):
        if outcome.error:
            print(f"wsiprof: {printable(outcome.error)}", file=sys.stderr)
        else:
            print(file=sys.stderr)
            print_report(load(out), stderr=True)
    return _end_as(outcome.code)


def _end_as(code: int) -> int:
    """A command that a signal ended must look so to whoever started us."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no other action to be reset from.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code
