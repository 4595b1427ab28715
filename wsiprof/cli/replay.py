"""`wsiprof replay`."""

from pathlib import Path

from wsiprof.cli.terminal import require_terminal
from wsiprof.session import Follower


def run_replay(path: Path, theme: str | None) -> int:
    follower = Follower(path)
    require_terminal("replay", "report")
    from wsiprof.tui.app import view

    view(follower, theme)
    return 0
