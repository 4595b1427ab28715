"""The verdict first, then the evidence."""

from wsiprof.tui.canvas import MUTED, Canvas, Ink, runs_width
from wsiprof.tui.frame import Frame
from wsiprof.tui.views.alerts import alert_runs
from wsiprof.tui.views.view import WIDE, View
from wsiprof.tui.widgets import headline, stages
from wsiprof.tui.widgets.history import draw_history
from wsiprof.tui.widgets.job_bar import draw_job_bar, draw_job_parts
from wsiprof.tui.widgets.lanes import draw_lanes
from wsiprof.tui.widgets.slide_picture import draw_slide
from wsiprof.tui.widgets.startup import draw_startup
from wsiprof.units import SECOND, clock, plural


class Overview(View):
    TITLE = "Overview"

    def lay_out(self, canvas: Canvas, frame: Frame) -> None:
        wide = canvas.width >= WIDE
        side = canvas.width // 3 if wide else 0
        job = frame.snapshot.job
        if (
            frame.snapshot.window is None
            and job
            and frame.snapshot.is_final
            and frame.snapshot.verdict.steps
        ):
            parts = headline.draw_verdict(canvas, frame).panel("The whole job")
            draw_job_parts(parts, job)
        elif frame.snapshot.window is None:
            canvas = _draw_bar(canvas, frame)
            phases, picture = canvas.columns(None, side * 3 // 2)
            draw_startup(phases, frame)
            draw_slide(picture.panel("Slide"), frame, frame.snapshot.slide)
        elif wide and canvas.height >= 32:
            self._lay_out_large(canvas, frame, side)
        else:
            table_rows = 7 if canvas.height >= 19 else 0
            canvas = _draw_bar(headline.draw_verdict(canvas, frame), frame)
            figures, middle, tables, news = canvas.rows(1, None, table_rows, 1)
            history, picture = middle.columns(None, side)
            loop, workers = tables.columns(None, None)
            headline.draw_figures_line(figures, frame)
            draw_history(history, frame)
            _draw_picture(picture, frame)
            stages.draw_loop_stages(loop, frame)
            stages.draw_worker_stages(workers, frame)
            _draw_news(news.area(1, 0, news.width - 2), frame)

    def _lay_out_large(self, canvas: Canvas, frame: Frame, side: int) -> None:
        engine = frame.lane.engine
        lanes_wanted = 3 + max(1, engine.workers if engine else 0)
        lane_rows = min(lanes_wanted, canvas.height - 33) if canvas.height >= 39 else 0
        cards, body, bottom = _draw_bar(headline.draw_verdict(canvas, frame), frame).rows(
            6, None, 7
        )
        charts, picture = body.columns(None, side)
        history, lanes = charts.rows(None, lane_rows)
        loop, workers, news = bottom.columns(None, None, side)
        headline.draw_cards(cards, frame)
        draw_history(history, frame)
        if lane_rows:
            draw_lanes(lanes, frame, frame.axis, compact=True)
        _draw_picture(picture, frame)
        stages.draw_loop_stages(loop, frame)
        stages.draw_worker_stages(workers, frame)
        _draw_news(news.panel("Alerts", plural(len(frame.snapshot.stalls), "stall")), frame)


def _draw_bar(canvas: Canvas, frame: Frame) -> Canvas:
    """A watched command's parts take the top, or else a run's models. Returns the rest."""
    if frame.lane.engine and frame.lane.engine.further:
        return stages.draw_models(canvas, frame)
    if not (job := frame.snapshot.job):
        return canvas
    bar, rest = canvas.rows(1, None)
    draw_job_bar(bar.area(2, 0, bar.width - 4), job)
    return rest


def _draw_picture(canvas: Canvas, frame: Frame) -> None:
    if canvas.width:
        opened = frame.snapshot.slide
        tiles = opened.facts.tiles if opened else None
        draw_slide(
            canvas.panel("Slide", "" if tiles is None else plural(tiles, "tile")),
            frame,
            opened,
        )
        canvas.on_click("app.show_view(1)")


def _draw_news(canvas: Canvas, frame: Frame) -> None:
    """The newest alerts, and then the notices."""
    snapshot = frame.snapshot
    canvas.on_click("app.show_view(5)")
    count = len(snapshot.stalls) + len(snapshot.notices)
    if not count:
        canvas.runs(0, 0, [("✓ ", Ink("good")), ("No stalls", MUTED)])
        return
    if canvas.height == 1 and count > 1:
        more = f"  +{count - 1} more"
        canvas.right(canvas.width, 0, more, MUTED)
        canvas = canvas.area(0, 0, canvas.width - len(more))
    y = 0
    for stall in snapshot.stalls[::-1][: canvas.height]:
        *when, message = runs = alert_runs(snapshot.alert(stall), with_cause=False)
        if runs_width(runs) <= canvas.width or y + 1 >= canvas.height:
            canvas.runs(0, y, runs)
        else:
            canvas.runs(0, y, when)
            canvas.text(2, y := y + 1, *message)
        y += 1
    for time, notice in snapshot.notices[::-1][: canvas.height]:
        y = canvas.paragraph(y, f"{clock(time / SECOND)} {notice}", Ink("warning"))
