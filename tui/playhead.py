"""Where in a run the viewer is looking, and how that moves. The same for live and replay."""

from wsiprof.analysis.timeline.lane import Lane
from wsiprof.units import SECOND

SPEEDS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0)
SPANS = tuple(
    int(seconds * SECOND)
    for seconds in (0.1, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 900, 3600, 14400, 86400)
)
_FOLLOW_SPANS = tuple(seconds * SECOND for seconds in (10, 15, 20, 30, 45, 60))
# Start-up has little to show, so playback crosses it in this long.
_STARTUP_PLAY_SECONDS = 1.5


class Playhead:
    """With no position of its own it follows the newest moment, which may be the run's end."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._position: int | None = None
        self._span: int | None = None
        self.playing = False
        self.speed = 1.0

    @property
    def following(self) -> bool:
        return self._position is None

    @property
    def at(self) -> int:
        # Another rank's run may be shorter than the one in which the position was chosen.
        now = self.lane.now
        return now if self._position is None else min(now, self._position)

    @property
    def axis(self) -> tuple[int, int]:
        """The start and end of the time that charts show. They end at the playhead."""
        lane, end = self.lane, self.at
        began = lane.steady_start
        if began is None or end <= began:
            return end - (self._span or _FOLLOW_SPANS[0]), end
        if lane.timeline.status != "running" and (last := lane.accounted_until(end)) > began:
            end = last
            if self.following and self._span is None:
                return began, end
        fitting = next((span for span in _FOLLOW_SPANS if span >= end - began), _FOLLOW_SPANS[-1])
        return end - (self._span or fitting), end

    @property
    def recent_axis(self) -> tuple[int, int]:
        """The axis for the workers' lanes, which need more detail unless the user has zoomed."""
        start, end = self.axis
        return start if self._span else max(start, end - _FOLLOW_SPANS[0]), end

    def advance(self, seconds: float) -> None:
        if self._position is None or not self.playing:
            return
        began = self.lane.steady_start or 0
        position = self._position + int(seconds * self.speed * SECOND)
        if self._position < began:
            hurried = self._position + int(began * seconds / _STARTUP_PLAY_SECONDS)
            position = max(position, min(began, hurried))
        self.seek(position)
        self.playing = not self.following

    def toggle(self) -> None:
        if not self.following:
            self.playing = not self.playing
        elif self.lane.timeline.status == "running":
            self._position = self.at
        else:
            self._position, self.playing = 0, True

    def seek(self, time: int) -> None:
        """Go to a moment and pause there. Going past the newest one follows it again."""
        self._position = None if time >= self.lane.now else max(0, time)
        self.playing = False

    def step(self, spans: float) -> None:
        start, end = self.axis
        distance = int((end - start) * spans)
        self.seek((min(self.at, end) if distance < 0 else self.at) + distance)

    def zoom(self, direction: int) -> None:
        """In for 1, out for -1, and back to fitting the run for 0."""
        start, end = self.axis
        closer = [span for span in SPANS if span < end - start] or SPANS[:1]
        wider = [span for span in SPANS if span > end - start] or SPANS[-1:]
        self._span = closer[-1] if direction > 0 else wider[0] if direction else None

    def change_speed(self, direction: int) -> None:
        self.speed = SPEEDS[max(0, min(len(SPEEDS) - 1, SPEEDS.index(self.speed) + direction))]

    def show_stall(self, number: int) -> None:
        """Go to where the stall ended, so that all of it is on the screen."""
        self.seek(self._stall_end(number))

    def jump_to_stall(self, direction: int) -> int | None:
        """Go to the next or the previous stall, and return its number if there is one."""
        numbers = range(len(self.lane.detector.stalls))[::direction]
        ahead = (n for n in numbers if (self._stall_end(n) - self.at) * direction > 0)
        if (number := next(ahead, None)) is not None:
            self.show_stall(number)
        return number

    def _stall_end(self, number: int) -> int:
        return self.lane.detector.stalls[number].end or self.lane.now
