"""The top of the Overview: the verdict, and the few figures that say how the run is going."""

from dataclasses import dataclass

from textual.renderables.digits import DIGITS, DIGITS3X3_BOLD

from wsiprof.analysis import thresholds
from wsiprof.analysis.diagnosis.causes import Cause, title_of
from wsiprof.analysis.diagnosis.suggestions import first_suggestion
from wsiprof.tui.canvas import ACCENT, BOLD, MUTED, PLAIN, Canvas, Ink, runs_width, wrap
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.charts import meter
from wsiprof.units import NA, number, percent

_VERDICT_LINES = 3
_COLOURS = {Cause.MODEL.key: "good", Cause.UNKNOWN.key: "muted"}


def cause_title(cause: str) -> tuple[str, str]:
    """A cause's heading and the role of its colour."""
    return title_of(cause), _COLOURS.get(cause, "warning")


def verdict_panel(canvas: Canvas, title: str, colour: str, scope: str) -> Canvas:
    return canvas.panel(title, scope, Ink(colour), Ink(colour, bold=True, reverse=True))


def draw_verdict(canvas: Canvas, frame: Frame) -> Canvas:
    """Takes the two or three lines that it needs from the top, and returns the rest."""
    snapshot, end = frame.snapshot, frame.timeline.end
    verdict, rate = snapshot.verdict, snapshot.window.tiles_per_second if snapshot.window else None
    title, colour = cause_title(verdict.cause)
    if verdict.other_causes:
        title += f" · also {', '.join(verdict.other_causes[:2])}"
    evidence = verdict.evidence
    if snapshot.is_final and end and end.message:
        title, colour, evidence = f"FAILED · {title}", "bad", [f"{end.message}.", *evidence]
    elif (
        not snapshot.is_final
        and snapshot.stalls
        and (alert := snapshot.alert(snapshot.stalls[-1])).open
    ):
        title, colour = f"STALL · {cause_title(alert.cause)[0]}", "bad"
        evidence = list(dict.fromkeys([f"{alert.message.capitalize()}.", *alert.evidence]))
        if alert.cause != verdict.cause:
            verdict, rate = alert.verdict, None

    width = canvas.width - 4
    flags, remedy = verdict.flags, first_suggestion(verdict, rate)
    if len(remedy) > width and flags:
        remedy = first_suggestion(verdict, rate, brief=True)
    room = max(1, _VERDICT_LINES - len(wrap(remedy, width)))
    shown = evidence[:1]
    for sentence in evidence[1:]:
        if len(wrap(" ".join([*shown, sentence]), width)) <= room:
            shown.append(sentence)
    text = " ".join(shown)
    lines = min(_VERDICT_LINES, len(wrap(text, width)) + len(wrap(remedy, width)))
    box, rest = canvas.rows(lines + 2, None)
    inside = verdict_panel(box, title, colour, frame.scope)
    box.on_click("app.evidence")
    inside.paragraph(inside.paragraph(0, text, most=room), remedy, ACCENT if flags else MUTED)
    return rest


@dataclass(frozen=True)
class _Figure:
    name: str
    value: str
    unit: str
    colour: str | None
    fraction: float | None = None
    note: str = ""


def _figures(frame: Frame) -> list[_Figure]:
    snapshot, lane = frame.snapshot, frame.lane
    window, ceiling = snapshot.window, snapshot.ceiling
    rate = window.tiles_per_second if window else None
    wait = window.shares["loader_wait"] if window else None
    busy = window.gpu_busy if window else None
    amplification = window.workers.read_amplification if window else None
    reached = rate / ceiling if rate is not None and ceiling else None
    has_model = lane.engine is not None and lane.engine.has_model
    starved = has_model and (wait or 0) >= thresholds.STARVED_WAIT
    estimated = snapshot.slide is not None and snapshot.slide.facts.reader != "blocks"
    no_gpu = "no model" if not has_model else "model on the CPU" if not lane.gpu else "no samples"
    how_timed = "the model alone" if lane.head.origin.warms_up else "from its passes"
    how_timed = "not run alone" if lane.shares_gpu or lane.head.origin.sampled else how_timed
    return [
        _Figure("Throughput", number(rate), "tiles/s", _grade(reached), reached),
        _Figure("Ceiling", number(ceiling), "tiles/s", None, note=how_timed),
        _Figure("GPU busy", _whole_percent(busy), "%", _grade(busy), busy, no_gpu),
        _Figure("Loader wait", _whole_percent(wait), "%", "warning" if starved else None, wait),
        _Figure(
            "Read amplification",
            number(amplification),
            "x",
            "warning" if (amplification or 0) >= thresholds.AMPLIFICATION else None,
            note="estimated" if estimated else "decoded / used",
        ),
    ]


def _whole_percent(fraction: float | None) -> str:
    return percent(fraction).removesuffix("%")


def _grade(fraction: float | None) -> str | None:
    return (
        None if fraction is None else "good" if fraction >= thresholds.MODEL_FORWARD else "warning"
    )


def draw_figures_line(canvas: Canvas, frame: Frame) -> None:
    rate, ceiling, busy, wait, amplification = _figures(frame)
    reached = "" if rate.fraction is None else f" of {ceiling.value} ({percent(rate.fraction)})"
    parts = [[(rate.value, Ink(rate.colour, bold=True)), (f" tiles/s{reached}", PLAIN)]]
    for label, figure in (("GPU busy", busy), ("loader wait", wait), ("reads", amplification)):
        about = "~" if figure.note == "estimated" else ""
        value = NA if figure.value == NA else f"{about}{figure.value}{figure.unit}"
        parts.append([(f"{label} ", MUTED), (value, Ink(figure.colour, bold=True))])
    gap = max(2, (canvas.width - 4 - sum(map(runs_width, parts))) // (len(parts) - 1))
    x = 2
    for part in parts:
        if x + runs_width(part) <= canvas.width:
            x = canvas.runs(x, 0, part) + gap


def draw_cards(canvas: Canvas, frame: Frame) -> None:
    figures = _figures(frame)
    for card, figure in zip(canvas.columns(*[None] * len(figures)), figures, strict=True):
        inside = card.panel(figure.name)
        if figure.value == NA:
            inside.text(0, 1, NA, BOLD)
        else:
            x = _big_number(inside, figure.value, Ink(figure.colour, bold=True))
            if x + 1 + len(figure.unit) <= inside.width:
                inside.text(x + 1, 2, figure.unit, MUTED)
        if figure.fraction is None:
            inside.text(0, 3, figure.note, MUTED)
            continue
        label = f" {percent(figure.fraction)} of ceiling" if figure is figures[0] else ""
        bar = inside.area(0, 3, inside.width - len(label))
        meter(bar, figure.fraction, Ink(figure.colour or "accent"))
        inside.text(bar.width, 3, label, MUTED)


def _big_number(canvas: Canvas, text: str, ink: Ink) -> int:
    x = 0
    for character in text:
        if character.isdigit():
            first = DIGITS.index(character) * 3
            for y, row in enumerate(DIGITS3X3_BOLD[first : first + 3]):
                canvas.text(x, y, row, ink)
            x += 3
        else:
            x = canvas.text(x, 2, character, ink)
    return x
