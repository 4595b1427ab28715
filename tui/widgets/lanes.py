"""What the loop and each worker were doing, moment by moment."""

import numpy as np

from wsiprof.analysis import spans
from wsiprof.analysis.series import Floats, ratio
from wsiprof.themes import GLYPHS
from wsiprof.tui.canvas import BORDER, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets import charts
from wsiprof.units import SECOND, number, percent

_LONGEST_JOB = 10 * SECOND
_FIGURES = 14
_STATES = (
    ("storage", "storage", "reading"),
    ("decode", "decode", "decoding"),
    ("blocked", "bad", "blocked"),
)
_INKS = [*(Ink(colour) for _, colour, _ in _STATES), BORDER, PLAIN]
_DECODING, _IDLE, _UNKNOWN = 1, 3, 4


def draw_lanes(
    canvas: Canvas,
    frame: Frame,
    axis: tuple[int, int],
    first_worker: int = 0,
    compact: bool = False,
) -> int:
    """Returns how many workers did not fit. `compact` leaves out the loop and the figures."""
    engine = frame.timeline.engine
    workers = max(1, engine.workers) if engine else 0
    above = 1 if compact else 2
    room = canvas.height - 2 - (not compact)
    shown = max(0, min(workers, room - above))
    first_worker = min(first_worker, workers - shown)
    which = f" {first_worker}-{first_worker + shown - 1} of {workers}" * (shown < workers)
    inside = canvas.panel(f"Workers{which}", charts.legend([*_STATES, ("idle", "muted", "idle")]))
    if engine is None or frame.timeline.steady_start is None:
        waiting = "The workers start once the model is loaded and the tissue is found."
        inside.centre("No worker ran." if frame.snapshot.is_final else waiting)
        return 0

    edges = frame.edges(inside.width - charts.GUTTER - _FIGURES * (not compact), axis)
    held, lengths = charts.loop_coverage(frame, edges)
    length = float(np.nansum(lengths))
    body = inside.area(0, int(not compact))
    pitch = max(1, room // (above + shown))
    # What cannot be shared evenly among the workers goes to the loop and the queue.
    rows = iter(body.rows(*[None] * above, *[pitch] * shown))

    def lane(label: str, busy: float | None, tiles: float | None) -> Canvas:
        row = next(rows)
        row = row.area(0, int(row.height > 2))
        y = row.height - 1
        row.right(charts.GUTTER - 1, y, label, MUTED)
        if busy is not None and tiles is not None and not compact:
            row.right(row.width - 9, y, percent(ratio(min(busy, length), length)))
            row.right(row.width, y, number(ratio(tiles * SECOND, length)))
        return row.area(charts.GUTTER, 0, len(lengths))

    if not compact:
        inside.right(inside.width, 0, "busy  tiles/s", MUTED)
        spent = spans.stage_ns(frame.timeline, held)
        seen = [stage for stage, values in spent.items() if np.nansum(values) > length / 200]
        key = charts.legend((stage, stage, charts.STAGE_NAMES[stage]) for stage in seen)
        inside.area(0, 0, inside.width - _FIGURES).runs(charts.GUTTER, 0, key)
        working = sum(float(np.nansum(v)) for stage, v in spent.items() if "wait" not in stage)
        loop = lane("loop", working, float(spans.tiles(frame.timeline, held).sum()))
        shares = {stage: values / lengths for stage, values in spent.items()}
        charts.stacked_chart(loop, shares, np.nan_to_num(lengths))

    depths = _queue_depths(frame, edges, lengths)
    deepest = float(np.nan_to_num(np.fmax.reduce(depths)))
    queue = lane("queue", None, None)
    charts.area_chart(queue, depths, max(1, deepest) * _headroom(queue), Ink("write"))
    if not compact:
        inside.right(
            inside.width, queue.top + queue.height - 1 - inside.top, f"up to {deepest:.0f}"
        )

    for worker in range(first_worker, first_worker + shown):
        states, done = _worker_states(frame, worker, held)
        row = lane(f"w{worker}" if engine.workers else "inline", float(states.sum()), done)
        _draw_worker(row, states / lengths)
    charts.time_axis(canvas.area(2 + charts.GUTTER, canvas.height - 1, len(lengths)), frame, edges)
    charts.click_to_seek(inside.area(charts.GUTTER, 0, len(lengths)), edges)
    return workers - shown


def _headroom(lane: Canvas) -> float:
    """Full lanes stop a little short of the top, or neighbours would merge into one block."""
    return 1 / (1 - 0.375 / max(1, lane.height))


def _queue_depths(frame: Frame, edges: Floats, lengths: Floats) -> Floats:
    """The batches that were ready behind each one as the loop took it."""
    batches = frame.timeline.batches
    rows = batches.around(edges[0], edges[-1])
    middles = (edges[:-1] + edges[1:]) / 2
    taken = np.searchsorted(batches["t"][rows], middles)
    # While the loop waits, and past its last batch, nothing is ready for it.
    waits_until = np.append(batches["start"][rows] + batches["loader_wait_ns"][rows], np.inf)
    depths = np.where(middles < waits_until[taken], 0, np.append(batches["ready"][rows], 0)[taken])
    return np.where(np.isnan(lengths), np.nan, depths)


def _worker_states(frame: Frame, worker: int, edges: Floats) -> tuple[Floats, float]:
    """Nanoseconds in each state for each column, and the tiles finished."""
    jobs = frame.timeline.jobs
    # Jobs are filed by their end, and one that ends a little later may have begun in view.
    rows = jobs.between(edges[0], edges[-1] + _LONGEST_JOB)
    mine = rows.start + np.flatnonzero(jobs["worker"][rows] == worker)
    starts, ends = jobs["start"][mine], jobs["t"][mine]
    storage = np.nan_to_num(jobs["storage_ns"][mine])
    decode = np.minimum(jobs["cpu_ns"][mine], ends - starts - storage)
    amounts = (storage, decode, ends - starts - storage - decode)
    states = np.array([spans.spread(starts, ends, amount, edges) for amount in amounts])
    for stall in frame.snapshot.stalls:
        if worker in stall.stopped + stall.dead:
            frozen = np.diff(np.clip(edges, stall.start, stall.end or frame.snapshot.at))
            states[:2, frozen > 0] = 0
            states[2] = np.maximum(states[2], frozen)
    return states, float(spans.spread(starts, ends, jobs["tiles"][mine], edges).sum())


def _draw_worker(canvas: Canvas, shares: Floats) -> None:
    """A column is as tall as the worker was busy, and drawn as what it did most."""
    unknown = np.isnan(shares[0])
    shares = np.nan_to_num(shares)
    # A whole-cell glyph would make a moment's wait look like a problem.
    state = np.where(shares.max(axis=0) >= 0.25, shares.argmax(axis=0), _DECODING)
    heights = np.clip(shares.sum(axis=0), 0, 1) / _headroom(canvas)
    levels = np.ceil(heights * canvas.height * 8 - 0.05)
    glyphs = np.array([GLYPHS[key] for key, _, _ in _STATES])[state]
    for y in range(canvas.height):
        row = np.clip(levels - 8 * (canvas.height - 1 - y), 0, 8).astype(int)
        characters = np.where((state == _DECODING) | (row == 0), charts.EIGHTHS[row], glyphs)
        inks = np.where(row == 0, _UNKNOWN, state)
        if y == canvas.height - 1:
            idle = (row == 0) & ~unknown
            characters[idle], inks[idle] = GLYPHS["idle"], _IDLE
        canvas.cells(0, y, characters.tolist(), [_INKS[number] for number in inks.tolist()])
