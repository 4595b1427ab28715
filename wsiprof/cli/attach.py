"""`wsiprof attach`: profile a job that is already running."""

import shlex
from contextlib import suppress
from pathlib import Path

from rich.prompt import Prompt
from rich.table import Table

from wsiprof import events as ev
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.cli.report import print_report, print_verdict
from wsiprof.cli.terminal import console, has_terminal, print_table, require_terminal
from wsiprof.cli.tui import watch_recording
from wsiprof.errors import InputError
from wsiprof.probes.job_family import likely_jobs
from wsiprof.record.attach.recording import AttachedRecording
from wsiprof.record.detached import DetachedRecording
from wsiprof.record.preflight import plan_attach, require_linux
from wsiprof.sessions.session import load
from wsiprof.units import SECOND, clock, printable

# The first verdict comes once this much has been sampled, or else at the later time.
_ENOUGH_NS, _FIRST_VERDICT_NS = 5 * SECOND, 8 * SECOND
_VERDICT_EVERY_NS = 10 * SECOND


def run_attach(
    pid: int | None,
    out: Path | None,
    *,
    tui: bool,
    duration: float | None,
    force: bool,
    theme: str | None,
) -> int:
    require_linux()
    if tui:
        require_terminal("attach --tui", "attach")
    if pid is None and (pid := _pick()) is None:
        return 0
    run, out = plan_attach(pid, out, duration=duration, force=force)
    if tui:
        return watch_recording(DetachedRecording(run, out), out, theme)
    recording, commentary = AttachedRecording(run, out), _Commentary(duration)
    until = "" if duration else " Ctrl-C stops the sampling, and the job goes on."
    commentary.say(f"Sampling process {run.attached}.{until}")
    recording.record(commentary.watch)
    with suppress(OSError):  # The terminal may have hung up.
        print_report(load(out))
    return 0


def _pick() -> int | None:
    """With no terminal to ask in, the jobs are only listed."""
    if not (jobs := likely_jobs()):
        raise InputError(
            "none of your processes here has loaded torch or a slide library; give a pid, or come"
            " to the job's machine or container first"
        )
    out, asks = console(), has_terminal()
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in (*(["#"] if asks else []), "PID", "running", "workers"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("command", overflow="fold")
    for number, job in enumerate(jobs, 1):
        cells = job.pid, clock(job.seconds), job.workers, printable(shlex.join(job.command))
        table.add_row(*map(str, (number, *cells) if asks else cells))
    print_table(out, table)
    if not asks:
        return None
    choices = {str(each): job.pid for n, job in enumerate(jobs, 1) for each in (job.pid, n)}
    try:
        answer = Prompt.ask(
            "Attach to # (q quits)", choices=[*choices, "q"], default="1", show_choices=False
        )
    except EOFError:
        return None
    return choices.get(answer)


class _Commentary:
    """On stderr: notices, stalls, and the verdict whenever its cause has changed."""

    def __init__(self, duration: float | None) -> None:
        self._console = console(stderr=True)
        is_brief = duration is not None and duration * SECOND < _VERDICT_EVERY_NS
        self._due = float("inf") if is_brief else _FIRST_VERDICT_NS  # The report will be as soon.
        self._cause: str | None = None
        self._stalls: set[tuple[int, int]] = set()

    def say(self, line: str) -> None:
        with suppress(OSError):
            self._console.print(printable(line), soft_wrap=True)

    def watch(self, event: ev.Event, timeline: Timeline) -> None:
        if message := notices.describe(event):
            self.say(f"notice: {message}")
        if not isinstance(event, ev.SystemSample):
            return
        views = [Snapshot(lane, event.t) for lane in timeline.running_lanes]
        for view in views:
            for stall in view.lane.detector.stalls[-1:]:
                if (key := (view.lane.number, stall.noticed)) not in self._stalls:
                    self._stalls.add(key)
                    self.say(f"{clock(stall.start / SECOND)} STALL: {view.alert(stall).message}")
        sampled = (timeline.command.end or 0) - (timeline.command.start or 0)
        if event.t >= self._due or (self._due == _FIRST_VERDICT_NS and sampled >= _ENOUGH_NS):
            self._due = event.t + _VERDICT_EVERY_NS
            if (verdict := views[0].verdict).cause != self._cause:
                self._cause = verdict.cause
                with suppress(OSError):
                    print_verdict(self._console, verdict, None)
                    self._console.print()
