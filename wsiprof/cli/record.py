"""`wsiprof record`: a progress bar, alerts as lines, then the report."""

from contextlib import suppress
from pathlib import Path

from rich import progress as bars

from wsiprof import events as ev
from wsiprof.analysis import messages
from wsiprof.analysis.progress import PHASE_NAMES, progress
from wsiprof.analysis.stalls import Stall, StallDetector
from wsiprof.cli.report import print_report
from wsiprof.cli.terminal import console
from wsiprof.config import Settings
from wsiprof.errors import RunError
from wsiprof.events.facts import Run
from wsiprof.run.preflight import plan_run
from wsiprof.run.recorder import EXIT_CODES, Recorder
from wsiprof.session import load
from wsiprof.units import SECOND, clock, number, printable


def run_headless(settings: Settings, out: Path | None) -> int:
    run, out = plan_run(settings, out)
    recorder = Recorder(run, out)
    with _Commentary(run) as commentary:
        end = recorder.record(commentary.watch)
    with suppress(OSError):  # The terminal may have hung up.
        print_report(load(out))
    if end.status == "failed":
        raise RunError(end.message)
    return EXIT_CODES[end.status]


class _Commentary:
    """What goes to stderr during the run. It keeps no history, so its memory stays flat."""

    def __init__(self, run: Run) -> None:
        self._run = run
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
        self._detector = StallDetector()
        self._stall: Stall | None = None
        self._stalls_closed = 0
        self._held: list[str] = []
        self._steady_at: int | None = None
        self._first_batch_at: int | None = None
        self._planned: list[int] = []
        self._tiles = 0
        self._rate: float | None = None

    def __enter__(self) -> "_Commentary":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with suppress(OSError):
                self._bar.stop()

    def watch(self, event: ev.Event) -> None:
        self._detector.add(event)
        match event:
            case ev.Phase():
                self._bar.update(self._task, description=PHASE_NAMES[event.name])
                if event.name == "steady":
                    self._steady_at = event.t
            case ev.SlideOpened():
                self._planned.append(event.facts.tiles or 0)
            case ev.SlideFailed():
                self._planned.append(0)
            case ev.Batch() if self._steady_at is not None:
                self._tiles += event.tiles
                self._first_batch_at = self._first_batch_at or event.compute_start
                self._rate = self._tiles * SECOND / max(1, event.t - self._steady_at)
            case ev.SystemSample() if self._first_batch_at:
                self._show_progress((event.t - self._first_batch_at) / SECOND)
            case ev.Output():
                self._held.append(event.text)
        if message := messages.describe(event):
            self._held.append(f"notice: {message}")
        self._note_stalls()
        # Until the input is accepted, lines are held back: a refusal should stand alone.
        if self._held and (self._steady_at is not None or isinstance(event, ev.End)):
            with suppress(OSError):
                for line in self._held:
                    self._console.print(printable(line), soft_wrap=True)
            self._held.clear()

    def _show_progress(self, elapsed: float) -> None:
        done = progress(self._run, self._tiles, self._planned, elapsed, self._rate)
        detail = (
            f"{done.tiles:,} tiles  {number(self._rate)} tiles/s  ETA {clock(done.seconds_left)}"
        )
        self._bar.update(self._task, total=1, completed=done.fraction or 0, detail=detail)

    def _note_stalls(self) -> None:
        for stall in self._detector.stalls[self._stalls_closed :]:
            at = clock(stall.start / SECOND)
            if stall.end is not None:
                self._stalls_closed += 1
                self._stall = None
                seconds = (stall.end - stall.start) / SECOND
                self._held.append(f"{at} stall ended after {seconds:.1f} s: {stall.symptom}")
            elif self._stall is None or self._stall.noticed != stall.noticed:
                self._stall = stall
                self._held.append(f"{at} STALL: {stall.symptom}")
