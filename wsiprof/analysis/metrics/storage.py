"""Telling storage that is short of bandwidth from storage that is slow to answer.

More readers help with the second and not with the first. The two differ in what stays constant
while the jobs' sizes and their overlap vary: the bytes that all the workers get in a second, or
each worker's own wait for a read.
"""

from typing import Literal

import numpy as np

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats

Shortage = Literal["bandwidth", "latency"]
_LEAST_JOBS = 6
_SEVERAL = 1.5
_MOST_JOBS = 2000


def storage_shortage(lane: Lane, start: int, end: int) -> Shortage | None:
    """None where the run's jobs were too alike, or too few, to tell."""
    jobs = lane.jobs
    rows = np.arange(len(jobs))[jobs.between(start, end)]
    rows = rows[np.isnan(jobs["merged"][rows]) & (jobs["bytes_read"][rows] > 0)][-_MOST_JOBS:]
    if len(rows) < _LEAST_JOBS or lane.head.origin.sampled:
        return None
    began, ended, size = (jobs[name][rows] for name in ("start", "t", "bytes_read"))
    lengths = np.maximum(1, ended - began)
    waits = lengths - jobs["cpu_ns"][rows] - np.nan_to_num(jobs["run_queue_ns"][rows])
    edges = np.unique([began, ended])
    moved, readers = (_so_far(began, ended, each, edges) for each in (size / lengths, 1.0))
    together, company = (
        (np.interp(ended, edges, total) - np.interp(began, edges, total)) / lengths
        for total in (moved, readers)
    )
    blocks = np.where(jobs["pixels_decoded"][rows] > 0, jobs["pixels_decoded"][rows], np.nan)
    tiles = np.maximum(1, jobs["tiles"][rows])
    # A job that opens its slide reads the headers too.
    opens = np.sort(lane.opens["t"])
    waits[opens.searchsorted(ended, "right") > opens.searchsorted(began)] = np.nan
    by_request = min(_scatter(waits / blocks), _scatter(waits / tiles), _scatter(waits))
    by_byte, of_all = _scatter(waits / size), _scatter(together)
    if np.median(company) < _SEVERAL:
        # A lone reader that waits for each byte may have filled the link, or only its own stream.
        return "latency" if limit.STORAGE_STEADIER * by_request < min(by_byte, of_all) else None
    own = min(by_request, by_byte)
    if np.isfinite(own) and limit.STORAGE_STEADIER * of_all < own:
        return "bandwidth"
    return "latency" if limit.STORAGE_STEADIER * own < of_all else None


def _so_far(began: Floats, ended: Floats, rates: Floats | float, edges: Floats) -> Floats:
    """At each edge, the sum until then of rates that each last from a start to an end."""
    changes = np.zeros(len(edges))
    np.add.at(changes, edges.searchsorted(began), rates)
    np.subtract.at(changes, edges.searchsorted(ended), rates)
    return np.concatenate([[0], (changes.cumsum()[:-1] * np.diff(edges)).cumsum()])


def _scatter(values: Floats) -> float:
    """The width of the middle four fifths, as a share of the median."""
    values = values[np.isfinite(values)]
    if len(values) < _LEAST_JOBS:
        return np.inf
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    return float((high - low) / middle) if middle > 0 else np.inf
