"""The fold: a run's events, sorted into series and facts that can be asked about any moment."""

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.timeline.command import CommandLog
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.readings import MergedRows
from wsiprof.analysis.timeline.series import Series, unpack
from wsiprof.events.facts import Run

SCOPES = ("host", "cgroup")
SYSTEM_TABLE = "system_sample"
#: Version 0.1 put a limit with this subject in rolled-up sessions. It says nothing of the run.
OLD_PACKING_LIMIT = "packed readings"
_SYSTEM_FIELDS = (
    *("t", "cpu_ns", "rss_bytes", "minor_faults", "major_faults"),
    *("others_cpu_ns", "others_kernel_ns", "steal_ns", "quota_periods", "throttled_periods"),
)
_MAX_LANES = 64
_NO_PRESSURE = ev.Pressure()
# Any lane's stall may begin or end with these.
_FOR_EVERY_LANE = frozenset({ev.SystemSample, ev.End})


class Timeline:
    """A run: what its loops have in common, and a `Lane` for each. Only its own methods change it.

    `head` is what was known when the run began, and `revision` counts the events added.
    A watched command may run several `loops`, each with lanes of its own. `lanes` are those of
    its main loop, which is what everything else here describes.
    """

    def __init__(self, run: Run) -> None:
        # A finished session's head also holds what its events say, and they will say it again.
        self.head = msgspec.structs.replace(
            run,
            machine=msgspec.structs.replace(run.machine, gpu=None),
            slide_paths=[*run.slide_paths] if run.origin.plans_slides else [],
            slides=[],
            limits={},
        )
        self.loops: dict[int, dict[int, Lane]] = {}
        self.lanes = self._lanes_of(0)
        self.now = self.revision = 0
        self._recording = False
        self._clear()

    def restart(self) -> None:
        """Forget every event, since the session has been written anew."""
        self._clear()
        self.lanes = self.loops[0]
        for lane in self.all_lanes:
            lane.clear()

    def _lanes_of(self, loop: int) -> dict[int, Lane]:
        if loop not in self.loops:
            # Events name lane 0 unless they say otherwise, so every loop has it.
            self.loops[loop] = {0: Lane(self, 0, loop)}
        return self.loops[loop]

    def _clear(self) -> None:
        self.end: ev.End | None = None
        self.command = CommandLog()
        self.limits: dict[str, str] = {}
        self.messages: list[ev.Event] = []
        #: By lane and slide.
        self.failed_tiles: dict[tuple[int, int], list[tuple[int, int]]] = {}
        pressures = [
            f"{scope}_{name}" for scope in SCOPES for name in ev.Pressure.__struct_fields__
        ]
        self.system = Series([*_SYSTEM_FIELDS, *pressures, "blocked_workers"])

    def set_recording(self, recording: bool) -> None:
        """For the owner to keep up: events cannot tell a live run from a killed one."""
        self._recording = recording

    def add(self, event: ev.Event) -> None:
        self.revision += 1
        if event.t > self.now:
            self.now = event.t
        lanes = self._lanes_of(event.loop)
        if event.lane not in lanes:
            lanes[event.lane] = Lane(self, event.lane, event.loop)
        if type(event) in _FOR_EVERY_LANE:
            for lane in self.all_lanes:
                lane.add(event)
        elif lanes[event.lane].add(event):
            return
        elif self.command.add(event):
            self.lanes = self._lanes_of(self.command.main_loop)
            return
        self._add_own(event)

    def _add_own(self, event: ev.Event) -> None:
        match event:
            case ev.SystemSample():
                row = [getattr(event, name) for name in _SYSTEM_FIELDS]
                for pressure in (event.host, event.cgroup):
                    row += msgspec.structs.astuple(pressure or _NO_PRESSURE)
                self.system.append([*row, len(event.blocked_pids)])
            case ev.SlideTaken():
                self._list_slide(event)
            case ev.TilesFailed():
                # A slide that is cut off fails batch after batch, and is told of once.
                if (event.lane, event.slide) not in self.failed_tiles:
                    coords = self.failed_tiles[event.lane, event.slide] = []
                    self.messages.append(msgspec.structs.replace(event, coords=coords))
                self.failed_tiles[event.lane, event.slide] += event.coords
            case ev.Limit():
                if event.subject != OLD_PACKING_LIMIT:
                    self.limits[event.subject] = event.reason
            case ev.End():
                self.end = event
            case ev.PackedRows():
                if event.table == SYSTEM_TABLE:  # Any other is a later release's.
                    self.system.load(unpack(event.rows, event.columns))
            case _:
                self.messages.append(event)

    def _list_slide(self, taken: ev.SlideTaken) -> None:
        """Lanes' events may cross, and a finished session's head has the slide already."""
        paths = self.head.slide_paths
        if len(paths) <= taken.slide <= len(paths) + _MAX_LANES:
            paths += [taken.path] * (taken.slide + 1 - len(paths))
        if 0 <= taken.slide < len(paths):
            paths[taken.slide] = taken.path
            self.messages.append(taken)

    def merge_system_rows(self, merged: MergedRows) -> None:
        self.system.load(merged.columns)

    def drop_messages(self, kind: type[ev.Event]) -> None:
        self.messages = [event for event in self.messages if not isinstance(event, kind)]

    @property
    def run(self) -> Run:
        """The run's description, with all that the events have added to it."""
        slides = [opened.facts for opened in self.all_slides]
        first = self.first_lane if self.first_lane.engine else self.running_lanes[0]
        libraries = (first.engine and first.engine.libraries) or self.head.machine.libraries
        return msgspec.structs.replace(
            self.head,
            machine=msgspec.structs.replace(self.head.machine, gpu=first.gpu, libraries=libraries),
            engine=first.engine,
            slide_paths=self.head.slide_paths or [slide.path for slide in slides],
            slides=slides,
            limits=dict(self.limits),
        )

    @property
    def all_slides(self) -> list[ev.SlideOpened]:
        """Every lane's, each once."""
        slides = {n: opened for lane in self.lanes.values() for n, opened in lane.slides.items()}
        return [slides[number] for number in sorted(slides)]

    @property
    def all_lanes(self) -> list[Lane]:
        """Of every loop."""
        return [lane for lanes in self.loops.values() for lane in lanes.values()]

    @property
    def first_lane(self) -> Lane:
        """The only one, in a run of one loop."""
        return self.lanes[0]

    @property
    def running_lanes(self) -> list[Lane]:
        """The lanes whose loop has begun, or else the first."""
        lanes = [self.lanes[number] for number in sorted(self.lanes)]
        return [lane for lane in lanes if lane.steady_start is not None] or [self.first_lane]

    @property
    def status(self) -> ev.Status:
        if self.end:
            return self.end.status
        return "running" if self._recording else "interrupted"
