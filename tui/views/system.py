"""The GPU, the CPU, memory and pressure."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from wsiprof.analysis.diagnosis.rules.gpu import POWER_CAP, SLOWDOWNS
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.timeline.series import Floats, known
from wsiprof.analysis.timeline.timeline import SCOPES
from wsiprof.events import RESOURCES
from wsiprof.events.facts import Gpu
from wsiprof.tui.canvas import BOLD, MUTED, Canvas, Ink, Run
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import View
from wsiprof.tui.widgets import charts
from wsiprof.units import NA, SECOND, number, percent, size

Source = Callable[[Floats], Floats]

_THROTTLES = {POWER_CAP: "power cap", **SLOWDOWNS}


class SystemView(View):
    TITLE = "System"

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        timeline, lane = frame.timeline, frame.lane
        pressure_rows = 14 if canvas.height >= 40 else 8
        if lane.gpu and len(lane.gpu_samples):
            upper, lower, host, pressure = canvas.rows(None, None, None, pressure_rows)
            _draw_gpu([*upper.columns(None, None), *lower.columns(None, None)], frame, lane.gpu)
        else:
            gpu, host, pressure = canvas.rows(3, None, pressure_rows)
            reasons = (timeline.limits.get(subject) for subject in ("GPU", "NVML", "GPU samples"))
            gpu.panel("GPU").text(
                0, 0, f"{NA}: {next(filter(None, reasons), 'none in use')}", MUTED
            )
        _draw_host(host, frame)
        for panel, scope in zip(pressure.columns(None, None), SCOPES, strict=True):
            _draw_pressure(panel, frame, scope)


def _current_span(frame: Frame) -> tuple[int, int]:
    """The last second, or the whole loop when the whole run is shown."""
    start, end = frame.axis
    return start if frame.snapshot.is_final else end - SECOND, end


def _current(frame: Frame, source: Source) -> float | None:
    return known(source(np.array(_current_span(frame), np.float64))[0])


def _chart(
    canvas: Canvas,
    frame: Frame,
    title: str,
    source: Source,
    describe: Callable[[float | None], str],
    top: float | None,
    colour: str,
    footnote: Sequence[Run] | str = "",
) -> None:
    """`top` is the limit that the chart is drawn against. With none, it is the highest value.

    A footnote takes the place of the time axis.
    """
    inside = canvas.panel(title, [(describe(_current(frame, source)), Ink(colour, bold=True))])
    canvas.footnote(footnote)
    edges = frame.edges(inside.width)
    values = source(edges)
    if np.isnan(values).all():
        limits = frame.timeline.limits
        reason = limits.get(title) or "no samples in this span"
        inside.centre(f"{NA}: {reason}")
        return
    charts.area_chart(inside, values, top or float(np.nanmax(values)), Ink(colour))
    if not footnote:
        charts.time_axis(canvas.area(2, canvas.height - 1, inside.width), frame, edges)
    charts.click_to_seek(inside, edges)


def _draw_gpu(panels: list[Canvas], frame: Frame, gpu: Gpu) -> None:
    samples = frame.lane.gpu_samples

    def gauge(name: str) -> Source:
        return partial(spans.gauge_mean, samples, name)

    def memory(used: float | None) -> str:
        return f"{size(used)} of {size(gpu.memory_bytes)}"

    def power(watts: float | None) -> str:
        heat = _current(frame, gauge("temperature_c"))
        degrees = NA if heat is None else f"{heat:.0f}°C"
        return f"{number(watts)}/{number(gpu.power_limit_w)} W, {degrees}"

    utilisation, memory_panel, power_panel, clocks = panels
    _chart(utilisation, frame, "GPU utilisation", gauge("utilization"), percent, 1, "forward")
    _chart(
        memory_panel, frame, "GPU memory", gauge("memory_bytes"), memory, gpu.memory_bytes, "write"
    )
    _chart(
        power_panel, frame, "GPU power", gauge("power_w"), power, gpu.power_limit_w, "loader_wait"
    )
    megahertz = partial(number, unit=" MHz")
    _chart(
        clocks,
        frame,
        "GPU clocks",
        gauge("sm_clock_mhz"),
        megahertz,
        gpu.max_sm_clock_mhz,
        "preprocess",
        _throttling(frame),
    )


def _throttling(frame: Frame) -> list[Run]:
    samples = frame.lane.gpu_samples
    masks = samples["clock_events"][samples.between(*_current_span(frame))]
    seen = masks[~np.isnan(masks)].astype(np.int64)
    reasons = [name for bits, name in _THROTTLES.items() if (seen & bits).any()]
    text = ", ".join(reasons) or ("none" if len(seen) else NA)
    return [("throttling: ", MUTED), (text, Ink("warning") if reasons else BOLD)]


def _draw_host(canvas: Canvas, frame: Frame) -> None:
    system, machine = frame.timeline.system, frame.timeline.head.machine
    allowed = min(machine.usable_cores, machine.cpu_quota or machine.usable_cores)

    def faults(kind: str) -> Source:
        return lambda edges: spans.counter_rate(system, f"{kind}_faults", edges) * SECOND

    def cores(used: float | None) -> str:
        return f"{number(used)} of {allowed:g} cores"

    if canvas.height >= 10:
        cpu, lower = canvas.rows(None, None)
        rss, paging = lower.columns(None, None)
    else:
        cpu, rss, paging = canvas.columns(None, None, None)
    _chart(
        cpu, frame, "CPU", partial(spans.counter_rate, system, "cpu_ns"), cores, allowed, "decode"
    )
    _chart(rss, frame, "RSS", partial(spans.gauge_mean, system, "rss_bytes"), size, None, "write")
    per_second = partial(number, unit="/s")
    major = f"major {per_second(_current(frame, faults('major')))}"
    _chart(paging, frame, "Page faults", faults("minor"), per_second, None, "storage", major)


def _draw_pressure(canvas: Canvas, frame: Frame, scope: str) -> None:
    whose = "everyone on the machine" if scope == "host" else "this job's group"
    inside = canvas.panel(f"PSI {scope}", whose)
    if reason := frame.timeline.limits.get(f"{scope} PSI"):
        inside.centre(f"{NA}: {reason}")
        return
    label_width, height = 19, max(1, inside.height // 6)
    edges = frame.edges(inside.width - label_width)
    names = [(resource, kind) for resource in RESOURCES for kind in ("some", "full")]
    for position, (resource, kind) in enumerate(names):
        source = partial(spans.pressure_share, frame.timeline, f"{scope}_{resource}_{kind}")
        row, share = inside.area(0, position * height, None, height), _current(frame, source)
        row.text(0, height - 1, f"{resource:<6} {kind}", MUTED)
        ink = MUTED if share is None else Ink("warning", bold=True) if share >= 0.1 else BOLD
        row.right(label_width - 1, height - 1, percent(share, 1), ink)
        charts.area_chart(row.area(label_width, 0), source(edges), 1, Ink("storage"))
