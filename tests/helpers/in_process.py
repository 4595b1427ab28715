"""A run's checks and its engine in the test's own process, which has torch imported already."""

import signal
from dataclasses import dataclass
from pathlib import Path

import torch

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.engine.run.pipeline import Pipeline
from wsiprof.protocol import RunRequest
from wsiprof.record.launch import LaunchMember
from wsiprof.record.preflight import plan_run
from wsiprof.settings import Settings
from wsiprof.system.children import STOP_SIGNALS


class Means(torch.nn.Module):
    """A tile's mean colour, from 0 to 1. Tests change `pretrained_cfg` and `finish`."""

    pretrained_cfg = {"input_size": (3, 64, 64), "mean": (0, 0, 0), "std": (1, 1, 1)}  # noqa: RUF012

    def forward(self, images):
        return self.finish(images.mean(dim=(2, 3)))

    def finish(self, means):
        return means


@dataclass
class Ran:
    events: list
    summary: object
    run: object

    @property
    def statuses(self):
        return {row.id: row.status for row in self.summary.per_slide}


def embed(*slides, watch=None, **settings):
    """Into the folder `out`. `watch` is shown each event as it happens."""
    options = {"model": "in_process:Means", "device": "cpu", "workers": 0, "embeddings": "out"}
    settings = Settings(slide=tuple(map(str, slides)), **options | settings)
    run, _, workset = plan_run(settings, Path("session.json"))
    given = {"share": run.share, "resume": run.resume, "claims": run.share and workset.claims}
    assignment = RunRequest(
        settings=settings, slides=workset.slides, others=workset.others, **given
    )
    launch, events = LaunchMember(workset), []

    def emit(event):
        events.append(event)
        launch.observe(event)
        if watch:
            watch(event)

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        end = Pipeline(assignment, ev.RunClock(), emit).run()
        events += [*launch.closing_notices(end.t), end]
    finally:
        launch.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    timeline = Timeline(run)
    for event in events:
        timeline.add(event)
    return Ran(events, summarise(timeline), timeline.run)


def saved(folder="out"):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.h5"))
