"""Asks for stack dumps when a stall begins."""

from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import Event, SystemSample
from wsiprof.probes.stacks import StackProbe
from wsiprof.units import SECOND

# Dumps take CPU from the run and room in the session, so a run of many stalls gets ever fewer.
_PAUSE_PER_DUMP_NS = SECOND // 2


class StallWatch:
    def __init__(self, stacks: StackProbe, timeline: Timeline) -> None:
        self._stacks = stacks
        self._timeline = timeline
        self._dumped: dict[int, int] = {}
        self._dumps = self._not_before = 0

    def add(self, event: Event) -> None:
        if not isinstance(event, SystemSample):
            return
        for lane in self._timeline.all_lanes:
            number = lane.number
            stall = lane.detector.stalls[-1] if lane.detector.stalls else None
            is_new = stall and stall.end is None and stall.noticed != self._dumped.get(number)
            if stall and is_new and event.t >= self._not_before:
                self._dumped[number] = stall.noticed
                self._not_before = event.t + self._dumps * _PAUSE_PER_DUMP_NS
                self._dumps += 1
                self._stacks.dump(number, stall.stopped)
