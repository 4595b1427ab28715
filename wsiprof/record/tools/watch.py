"""Looks once at each process of a watched job that runs a model."""

import os
from collections.abc import Iterable

from wsiprof import events as ev
from wsiprof.events.command import ToolJob
from wsiprof.probes.job_family import invocation_of
from wsiprof.record.tools.jobs import Doubt, NotYet, recognise
from wsiprof.units import SECOND

_RETRY_NS = 2 * SECOND


class ToolWatch:
    """A second job leaves it open which the verdict is about, so no third is looked for."""

    def __init__(self) -> None:
        self._unjudged: dict[int, int] = {}
        self._due: dict[int, int] = {}
        self._jobs: set[ToolJob] = set()

    def hear(self, events: Iterable[ev.Event], now: int) -> list[ev.Event]:
        for event in events:
            if isinstance(event, ev.LaneStarted):
                self._unjudged[event.lane] = event.pid
                self._due.pop(event.lane, None)
            elif isinstance(event, ev.EngineReady) and event.engine.has_model:
                self._due[event.lane] = now
        lanes = [lane for lane, due in self._due.items() if due <= now and lane in self._unjudged]
        jobs = (self._look(lane, now) for lane in lanes if len(self._jobs) < 2)
        return [ev.ToolRecognised(t=now, job=job) for job in jobs if job]

    def _look(self, lane: int, now: int) -> ToolJob | None:
        """The job, if it is a new one."""
        pid = self._unjudged.pop(lane)
        if (process := invocation_of(pid)) is None:
            return None
        try:
            job = recognise(process, os.environ)
        except NotYet:
            self._unjudged[lane], self._due[lane] = pid, now + _RETRY_NS
            return None
        except Doubt:
            return None
        is_new = job not in self._jobs
        self._jobs.add(job)
        return job if is_new else None
