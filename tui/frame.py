"""All that one redraw may look at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.thresholds import RECENT_NS
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import Floats
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.themes import Palette
from wsiprof.units import SECOND


@dataclass(frozen=True)
class Frame:
    """`palette` is None under NO_COLOR. `loading` means that the file is not all read yet.

    Until it is, a finished session's `saved_summary` stands in for the snapshot.
    `sessions` are those that are open: one, or one for each of a job's ranks.
    """

    snapshot: Snapshot
    recent_axis: tuple[int, int]
    axis: tuple[int, int]
    following: bool
    playing: bool
    speed: float
    loading: bool
    saved_summary: Summary | None
    palette: Palette | None
    sessions: Sequence[Timeline]

    @property
    def lane(self) -> Lane:
        """The one that is shown."""
        return self.snapshot.lane

    @property
    def timeline(self) -> Timeline:
        """The run that it is a lane of."""
        return self.lane.timeline

    @property
    def scope(self) -> str:
        snapshot, window = self.snapshot, self.snapshot.window
        if snapshot.is_final:
            return "whole run"
        if window and self.lane.is_merged(snapshot.at - RECENT_NS, snapshot.at - 1):
            seconds = f"{(window.end - window.start) / SECOND:.0f} s"
            return f"{seconds}, rolled up" if snapshot.is_merged else f"last {seconds}"
        return "last 10 s"

    @property
    def lanes(self) -> list[Lane]:
        return [lane for session in self.sessions for lane in session.running_lanes]

    def edges(self, columns: int, axis: tuple[int, int] | None = None) -> Floats:
        """The times that divide the axis into chart columns."""
        start, end = axis or self.axis
        columns = max(1, columns)
        step = (end - start) / columns
        if not self.snapshot.is_final:
            # On a fixed grid, columns scroll instead of shimmering.
            end = int(end // step * step)
        return end - step * np.arange(columns, -1, -1)
