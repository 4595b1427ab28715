"""`wsiprof tui` and `run --tui`: start a recording, and follow its session as `replay` would."""

from pathlib import Path

from wsiprof.cli.replay import say_still_recording
from wsiprof.cli.report import print_report
from wsiprof.cli.terminal import require_terminal
from wsiprof.config import Settings
from wsiprof.errors import InputError
from wsiprof.run.detached import DetachedRecording
from wsiprof.run.preflight import plan_run
from wsiprof.session import Follower, load


def run_and_watch(settings: Settings, out: Path | None, theme: str | None) -> int:
    run, out = plan_run(settings, out)
    require_terminal("tui", "record")
    return watch_recording(DetachedRecording(run, out), out, theme)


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

    stop = view([follower], theme, recording)
    if recording.running and not stop and follower.catch_up().end is None:
        say_still_recording(follower)
        return 0
    if stop:
        recording.stop()
    code = recording.wait()
    print_report(load(out), stderr)
    return code
