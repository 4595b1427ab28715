"""The sums of each slide's batches and jobs, kept up as rows arrive."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from wsiprof.analysis.timeline.series import Series
from wsiprof.events.rollups import SlideTally

_NOTHING = SlideTally()


class SlideTallies:
    """They outlast the rows, which a roll-up merges across slides."""

    def __init__(self, batches: Series, jobs: Series) -> None:
        self._batches, self._jobs = batches, jobs
        self.start_from({})

    def start_from(self, counted: Mapping[int, SlideTally]) -> None:
        """`counted` has the sums of the rows that are there already."""
        self._tallies = dict(counted)
        self._batches_counted, self._jobs_counted = len(self._batches), len(self._jobs)

    @property
    def by_slide(self) -> Mapping[int, SlideTally]:
        if self._batches_counted < len(self._batches):
            self._count_batches(slice(self._batches_counted, None))
        if self._jobs_counted < len(self._jobs):
            self._count_jobs(slice(self._jobs_counted, None))
        self._batches_counted, self._jobs_counted = len(self._batches), len(self._jobs)
        return self._tallies

    def share_out(self, shares: Iterable[tuple[int, int, int]]) -> None:
        """Move tiles from the slide that their batches named to their own, with their time."""
        for named, own, tiles in shares:
            giver, taker = (self.by_slide.get(slide, _NOTHING) for slide in (named, own))
            part = tiles / giver.tiles if giver.tiles > tiles else 1
            moved = {name: round(getattr(giver, name) * part) for name in ("loop_ns", "wait_ns")}
            for slide, tally, sign in ((named, giver, -1), (own, taker, 1)):
                sums = {name: getattr(tally, name) + sign * n for name, n in moved.items()}
                self._tallies[slide] = replace(tally, tiles=tally.tiles + sign * tiles, **sums)

    def _count_batches(self, rows: slice) -> None:
        slides, starts, ends, tiles, waits = (
            np.nan_to_num(self._batches[name][rows])
            for name in ("slide", "start", "t", "tiles", "loader_wait_ns")
        )
        firsts = np.flatnonzero(np.diff(slides, prepend=np.nan))
        amounts = np.array([tiles, ends - starts, waits])
        sums = np.add.reduceat(amounts, firsts, axis=1).T.tolist()
        for (first, stop), (count, spent, wait) in zip(
            pairwise([*firsts.tolist(), len(slides)]), sums, strict=True
        ):
            old, start = self._tallies.get(int(slides[first]), _NOTHING), int(starts[first])
            self._tallies[int(slides[first])] = SlideTally(
                tiles=old.tiles + int(count),
                batches=old.batches + stop - first,
                loop_ns=old.loop_ns + int(spent),
                wait_ns=old.wait_ns + int(wait),
                job_ns=old.job_ns,
                since=old.since if old.batches and old.end == start else start,
                end=int(ends[stop - 1]),
            )

    def _count_jobs(self, rows: slice) -> None:
        slides, which = np.unique(self._jobs["slide"][rows], return_inverse=True)
        spent = np.bincount(which, self._jobs["t"][rows] - self._jobs["start"][rows])
        for slide, more in zip(map(int, slides), map(int, spent), strict=True):
            old = self._tallies.get(slide, _NOTHING)
            self._tallies[slide] = replace(old, job_ns=old.job_ns + more)
