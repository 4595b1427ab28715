"""`wsiprof tui` and `run --tui`: start a recording, and follow its session as `replay` would."""

import shlex
import signal
from pathlib import Path

from wsiprof.cli.replay import say_still_recording
from wsiprof.cli.report import print_report
from wsiprof.cli.terminal import require_terminal
from wsiprof.cli.terminal_guard import guarded_terminal
from wsiprof.errors import InputError
from wsiprof.record.detached import DetachedRecording
from wsiprof.record.preflight import plan_run
from wsiprof.sessions.follower import Follower
from wsiprof.sessions.session import load
from wsiprof.settings import Settings


def run_and_watch(settings: Settings, out: Path | None, theme: str | None) -> int:
    run, out, workset = plan_run(settings, out)
    require_terminal("tui", "record")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return watch_recording(DetachedRecording(run, out, workset=workset), out, theme)


def watch_recording(
    recording: DetachedRecording, out: Path, theme: str | None, stderr: bool = False
) -> int:
    try:
        from wsiprof.tui.app import view

        follower = Follower(out)
    except InputError:  # The engine has already refused the input, and the file is gone.
        return recording.wait()
    except KeyboardInterrupt:
        recording.stop()
        return recording.wait()

    replay = shlex.join(["wsiprof", "replay", str(out)])
    try:
        with guarded_terminal(f"The viewer was killed, which ends no run. Watch with `{replay}`."):
            stop = view([follower], theme, recording)
    except KeyboardInterrupt:  # Before the screen had taken the signals over.
        stop = True
    if recording.running and not stop and follower.catch_up().end is None:
        say_still_recording(follower)
        return 0
    if stop:
        recording.stop()
    code = recording.wait()
    print_report(load(out), stderr)
    return code
