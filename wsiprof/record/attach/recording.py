"""The recorder of a job that is already running."""

import os
from contextlib import closing
from pathlib import Path

import msgspec

from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.errors import RunError, first_line
from wsiprof.events import Event
from wsiprof.events.facts import Run
from wsiprof.record.attach.source import AttachedSource
from wsiprof.record.recorder import Recorder, Watch, follow
from wsiprof.record.stop_requests import StopRequests
from wsiprof.store.journal import Journal
from wsiprof.system import children


class AttachedRecording:
    """Claims the path at once."""

    def __init__(self, run: Run, out: Path) -> None:
        self._run = run = msgspec.structs.replace(run, recorder_pid=os.getpid())
        self._stops = StopRequests()
        self._source = AttachedSource(run, self._stops)
        self._journal = Journal(out, run, run.typed_settings.force)
        self._journal.accept()

    def record(self, watch: Watch | None = None) -> None:
        def hear(event: Event, timeline: Timeline) -> None:
            self._source.hear(event)
            if watch:
                watch(event, timeline)

        stopping = children.handling_signals(children.STOP_SIGNALS, self._stops.note)
        try:
            with closing(self._journal), stopping:
                recorder = Recorder(self._journal, self._run, self._source.pids, hear)
                recorder.finish(follow(self._source, recorder.sample, recorder.write))
        except OSError as error:
            raise RunError(f"cannot write {self._journal.path}: {first_line(error)}") from None
