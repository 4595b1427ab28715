"""`wsiprof replay`."""

import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from wsiprof.cli.terminal import require_terminal
from wsiprof.cli.terminal_guard import guarded_terminal
from wsiprof.errors import InputError
from wsiprof.sessions.follower import Follower
from wsiprof.sessions.session import load, merge_jobs
from wsiprof.units import printable


def run_replay(paths: Sequence[Path], theme: str | None) -> int:
    if not paths:
        raise InputError("no session was given; run `wsiprof replay SESSION.json`")
    first, *others = merge_jobs([load(path) for path in paths])
    if others:
        raise InputError(
            f"{first.path} and {others[0].path} are not ranks of one job; replay one at a time, or"
            " use `wsiprof compare`"
        )
    followers = [Follower(part.path) for part in first.parts]
    require_terminal("replay", "report")
    from wsiprof.tui.app import view

    with guarded_terminal():
        view(followers, theme)
    for follower in followers:
        if follower.timeline.status == "running":
            say_still_recording(follower)
    return 0


def say_still_recording(follower: Follower) -> None:
    run = follower.timeline.head
    replay = shlex.join(["wsiprof", "replay", str(follower.path)])
    where = "" if run.machine.host == socket.gethostname() else f" on {run.machine.host}"
    stop = f"`kill {run.recorder_pid}`{where}"
    print(printable(f"Still recording. Watch with `{replay}`; stop with {stop}."), file=sys.stderr)
