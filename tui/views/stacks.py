"""Where the loop and the workers spend their time, by Python function and by kernel."""

from typing import ClassVar

from textual.binding import BindingType

from wsiprof.analysis.metrics import stacks
from wsiprof.analysis.metrics.stacks import StackRow
from wsiprof.analysis.report.notices import kernel_trace_rows
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.events.facts import KernelTrace
from wsiprof.tui.canvas import ACCENT, BOLD, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.view import WIDE, View
from wsiprof.tui.widgets.charts import meter
from wsiprof.units import NA, SECOND, clock, percent

_LEAST_SHARE = 0.02
_TITLES = {"loop": "Loop", "workers": "Workers"}
_COLOURS = {"loop": "forward", "workers": "decode"}
_METER, _NAME = 11, 20


class StacksView(View):
    TITLE = "Stacks"
    HAS_TIME_AXIS = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("s", "toggle_tree"),
        ("k", "swap"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._first = self._hidden = 0
        self._as_tree = self._swapped = False
        self._trees: dict[str, tuple[list[int], stacks.CallTree]] = {}

    def action_move(self, rows: int) -> None:
        self._first = max(0, min(self._hidden, self._first + rows))
        self.redraw()

    def action_toggle_tree(self) -> None:
        self._as_tree, self._first = not self._as_tree, 0
        self.redraw()

    def action_swap(self) -> None:
        self._swapped, self._first = not self._swapped, 0
        self.redraw()

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        lane, self._hidden = frame.lane, 0
        traced, sampled = lane.kernel_trace, bool(lane.stack_samples)
        trace = traced.trace if traced and traced.t <= frame.snapshot.at else None
        if trace and canvas.height >= 40:
            canvas, below = canvas.rows(None, len(kernel_trace_rows(trace)) + 2)
            self._draw_trace(below, trace)
        elif trace:
            # There is room for one. With no samples, the kernels come first.
            if kernels := self._swapped == sampled:
                self._draw_trace(canvas, trace)
            else:
                self._draw_stacks(canvas, frame)
            other = "stacks " if kernels else "kernels "
            canvas.runs(2, canvas.height - 1, [(" k ", ACCENT), (other, MUTED)])
            return
        self._draw_stacks(canvas, frame)

    def _draw_stacks(self, canvas: Canvas, frame: Frame) -> None:
        if not frame.lane.stack_samples:
            self._draw_dumps(canvas, frame)
            return
        panels = canvas.columns(None, None) if canvas.width >= WIDE else canvas.rows(None, None)
        for role, panel in zip(_TITLES, panels, strict=True):
            self._draw_samples(panel, frame, role)
        other = " hottest  " if self._as_tree else " call tree  "
        panels[1].footnote([("s", ACCENT), (other, MUTED), ("↑↓", ACCENT), (" scroll", MUTED)])

    def _visible(self, count: int, room: int) -> slice:
        hidden = max(0, count - room)
        self._hidden = max(self._hidden, hidden)
        return slice(first := min(self._first, hidden), first + room)

    def _rows(self, frame: Frame, role: str) -> list[StackRow]:
        at = frame.snapshot.at
        start = 0 if frame.snapshot.is_final else at - RECENT_NS
        samples = stacks.samples_between(frame.lane, role, start, at)
        key = [frame.lane.number, frame.lane.loop, *(sample.t for sample in samples)]
        if role not in self._trees or self._trees[role][0] != key:
            self._trees[role] = key, stacks.call_tree(frame.lane, samples)
        tree = self._trees[role][1]
        return stacks.tree_rows(tree, _LEAST_SHARE) if self._as_tree else stacks.flat_rows(tree)

    def _draw_samples(self, canvas: Canvas, frame: Frame, role: str) -> None:
        inside, rows = canvas.panel(_TITLES[role], frame.scope), self._rows(frame, role)
        if not rows:
            engine = frame.lane.engine
            inline = role == "workers" and engine is not None and not engine.workers
            inside.centre("The loop reads for itself." if inline else "No samples in this span.")
            return
        for y, row in enumerate(rows[self._visible(len(rows), inside.height)]):
            if not row.depth:
                inside.text(0, y, "total  own", MUTED)
                inside.text(_METER, y, f"thread {row.frame}", BOLD)
                continue
            inside.right(5, y, percent(row.total), PLAIN if self._as_tree else MUTED)
            inside.right(10, y, percent(row.own) if row.own >= 0.005 else "", BOLD)
            share = row.total if self._as_tree else row.own
            meter(inside.area(_METER, y, _NAME - _METER - 1, 1), share, Ink(_COLOURS[role]))
            name, _, place = row.frame.partition(" (")
            runs = [(name, PLAIN), (f" {place.removesuffix(')')}", MUTED)]
            inside.runs(_NAME + min(row.depth - 1, 12), y, runs)

    def _draw_dumps(self, canvas: Canvas, frame: Frame) -> None:
        lane = frame.lane
        alerts = (frame.snapshot.alert(stall) for stall in reversed(frame.snapshot.stalls))
        alert = next((alert for alert in alerts if alert.dumps), None)
        if alert is None:
            waiting = "The first samples come a second into the loop."
            hint = "Record with --stacks to sample the whole run. A stall's stacks also show here."
            reason = lane.timeline.limits.get("stacks")
            canvas.panel("Stacks").centre(
                f"{NA}: {reason}"
                if reason
                else waiting
                if lane.head.typed_settings.stacks
                else hint
            )
            return
        inside = canvas.panel(f"Stacks in the stall at {clock(alert.start / SECOND)}")
        canvas.footnote("innermost first; --stacks samples the whole run")
        lines = []
        for stack in stacks.group_dumps(alert.dumps):
            lines.append((f"{stack.who}: {stack.state}", BOLD))
            lines += [(f"  {text}", MUTED if n else PLAIN) for n, text in enumerate(stack.frames)]
        for y, line in enumerate(lines[self._visible(len(lines), inside.height)]):
            inside.text(0, y, *line)

    def _draw_trace(self, canvas: Canvas, trace: KernelTrace) -> None:
        inside, rows = canvas.panel("Kernels"), kernel_trace_rows(trace)
        for y, (label, text) in enumerate(rows[self._visible(len(rows), inside.height)]):
            inside.text(0, y, label, MUTED)
            inside.text(14, y, text)
