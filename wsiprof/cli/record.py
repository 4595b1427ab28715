"""`wsiprof record`: a progress bar, alerts as lines, then the report."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from rich import progress as bars

from wsiprof import events as ev
from wsiprof.analysis.metrics.progress import PHASE_NAMES, run_progress, slides_given
from wsiprof.analysis.report import notices
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.cli.report import print_report
from wsiprof.cli.terminal import console
from wsiprof.errors import InputError, RunError
from wsiprof.record.engine.recording import EngineRecording
from wsiprof.record.preflight import plan_run
from wsiprof.record.recorder import EXIT_CODES
from wsiprof.record.siblings import outlast_siblings
from wsiprof.sessions.session import load
from wsiprof.settings import Settings
from wsiprof.units import SECOND, clock, count, number, percent, printable

_LOG_EVERY_NS = 5 * SECOND


def run_headless(settings: Settings, out: Path | None) -> int:
    run, out, workset = plan_run(settings, out)
    try:
        recorder = EngineRecording(run, out, workset)
        with _Commentary() as commentary:
            end = recorder.record(commentary.watch)
        with suppress(OSError):  # The terminal may have hung up.
            print_report(load(out))
        if end.status == "failed":
            raise RunError(end.message)
    except (InputError, RunError):
        outlast_siblings(run, out)
        raise
    return EXIT_CODES[end.status]


class _Commentary:
    """What goes to stderr during the run."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=24),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task(PHASE_NAMES["startup"], total=None, detail="")
        self._open_stalls: dict[int, int] = {}
        self._stalls_closed: Counter[int] = Counter()
        self._held: list[str] = []
        self._steady = False
        self._overview_line_due: dict[int, int] = {}

    def __enter__(self) -> "_Commentary":
        if not self._bar.disable:
            self._bar.start()
            self._console.show_cursor()  # After SIGKILL nobody could bring it back.
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with suppress(OSError):
                self._bar.stop()

    def watch(self, event: ev.Event, timeline: Timeline) -> None:
        match event:
            case ev.Phase():
                self._steady |= event.name == "steady"
                phases = [lane.phases[-1].name for lane in timeline.lanes.values()]
                name = "steady" if "steady" in phases else event.name
                self._bar.update(self._task, description=PHASE_NAMES[name], detail="")
            case ev.OverviewProgress():
                self._show_overview(event, timeline)
            case ev.SystemSample() if self._steady and not self._bar.disable:
                self._show_progress(timeline)
            case ev.TilesFailed():
                if len(timeline.failed_tiles[event.lane, event.slide]) > len(event.coords):
                    return  # The report counts those after a slide's first.
            case ev.Output():
                self._held.append(event.text)
        if message := notices.describe(event):
            self._held.append(f"notice: {message}")
        if isinstance(event, ev.SystemSample | ev.End):
            for lane in timeline.lanes.values():
                self._note_stalls(lane)
        # Until the input is accepted, lines are held back: a refusal should stand alone.
        if self._held and (self._steady or isinstance(event, ev.End)):
            with suppress(OSError):
                for line in self._held:
                    self._console.print(printable(line), soft_wrap=True)
            self._held.clear()

    def _show_overview(self, event: ev.OverviewProgress, timeline: Timeline) -> None:
        name = printable(Path(timeline.head.slide_paths[event.slide]).name)
        detail = f"the overview of {name} is {percent(event.fraction)} built"
        if not self._bar.disable:
            if not self._steady:
                self._bar.update(self._task, total=1, completed=event.fraction, detail=detail)
        elif event.t >= self._overview_line_due.setdefault(event.slide, event.t + _LOG_EVERY_NS):
            self._overview_line_due[event.slide] = event.t + _LOG_EVERY_NS
            with suppress(OSError):
                self._console.print(detail, soft_wrap=True)

    def _show_progress(self, timeline: Timeline) -> None:
        done = run_progress(timeline, timeline.now)
        rate, left = number(done.mean_rate), clock(done.seconds_left)
        detail = f"{count(done.tiles)} tiles  {rate} tiles/s  ETA {left}"
        if (slides := slides_given(timeline)) > 1:
            begun = sum(len(lane.tallies.by_slide) for lane in timeline.lanes.values())
            detail = f"slide {begun:,}/{slides:,}  {detail}"
        lanes = timeline.lanes.values()
        if slow := next(filter(None, (lane.overview_at(timeline.now) for lane in lanes)), None):
            detail += f"  next overview {percent(slow.fraction)}"
        self._bar.update(self._task, total=1, completed=done.fraction or 0, detail=detail)

    def _note_stalls(self, lane: Lane) -> None:
        for stall in lane.detector.stalls[self._stalls_closed[lane.number] :]:
            at = clock(stall.start / SECOND)
            if len(lane.timeline.lanes) > 1:
                at += f" lane {lane.number}"
            if stall.end is not None:
                self._stalls_closed[lane.number] += 1
                seconds = (stall.end - stall.start) / SECOND
                self._held.append(f"{at} stall ended after {seconds:.1f} s: {stall.symptom}")
            elif self._open_stalls.get(lane.number) != stall.noticed:
                self._open_stalls[lane.number] = stall.noticed
                self._held.append(f"{at} STALL: {stall.symptom}")
