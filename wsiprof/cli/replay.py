"""`wsiprof replay`."""

import shlex
import socket
import sys
from pathlib import Path

from wsiprof.cli.terminal import require_terminal
from wsiprof.session import Follower
from wsiprof.units import printable


def run_replay(path: Path, theme: str | None) -> int:
    follower = Follower(path)
    require_terminal("replay", "report")
    from wsiprof.tui.app import view

    view(follower, theme)
    if follower.timeline.status == "running":
        say_still_recording(follower)
    return 0


def say_still_recording(follower: Follower) -> None:
    run = follower.timeline.head
    replay = shlex.join(["wsiprof", "replay", str(follower.path)])
    where = "" if run.machine.host == socket.gethostname() else f" on {run.machine.host}"
    stop = f"`kill {run.recorder_pid}`{where}"
    print(printable(f"Still recording. Watch with `{replay}`; stop with {stop}."), file=sys.stderr)
