"""What the workers were doing while the loop waited for them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.metrics import spans
from wsiprof.analysis.metrics.workers import TimeSplit, weighted_split
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats, ratio, total
from wsiprof.analysis.timeline.stalls import Stall


@dataclass(frozen=True)
class Wait:
    """The loader wait by what was going on, in shares of the span. The first five add up to it.

    `split` weighs each job by how much of the wait it covers, so that a healthy hour does not
    dilute a bad minute. `in_storage` is the share of job time in calls that may wait for storage,
    and `in_opens` the part that opens slides. The `cpu_in` shares are of their CPU time.
    `in_collate` is the share of job time in a collate function but off a core.
    `busy` is the mean share of workers that were in a job.
    """

    on_jobs: float
    on_frozen: float
    on_dead: float
    on_startup: float
    unexplained: float
    split: TimeSplit | None = None
    in_storage: float = 0
    in_opens: float = 0
    cpu_in_reads: float = 1
    cpu_in_transform: float = 0
    cpu_in_collate: float = 0
    cpu_in_gc: float = 0
    in_collate: float = 0
    busy: float = 0


def explain_wait(lane: Lane, start: int, end: int) -> Wait:
    jobs = lane.jobs
    rows = jobs.between(start, end)
    began, ended = jobs["start"][rows], jobs["t"][rows]
    lengths = np.maximum(1, ended - began)
    stalls = [stall for stall in lane.detector.interruptions if stall.start < end]
    dead = _stall_spans([stall for stall in stalls if stall.dead], end)
    frozen = _stall_spans([stall for stall in stalls if not stall.dead], end)
    starting = slide_changes(lane, start, end)
    if lane.head.origin.times_loaders and lane.engine and not lane.engine.workers:
        # With no workers to start, a wait that goes on is for the loop's own reads.
        starting = starting[:, starting[1] <= lane.batches_end]
    # Jobs that are still running are unknown, so the last job's length is given the benefit.
    recent = np.array([[end - lengths[np.isnan(jobs["merged"][rows])].max(initial=0)], [end]])

    turns = lane.batches.around(start, end)
    slices = np.array([lane.batches[name][turns] for name in ("start", "t")])
    merged = slices[:, lane.batches["merged"][turns] > 1]

    marks = [np.array([start, end], np.float64), began, ended, *dead, *frozen, *starting, *recent]
    marks += [*(slices if lane.head.origin.sampled else merged)]
    edges = np.unique(np.clip(np.concatenate(marks), start, end))
    waited = np.nan_to_num(spans.stage_ns(lane, edges)["loader_wait"])
    # Of merged batches it is known how long they waited with no job running, but not when.
    idle = starting_up = 0.0
    if merged.size:
        without_jobs = spans.merged_ns(lane, "idle_wait_ns", edges)
        waited, idle = np.maximum(0, waited - without_jobs), without_jobs.sum() / (end - start)
        starting_up = spans.merged_ns(lane, "startup_wait_ns", edges).sum() / (end - start)
    left = np.ones(len(waited), bool)

    def claim(during: Floats) -> NDArray[np.bool_]:
        taken = left & (_open_count(during, edges) > 0)
        left[taken] = False
        return taken

    on_dead, on_frozen = claim(dead), claim(frozen)
    in_jobs = np.hstack([[began, ended], merged])
    if lane.head.origin.sampled:  # When in its slice of time a job ran is not known.
        has_job = np.isin(slices[1], jobs["t"][jobs.around(start, end)])
        in_jobs = np.hstack([slices[:, has_job], merged])
    on_jobs, on_startup, on_recent = map(claim, (in_jobs, starting, recent))
    so_far = np.concatenate([[0], np.cumsum(np.where(on_jobs, waited, 0))])
    covered = np.interp(ended, edges, so_far) - np.interp(began, edges, so_far)
    # A job that was frozen looks blocked, and would be taken for slow storage.
    for first, last in np.hstack([dead, frozen]).T:
        covered[(began < last) & (ended > first)] = 0
    weights, wall = covered / lengths, float(covered.sum())
    storage, read_cpu = jobs["storage_ns"][rows], np.nan_to_num(jobs["read_cpu_ns"][rows])
    storage = np.where(np.isnan(storage), jobs["read_ns"][rows] - read_cpu, storage)
    in_reads, in_collate, in_gc = (
        min(
            1.0,
            ratio(total(weights * jobs[name][rows]), total(weights * jobs["cpu_ns"][rows])) or 0,
        )
        for name in ("read_cpu_ns", "collate_cpu_ns", "gc_ns")
    )
    collating = jobs["collate_ns"][rows] - jobs["collate_cpu_ns"][rows]
    opens = lane.opens
    opened = opens.between(start, end)
    opening = ratio(total(opens["t"][opened] - opens["start"][opened]), total(lengths)) or 0
    engine = lane.engine_during(start, end)
    workers = max(1, engine.workers if engine else 0)
    split = weighted_split(lane, rows, weights)
    in_storage = max(0.0, (ratio(total(weights * storage), wall) or 0) + opening)
    if split and engine and engine.decode == "gpu":
        # A thread that waits for the GPU's decoder is at work.
        blocked = min(split.blocked, in_storage)
        split = replace(split, cpu=split.cpu + split.blocked - blocked, blocked=blocked)

    times_dataset = lane.head.origin.times_dataset
    has_no_stacks = lane.head.origin.sampled and np.isnan(jobs["transform_ns"][rows]).all()
    is_divided = times_dataset and not has_no_stacks

    def share(mask: NDArray[np.bool_]) -> float:
        return float(waited[mask].sum()) / (end - start)

    return Wait(
        on_jobs=share(on_jobs | on_recent),
        on_frozen=share(on_frozen),
        on_dead=share(on_dead),
        on_startup=share(on_startup) + float(starting_up),
        unexplained=share(left) + float(idle - starting_up),
        split=split,
        in_storage=in_storage,
        in_opens=opening,
        cpu_in_reads=in_reads if times_dataset else 1,
        cpu_in_transform=max(0.0, 1 - in_reads - in_collate - in_gc) if is_divided else 0,
        cpu_in_collate=in_collate,
        cpu_in_gc=in_gc,
        in_collate=ratio(total(weights * collating), wall) or 0,
        busy=ratio(wall, workers * so_far[-1]) or 0,
    )


def wait_causes(lane: Lane) -> dict[str, Floats]:
    """Columns for what `explain_wait` could no longer tell of batches once they are merged."""
    batches, jobs = lane.batches, lane.jobs
    if lane.head.origin.sampled or not (new := np.isnan(batches["idle_wait_ns"])).any():
        return {}
    starts, ends = batches["start"][new], batches["t"][new]
    rows = jobs.between(starts[0], np.inf)
    in_jobs = np.array([jobs["start"][rows], jobs["t"][rows]])
    edges = np.unique(np.concatenate([starts, ends, in_jobs.ravel()]))
    if len(edges) < 2:
        return {}
    waited = np.nan_to_num(spans.stage_ns(lane, edges)["loader_wait"])
    so_far = np.concatenate([[0], np.cumsum(np.where(_open_count(in_jobs, edges), 0, waited))])
    idle = (np.interp(ends, edges, so_far) - np.interp(starts, edges, so_far)).round()
    staged = np.nansum([batches[f"{stage}_ns"][new] for stage in spans.LOOP_STAGES], axis=0)
    is_first = batches["index"][new] == 0
    # The jobs that were running during the latest batches may not have been reported yet.
    settled = np.where(ends < lane.now - RECENT_NS, 1, np.nan)
    found = {
        "idle_wait_ns": idle * settled,
        "startup_wait_ns": np.where(is_first, idle, 0),
        "between_ns": np.where(is_first, ends - starts - staged, 0),
    }
    columns = {name: batches[name].copy() for name in found}
    for name, values in found.items():
        columns[name][new] = values
    return columns


def slide_changes(lane: Lane, start: int, end: int) -> Floats:
    """The starts and the ends of the loop's turns that bring a slide's first batch."""
    batches = lane.batches
    rows = batches.around(start, end)
    first = (batches["index"][rows] == 0) & np.isnan(batches["merged"][rows])
    turns = np.array([batches["start"][rows][first], batches["t"][rows][first]])
    if done := batches.count_until(end):
        opened, last = lane.slides.get(int(batches["slide"][done - 1])), batches["t"][done - 1]
        ends = lane.loader_ends
        exhausted = ends.count_until(end) > ends.count_until(last - 1)
        if exhausted or (opened and batches["index"][done - 1] + 1 == opened.facts.batches):
            turns = np.hstack([turns, [[last], [end]]])
    return turns


def _stall_spans(stalls: list[Stall], now: int) -> Floats:
    pairs = [(stall.start, now if stall.end is None else stall.end) for stall in stalls]
    return np.array(pairs, np.float64).reshape(-1, 2).T


def _open_count(intervals: Floats, edges: Floats) -> NDArray[np.intp]:
    """How many of the intervals, given as starts and ends, cover each span between the edges."""
    starts, ends = (np.sort(times).searchsorted(edges[:-1], side="right") for times in intervals)
    return starts - ends
