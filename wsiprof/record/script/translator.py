"""Sorts a command's processes into lanes, and hands each message to its lane."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from wsiprof import events as ev
from wsiprof.record.script import messages as m
from wsiprof.record.script.changes import Changes
from wsiprof.record.script.lane import Lane
from wsiprof.record.script.loops import LoopNumbers
from wsiprof.record.script.processes import Processes, Report
from wsiprof.record.script.slides import SlidesSeen

_MAX_ORPHANS = 200_000
_NOTHING_SEEN = (
    "no DataLoader, model or slide read was seen. The command must run Python 3.9 or later"
    " without -I, -E or -S, and keep the PYTHONPATH that it is given;"
    " wsiprof.stage marks other loops"
)

_REMEMBERED = 4096


class Translator:
    """A process that runs a loader or a model is a lane. Its children read for it."""

    def __init__(self, origin: int, root: int, changes: Sequence[str] = ()) -> None:
        self._origin, self._root = origin, root
        self._changes = Changes(changes)
        self._events: list[ev.Event] = []
        self._slides_seen = SlidesSeen()
        self._loop_numbers = LoopNumbers()
        self._processes = Processes(self._events.append)
        self._reads: dict[tuple[int, int], list[m.Reads]] = defaultdict(list)
        self._lanes: dict[int, Lane] = {}
        self._lane_pids: dict[int, int] = {}
        self._by_pid: dict[int, Lane] = {}
        self._hellos: dict[int, m.Hello] = {}
        self._forget_at = _REMEMBERED
        self._orphans: dict[int, list[m.Message]] = defaultdict(list)
        self._orphan_count = self._forgotten = 0
        self._failed: set[str] = set()

    def translate(self, messages: list[m.Message], now: int) -> list[ev.Event]:
        for message in messages:
            message.t -= self._origin
            if isinstance(message, m.Span):
                message.start -= self._origin
            if isinstance(message, m.Pass):
                message.launched -= self._origin
            elif isinstance(message, m.Job):
                message.slides = self._reads.pop((message.pid, message.thread), [])
            self._route(message)
        for lane in self._lanes.values():
            lane.tick(now)
        self._processes.tick(now)
        return self._take()

    def finish(self, now: int, succeeded: bool, stopped_at: int | None = None) -> list[ev.Event]:
        if not any(lane.started for lane in self._lanes.values()):
            self._count_what_was_held(now)
        for lane in self._lanes.values():
            lane.finish(succeeded, stopped_at)
        self._processes.tick(now, all_ended=True)
        self._events += self._changes.finish(now)
        if not any(lane.started for lane in self._lanes.values()):
            self._events += (overviews := self._slides_seen.overviews())
            text = _NOTHING_SEEN if succeeded else "the command ended before any loop was seen"
            if not (succeeded and overviews):
                self._events.append(ev.Notice(t=now, message=text))
        return self._take()

    def _count_what_was_held(self, now: int) -> None:
        if not self._lanes and self._orphans:  # A script that only reads.
            held = sorted(itertools.chain(*self._orphans.values()), key=attrgetter("t"))
            lane = self._open_lane(self._root, held[0].t)
            for message in held:
                lane.add(message)
        for lane in self._lanes.values():
            lane.count_what_was_held()
            self._forgotten += lane.forgotten
        if self._forgotten:
            text = f"{self._forgotten:,} reads were left out; with no loop, only so many are kept"
            self._events.append(ev.Notice(t=now, message=text))

    def _take(self) -> list[ev.Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _route(self, message: m.Message) -> None:
        match message:
            case m.Hello():
                self._hellos[message.pid] = message
                if len(self._hellos) > self._forget_at:
                    self._forget_the_dead()
            case _ if isinstance(message, Report):
                self._processes.add(message)
                lane = self._by_pid.get(message.pid)
                is_own = lane and self._lane_pids[lane.number] == message.pid
                if lane and is_own and isinstance(message, m.Exiting):
                    lane.end_process()
            case m.Reads():
                self._reads[message.pid, message.thread].append(message)
            case m.Slide():
                self._slides_seen.describe(message)
            case m.Changed():
                self._events += self._changes.hear(message)
            case m.Dropped():
                self._events.append(ev.Dropped(t=message.t, count=message.count, tiles=0))
            case m.HookFailed() if message.subject not in self._failed:
                self._failed.add(message.subject)
                text = f"the hook for {message.subject} failed and is off: {message.reason}"
                self._events.append(ev.Notice(t=message.t, message=text))
            case m.HookFailed():
                pass
            case m.Loader() | m.Model() | m.Pass():
                self._add_to_own_lane(message)
            case _:
                if lane := self._lane_for(message):
                    lane.add(message)
                elif self._orphan_count < _MAX_ORPHANS:
                    self._orphan_count += 1
                    self._orphans[message.pid].append(message)
                else:
                    self._forgotten += isinstance(message, m.Job)

    def _forget_the_dead(self) -> None:
        """A cohort's loaders start workers by the hundred thousand. The latest may yet be heard."""
        for pid in list(self._hellos)[: -_REMEMBERED // 2]:
            if pid not in self._lane_pids.values() and not Path(f"/proc/{pid}").exists():
                del self._hellos[pid]
                self._by_pid.pop(pid, None)
        self._forget_at = len(self._hellos) + _REMEMBERED // 2

    def _lane_for(self, message: m.Message) -> Lane | None:
        hello = self._hellos.get(message.pid)
        if message.pid in self._by_pid or hello is None:
            return self._by_pid.get(message.pid)
        # A loader's worker can report before its loader does, and must wait for that.
        for_loader = isinstance(message, m.Job) and message.place == "loader"
        return None if for_loader else self._by_pid.get(hello.parent)

    def _add_to_own_lane(self, message: m.Loader | m.Model | m.Pass) -> None:
        lane = self._by_pid.get(message.pid)
        if lane is None or self._lane_pids[lane.number] != message.pid:
            lane = self._open_lane(message.pid, message.t)
            self._adopt_orphans()
        lane.add(message)
        if isinstance(message, m.Loader):
            self._by_pid.update(dict.fromkeys(message.workers, lane))
            self._adopt_orphans()

    def _adopt_orphans(self) -> None:
        for pid in list(self._orphans):
            if self._lane_for(self._orphans[pid][-1]):
                messages = self._orphans.pop(pid)
                self._orphan_count -= len(messages)
                for message in messages:
                    self._route(message)

    def _open_lane(self, pid: int, time: int) -> Lane:
        """A rank gets its own number. A lane whose process has ended is taken over."""
        hello = self._hellos.get(pid)
        wanted = [] if hello is None or hello.rank is None else [hello.rank]
        number = next(
            number
            for number in itertools.chain(wanted, itertools.count())
            if number not in self._lane_pids
            or not Path(f"/proc/{self._lane_pids[number]}").exists()
        )
        if number not in self._lanes:
            self._lanes[number] = Lane(
                number, self._loop_numbers, self._slides_seen, self._events.append
            )
        self._lanes[number].end_process()
        self._lane_pids[number], self._by_pid[pid] = pid, self._lanes[number]
        self._events.append(ev.LaneStarted(t=time, lane=number, pid=pid))
        return self._lanes[number]
