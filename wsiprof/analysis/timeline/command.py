"""What is known of a watched command as a whole, apart from any one of its loops."""

from collections.abc import Iterator

from wsiprof import events as ev


class CommandLog:
    """It stays empty for wsiprof's own engine, and for sessions of version 0.1."""

    def __init__(self) -> None:
        self.start: int | None = None
        self.end: int | None = None
        self.parts: list[ev.CommandPart] = []
        #: By lane, the loop that it is in now.
        self.entered: dict[int, ev.LoopEntered] = {}
        self.stacks: list[ev.CommandStacks] = []
        self.totals: ev.CommandTotals | None = None
        self.models: dict[tuple[int, int, str, int | None, int], ev.ModelTotals] = {}
        self.changes: list[ev.SettingChanged] = []
        self.tool_jobs: list[ev.ToolRecognised] = []
        self._work: dict[int, int] = {0: 0}

    def add(self, event: ev.Event) -> bool:
        """Returns whether the event was the log's."""
        match event:
            case ev.CommandPart(name="whole"):
                self.start, self.end = event.start, event.t if event.t > event.start else None
            case ev.CommandPart():
                self.parts.append(event)
            case ev.LoopEntered():
                self._leave(event.lane, event.t)
                self.entered[event.lane] = event
                self._work.setdefault(event.loop, 0)
            case ev.LoopLeft():
                self._leave(event.lane, event.t)
            case ev.CommandStacks():
                self.stacks.append(event)
            case ev.SettingChanged():
                self.changes.append(event)
            case ev.ToolRecognised():
                self.tool_jobs.append(event)
            case ev.CommandTotals():
                self.totals = event
            case ev.ModelTotals():
                self.models[event.loop, event.lane, event.name, event.parameters, event.twin] = (
                    event
                )
                work = event.tiles * (1 if event.parameters is None else event.parameters)
                self._work[event.loop] = max(work, self._work.get(event.loop, 0))
            case _:
                return isinstance(event, ev.PythonStarted)
        return True

    def _leave(self, lane: int, time: int) -> None:
        if entered := self.entered.pop(lane, None):
            self.parts.append(_stay(entered, time))

    def parts_until(self, time: int) -> list[ev.CommandPart]:
        """With the loops that are still running."""
        return [*self.parts, *(_stay(entered, time) for entered in self.entered.values())]

    @property
    def main_loop(self) -> int:
        """The one that a report is about: its model has the most weights times tiles.

        Tiles alone would pick a cheap filter over the whole grid, and time alone a slow one.
        """
        return max(self._work, key=lambda loop: (self._work[loop], loop))

    def has_applied(self, setting: str) -> bool:
        return any(each.setting == setting and each.value is not None for each in self.changes)

    def has_declined(self, setting: str) -> bool:
        return any(each.setting == setting and each.value is None for each in self.changes)

    def would_change_results(self, setting: str) -> bool:
        return any(each.setting == setting and each.for_results for each in self.changes)

    def loop_at(self, time: int) -> int | None:
        """The one that was entered last."""
        stays = (p for p in self.parts_until(time) if p.name == "loop" and p.start <= time)
        latest = max(stays, key=lambda stay: stay.start, default=None)
        return latest.loop if latest else None

    def fold(self, totals: ev.CommandTotals) -> None:
        """`totals` takes the place of all that came before it."""
        self.totals = totals
        self.parts = [part for part in self.parts if part.t > totals.t]
        self.stacks = [stacks for stacks in self.stacks if stacks.t > totals.t]

    def as_events(self) -> Iterator[ev.Event]:
        if self.start is not None:
            yield ev.CommandPart(t=self.end or self.start, start=self.start, name="whole")
        yield from filter(None, [self.totals, *self.changes, *self.tool_jobs])
        for events in (self.parts, self.entered.values(), self.stacks, self.models.values()):
            yield from events


def _stay(entered: ev.LoopEntered, until: int) -> ev.CommandPart:
    whose = {"lane": entered.lane, "loop": entered.loop}
    return ev.CommandPart(t=max(until, entered.t), start=entered.t, name="loop", **whose)
