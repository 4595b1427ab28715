"""What the loop and each worker were doing, moment by moment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.thresholds import SLICE_NS
from wsiprof.analysis.timeline.series import Floats, known, ratio
from wsiprof.themes import GLYPHS
from wsiprof.tui.canvas import BORDER, MUTED, PLAIN, Canvas, Ink
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets import charts
from wsiprof.units import NA, SECOND, number, percent

_LONGEST_JOB = 10 * SECOND
_FIGURES = 14
_STATES = (
    ("storage", "storage", "reading"),
    ("decode", "decode", "decoding"),
    ("blocked", "bad", "blocked"),
    ("loader_wait", "loader_wait", "queueing"),
)
_INKS = [*(Ink(colour) for _, colour, _ in _STATES), BORDER, PLAIN]
_DECODING, _BLOCKED, _IDLE, _UNKNOWN = 1, 2, 4, 5


def draw_lanes(
    canvas: Canvas,
    frame: Frame,
    axis: tuple[int, int],
    first_worker: int = 0,
    compact: bool = False,
) -> int:
    """Returns how many workers did not fit. `compact` leaves out the loop and the figures."""
    engine = frame.lane.engine_during(*axis)
    workers = max(1, engine.workers) if engine else 0
    above = 1 if compact else 2
    room = canvas.height - 2 - (not compact)
    shown = max(0, min(workers, room - above))
    first_worker = min(first_worker, workers - shown)
    which = f" {first_worker}-{first_worker + shown - 1} of {workers}" if shown < workers else ""
    inside = canvas.panel(f"Workers{which}", charts.legend([*_STATES, ("idle", "muted", "idle")]))
    if engine is None or frame.lane.steady_start is None:
        waiting = "The workers start once the model is loaded and the tissue is found."
        inside.centre("No worker ran." if frame.snapshot.is_final else waiting)
        return 0

    edges = frame.edges(inside.width - charts.GUTTER - (0 if compact else _FIGURES), axis)
    held, lengths = charts.loop_coverage(frame, edges)
    length = float(np.nansum(lengths))
    body = inside.area(0, int(not compact))
    pitch = max(1, room // (above + shown))
    # What cannot be shared evenly among the workers goes to the loop and the queue.
    rows = iter(body.rows(*[None] * above, *[pitch] * shown))

    def track(label: str, busy: float | None, tiles: float | None) -> Canvas:
        row = next(rows)
        row = row.area(0, int(row.height > 2))
        y = row.height - 1
        row.right(charts.GUTTER - 1, y, label, MUTED)
        if busy is not None and tiles is not None and not compact:
            row.right(row.width - 9, y, percent(ratio(min(busy, length), length)))
            row.right(row.width, y, number(ratio(known(tiles * SECOND), length)))
        return row.area(charts.GUTTER, 0, len(lengths))

    if not compact:
        inside.right(inside.width, 0, "busy  tiles/s", MUTED)
        spent = spans.stage_ns(frame.lane, held)
        seen = [stage for stage, values in spent.items() if np.nansum(values) > length / 200]
        key = charts.legend((stage, stage, charts.STAGE_NAMES[stage]) for stage in seen)
        inside.area(0, 0, inside.width - _FIGURES).runs(charts.GUTTER, 0, key)
        working = sum(float(np.nansum(v)) for stage, v in spent.items() if "wait" not in stage)
        loop = track("loop", working, float(spans.tiles(frame.lane, held).sum()))
        shares = {stage: values / lengths for stage, values in spent.items()}
        charts.stacked_chart(loop, shares, np.nan_to_num(lengths))

    depths = _queue_depths(frame, edges, lengths)
    deepest = float(np.nan_to_num(np.fmax.reduce(depths)))
    queue = track("queue", None, None)
    charts.area_chart(queue, depths, max(1, deepest) * _headroom(queue.height), Ink("write"))
    if not compact:
        depth = NA if frame.lane.head.origin.sampled else f"up to {deepest:.0f}"
        inside.right(inside.width, queue.top + queue.height - 1 - inside.top, depth)

    numbers = range(first_worker, first_worker + shown)
    states, done = _worker_states(frame, numbers, held)
    characters, inks = _worker_cells(states / lengths, pitch - (pitch > 2))
    for position, worker in enumerate(numbers):
        label = f"w{worker}" if engine.workers else "inline"
        row = track(label, float(states[:, position].sum()), float(done[position]))
        charts.paint(row, characters[position], inks[position], _INKS)
    charts.time_axis(canvas.area(2 + charts.GUTTER, canvas.height - 1, len(lengths)), frame, edges)
    charts.click_to_seek(inside.area(charts.GUTTER, 0, len(lengths)), edges)
    return workers - shown


def _headroom(height: int) -> float:
    """Full lanes stop a little short of the top, or neighbours would merge into one block."""
    return 1 / (1 - 0.375 / max(1, height))


def _queue_depths(frame: Frame, edges: Floats, lengths: Floats) -> Floats:
    """The batches that were ready behind each one as the loop took it."""
    batches = frame.lane.batches
    rows = batches.around(edges[0], edges[-1])
    middles = (edges[:-1] + edges[1:]) / 2
    taken = np.searchsorted(batches["t"][rows], middles)
    # While the loop waits, and past its last batch, nothing is ready for it.
    waits = batches["loader_wait_ns"][rows] * np.isnan(batches["merged"][rows])
    waits_until = np.append(batches["start"][rows] + waits, np.inf)
    depths = np.where(middles < waits_until[taken], 0, np.append(batches["ready"][rows], 0)[taken])
    return np.where(np.isnan(lengths) | frame.lane.head.origin.sampled, np.nan, depths)


def _worker_states(frame: Frame, workers: range, edges: Floats) -> tuple[Floats, Floats]:
    """Nanoseconds by state, worker and column; and the tiles that each worker finished."""
    jobs = frame.lane.jobs
    # Jobs are filed by their end, and one that ends a little later may have begun in view.
    rows = jobs.between(edges[0], edges[-1] + max(_LONGEST_JOB, frame.lane.bucket_ns))
    whose = jobs["worker"][rows].astype(np.int16)
    wanted = np.flatnonzero((whose >= workers.start) & (whose < workers.stop))
    order = rows.start + wanted[np.argsort(whose[wanted], kind="stable")]
    starts, ends = jobs["start"][order], jobs["t"][order]
    lengths = ends - starts
    queued = np.clip(np.nan_to_num(jobs["run_queue_ns"][order]), 0, lengths)
    storage = np.clip(np.nan_to_num(jobs["storage_ns"][order]), 0, lengths - queued)
    decode = np.minimum(jobs["cpu_ns"][order], lengths - queued - storage)

    if bucket := frame.lane.bucket_ns or (SLICE_NS if frame.lane.head.origin.sampled else 0):
        # Merged jobs are spread from the worker's previous row, since they had gaps between them.
        before = np.where(np.diff(jobs["worker"][order], prepend=-1), 0, np.roll(ends, 1))
        earliest = np.minimum(starts, np.maximum(before, (ends - 1) // bucket * bucket))
        is_spread = (jobs["merged"][order] > 1) | frame.lane.head.origin.sampled
        starts = np.where(is_spread, earliest, starts)

    # With the lanes laid end to end in time, one pass serves every worker.
    apart = 2 * (frame.timeline.now + 1.0)
    shifts = jobs["worker"][order] * apart
    all_edges = (np.array(workers)[:, None] * apart + edges).ravel()
    amounts = (storage, decode, lengths - queued - storage - decode, queued, jobs["tiles"][order])
    sums = np.zeros((len(amounts), len(workers), len(edges)))
    for total, amount in zip(sums, amounts, strict=True):
        if workers:
            total.flat[:-1] = spans.spread(starts + shifts, ends + shifts, amount, all_edges)
    states, tiles = sums[:-1, :, :-1], sums[-1, :, :-1].sum(axis=1)

    if frame.lane.head.origin.sampled:
        tiles[:] = np.nan

    for stall in frame.snapshot.stalls:
        if (stall.end or edges[-1]) > edges[0]:
            frozen = np.diff(np.clip(edges, stall.start, stall.end or frame.snapshot.at))
            for worker in set(stall.stopped + stall.dead).intersection(workers):
                own = states[:, worker - workers.start]
                blocked = np.maximum(own[_BLOCKED], frozen)
                own[:, frozen > 0] = 0
                own[_BLOCKED] = blocked
    return states, tiles


def _worker_cells(shares: Floats, height: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Characters and ink numbers, by worker, row and column.

    A column is as tall as the worker was busy, and drawn as what it did most.
    """
    unknown = np.isnan(shares[0])
    shares = np.fmax(shares, 0)
    # A whole-cell glyph would make a moment's wait look like a problem.
    state = np.where(shares.max(axis=0) >= 0.25, shares.argmax(axis=0), _DECODING)[:, None]
    heights = np.minimum(shares.sum(axis=0), 1) / _headroom(height)
    rows = charts.eighths(np.ceil(heights * height * 8 - 0.05), height)
    glyphs = np.array([GLYPHS[key] for key, _, _ in _STATES], object)[state]
    characters = np.where((state == _DECODING) | (rows == 0), charts.EIGHTHS[rows], glyphs)
    inks = np.where(rows == 0, _UNKNOWN, state)
    idle = (rows[:, -1] == 0) & ~unknown
    characters[:, -1][idle], inks[:, -1][idle] = GLYPHS["idle"], _IDLE
    return characters, inks
