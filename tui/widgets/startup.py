"""The phases before the first batch."""

from wsiprof.analysis.metrics.progress import PHASE_NAMES, phase_seconds
from wsiprof.analysis.report.notices import command_line
from wsiprof.events import PhaseName
from wsiprof.tui.canvas import ACCENT, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.units import NA, SECOND, number, percent, plural, size

_SPINNER = "◐◓◑◒"


def draw_startup(canvas: Canvas, frame: Frame) -> None:
    snapshot, end = frame.snapshot, frame.timeline.end
    top, bottom = canvas.rows(None, 6)
    _draw_run(bottom.panel("This run"), frame)
    inside = top.panel("No batch was run" if snapshot.is_final else "Start-up").area(0, 1)
    seconds = phase_seconds(frame.lane, snapshot.at)
    steps = _steps(frame)
    for y, (name, detail) in enumerate(steps.items()):
        spent, label = seconds[name], PHASE_NAMES[name].capitalize()
        if spent is None:
            inside.text(1, y, f"· {label}", MUTED)
            continue
        if name == snapshot.phase.name and not snapshot.is_final:
            inside.text(1, y, f"{_SPINNER[snapshot.at * 4 // SECOND % 4]} {label}", ACCENT)
        else:
            inside.runs(1, y, [("✓ ", Ink("good")), (label, PLAIN)])
        inside.right(28, y, f"{spent:.1f} s")
        inside.text(31, y, detail, MUTED)

    y = len(steps) + 1
    if snapshot.is_final and end and end.message:
        y = inside.paragraph(y, end.message, Ink("bad", bold=True)) + 1
    for _, notice in snapshot.notices:
        y = inside.paragraph(y, notice, Ink("warning"))


def _draw_run(canvas: Canvas, frame: Frame) -> None:
    lane = frame.lane
    paths, machine = lane.head.slide_paths, lane.head.machine
    gpu = lane.gpu.name if lane.gpu else "none in use" if lane.engine else "not known yet"
    slides = paths[0] if len(paths) == 1 else plural(len(paths), "slide")
    head = lane.head
    work = {"slide": slides} if head.origin.own_loop else {"runs": command_line(head)}
    rows = {
        **work,
        "host": f"{machine.host}, {size(machine.memory_bytes)}",
        "CPU": f"{plural(machine.usable_cores, 'usable core')} of {machine.cpu or NA}",
        "GPU": gpu,
    }
    for y, (label, text) in enumerate(rows.items()):
        canvas.text(1, y, label, MUTED)
        canvas.text(8, y, text)


def _steps(frame: Frame) -> dict[PhaseName, str]:
    snapshot = frame.snapshot
    if frame.timeline.head.origin.sampled:
        return {"startup": "sampling the job, until its loop is found"}
    if not frame.timeline.head.origin.own_loop:
        return {"startup": "the command, until its loop begins", "steady": "the first batch"}
    model, opened = frame.timeline.head.typed_settings.model, snapshot.slide
    ceiling = f"{number(snapshot.ceiling)} tiles/s, the ceiling" if snapshot.ceiling else ""
    overview = frame.lane.overview_at(snapshot.at)
    building = f"the overview is {percent(overview.fraction)} built" if overview else ""
    steps: dict[PhaseName, str] = {
        "startup": "libraries and workers",
        "model_load": model,
        "tiling": plural(opened.facts.tiles or 0, "tile") if opened else building,
        "compile": "torch.compile, which can take minutes",
        "warmup": ceiling or "timing the model alone",
        "steady": "reading the first batch",
    }
    skipped = ["model_load", "warmup"] if model == "none" else []
    if not frame.timeline.head.typed_settings.compile:
        skipped.append("compile")
    return {name: detail for name, detail in steps.items() if name not in skipped}
