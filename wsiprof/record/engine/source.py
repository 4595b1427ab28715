"""A recording's engines, one for each lane, as a single source of events."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import msgspec

from wsiprof.events import (
    Emit,
    End,
    Event,
    LaneEnded,
    Output,
    Phase,
    RunClock,
    SlideFailed,
    SlideOpened,
    TilesFailed,
    codec,
)
from wsiprof.events.facts import Run
from wsiprof.inputs.slide_files import original_of
from wsiprof.protocol import RunRequest
from wsiprof.record.engine.process import EngineProcess
from wsiprof.record.stop_requests import StopRequests
from wsiprof.record.workset import Workset
from wsiprof.system import children, shortages
from wsiprof.units import plural

# Time to end the batch in hand and save finished slides. Slurm allows 30 s by default.
_STOP_GRACE_SECONDS = 10.0
_MAX_OUTPUT_LINES = 500
_MAX_OUTPUT_CHARACTERS = 500


@dataclass
class _Lane:
    """`reported` is how the engine said that it ended, and `end` is set once it has gone."""

    number: int
    process: EngineProcess
    reported: End | None = None
    end: End | None = None
    last_output: str = ""
    lacks_threads: bool = False


class EngineSource:
    """`paths` are where the run's slides are read from, which may be staged copies.

    `observe` is shown each event that an engine sends. The first of the `stops` asks the engines
    to end, and the second kills them.
    """

    def __init__(
        self,
        run: Run,
        workset: Workset,
        paths: list[str],
        clock: RunClock,
        observe: Emit,
        stops: StopRequests,
    ) -> None:
        self._clock, self._observe, self._stops = clock, observe, stops
        self._kill_at: float | None = None
        self._output_lines = 0
        self._lanes: list[_Lane] = []
        self._lost = {"slide": 0, "tile": 0}
        self.began = False
        with ExitStack() as stack:
            queue = os.memfd_create("wsiprof-queue")
            stack.callback(os.close, queue)
            for request in _requests(run, workset, paths, queue):
                process = stack.enter_context(closing(EngineProcess(clock, shared_fd=queue)))
                self._lanes.append(_Lane(request.lane, process))
                process.assign(request)
            self.close = stack.pop_all().close

    @property
    def pids(self) -> list[int]:
        return [lane.process.pid for lane in self._lanes]

    def exited(self) -> bool:
        return all(lane.process.exit_code is not None for lane in self._lanes)

    def events(self) -> Iterator[Event]:
        for lane in [lane for lane in self._lanes if not lane.end]:
            exited = lane.process.exit_code is not None
            for event in (*self._sent(lane), *self._printed(lane)):
                yield msgspec.structs.replace(event, lane=lane.number) if lane.number else event
            if exited:
                yield from self._close_lane(lane)

    def wait(self, seconds: float) -> None:
        if self._stops.count or self._refused:
            self._stop(at_once=self._stops.count != 1)
        time.sleep(seconds)

    def _stop(self, at_once: bool) -> None:
        """Ask first. A later call kills them, if `at_once` or if their time is up."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + _STOP_GRACE_SECONDS
            for lane in self._lanes:
                lane.process.ask_to_stop()
        elif at_once or time.monotonic() > self._kill_at:
            for lane in self._lanes:
                lane.process.kill()

    @property
    def _refused(self) -> bool:
        """A setting that one lane refuses ends them all."""
        return any(lane.end and lane.end.rejected for lane in self._lanes)

    def ending(self) -> End:
        ends = {lane.number: lane.end for lane in self._lanes if lane.end}
        now = self._clock.now()
        failed = {number: end for number, end in ends.items() if end.status == "failed"}
        if failed and (self._refused or len(ends) == 1):
            first = next((end for end in ends.values() if end.rejected), ends[0])
            return msgspec.structs.replace(first, t=now, rejected=first.rejected and not self.began)
        if not failed and any(end.status == "interrupted" for end in ends.values()):
            return End(t=now, status="interrupted")
        problems = [f"lane {number}: {end.message}" for number, end in failed.items()]
        if losses := [plural(count, noun) for noun, count in self._lost.items() if count]:
            # A slide also fails for want of coordinates, a spacing or room for its embeddings.
            problems.append(f"{' and '.join(losses)} could not be processed")
        return End(
            t=now,
            status="failed" if problems else "complete",
            message="; ".join(problems) or None,
            traceback=next((end.traceback for end in failed.values() if end.traceback), None),
        )

    def _sent(self, lane: _Lane) -> Iterator[Event]:
        for event in filter(None, map(codec.decode, lane.process.events.lines())):
            self._observe(event)
            if isinstance(event, End):
                lane.reported = event
            elif isinstance(event, SlideOpened):  # The engine may have read a staged copy.
                path = str(original_of(event.facts.path))
                facts = msgspec.structs.replace(event.facts, path=path)
                yield msgspec.structs.replace(event, facts=facts)
            else:
                self.began |= isinstance(event, Phase) and event.name == "steady"
                self._lost["slide"] += isinstance(event, SlideFailed)
                self._lost["tile"] += len(event.coords) if isinstance(event, TilesFailed) else 0
                yield event

    def _printed(self, lane: _Lane) -> Iterator[Event]:
        for line in lane.process.output.lines():
            if text := line.decode(errors="replace").rstrip()[:_MAX_OUTPUT_CHARACTERS]:
                lane.last_output = text
                lane.lacks_threads |= shortages.lacks_threads(text)
                self._output_lines += 1
                if self._output_lines <= _MAX_OUTPUT_LINES:
                    yield Output(t=self._clock.now(), text=text)

    def _close_lane(self, lane: _Lane) -> Iterator[Event]:
        now, code = self._clock.now(), lane.process.exit_code or 0
        if lane.reported:
            lane.end = lane.reported
        elif lane.lacks_threads and not self._kill_at:  # OpenBLAS then sends itself SIGINT.
            lane.end = End(t=now, status="failed", message=shortages.out_of_processes())
        elif self._kill_at or -code in children.STOP_SIGNALS:
            lane.end = End(t=now, status="interrupted")
        else:
            last_words = f" after printing: {lane.last_output}" if lane.last_output else ""
            message = f"the engine {lane.process.describe_end()}{last_words}"
            lane.end = End(t=now, status="failed", message=message)
        if len(self._lanes) > 1:
            end = lane.end
            yield Phase(t=now, lane=lane.number, name="finish")
            yield LaneEnded(t=now, lane=lane.number, status=end.status, message=end.message)


def _requests(run: Run, workset: Workset, paths: list[str], queue: int) -> Iterator[RunRequest]:
    settings = workset.settings
    slides = [replace(slide, path=path) for slide, path in zip(workset.slides, paths, strict=True)]
    devices: list[str | None] = [*run.devices] or [settings.device]
    for lane, device in enumerate(devices):
        yield RunRequest(
            settings=replace(settings, device=device),
            slides=slides,
            lane=lane,
            lanes=len(devices),
            queue_fd=queue,
            share=run.share,
            resume=run.resume,
            others=workset.others,
            claims=workset.claims if workset.share else None,
            to_check=list(workset.to_check),
        )
