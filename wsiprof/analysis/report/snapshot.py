"""One lane of a run as it stood at one moment. Live viewing and replay both draw from this."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.alerts import Alert, explain
from wsiprof.analysis.diagnosis.verdict import Verdict, judge
from wsiprof.analysis.diagnosis.warnings import run_warnings
from wsiprof.analysis.diagnosis.whole_job import judge_job
from wsiprof.analysis.metrics.job import JobPart, job_parts
from wsiprof.analysis.metrics.progress import Progress, run_progress
from wsiprof.analysis.metrics.stages import stage_stats
from wsiprof.analysis.metrics.stats import StageStats
from wsiprof.analysis.metrics.window import Window, measure
from wsiprof.analysis.report import notices
from wsiprof.analysis.thresholds import RECENT_NS, VERDICT_MIN_NS
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.stalls import Stall


@dataclass(frozen=True)
class Snapshot:
    """Each figure is worked out when first asked for, so a view pays only for what it shows."""

    lane: Lane
    at: int

    @cached_property
    def is_final(self) -> bool:
        """Whether this is the end of a run that is over. Figures then cover the whole of it."""
        return self.lane.timeline.status != "running" and self.at >= self.lane.now

    @cached_property
    def phase(self) -> ev.Phase:
        return self.lane.phase_at(self.at)

    @cached_property
    def window(self) -> Window | None:
        end = self.lane.accounted_until(self.at)
        if self.is_merged:  # Merged rows cannot be split.
            bucket = self.lane.bucket_ns
            start, end = (end - RECENT_NS) // bucket * bucket, -(-end // bucket) * bucket
        else:
            start = 0 if self.is_final else max(end - RECENT_NS, self._detail_start)
        return measure(self.lane, start, end)

    @cached_property
    def is_merged(self) -> bool:
        """Whether the playhead is in a stretch that was rolled up, or only just past one."""
        if self.is_final or not self.lane.is_merged(self.at - RECENT_NS, self.at - 1):
            return False
        inside = self.lane.is_merged(self.at - 1, self.at - 1)
        return inside or self.at - self._detail_start < VERDICT_MIN_NS

    @cached_property
    def _detail_start(self) -> int:
        """The end of the first batch after the last merged ones, by when jobs are single too."""
        batches = self.lane.batches
        if not self.lane.bucket_ns:
            return 0
        merged = np.flatnonzero(batches["merged"][: self.batches_done] > 1)
        return int(batches["t"][min(merged[-1] + 1, len(batches) - 1)]) if len(merged) else 0

    @cached_property
    def verdict(self) -> Verdict:
        verdict = judge(self.lane, self.window, with_steps=True)
        shares = self.window.shares if self.window else {}
        return judge_job(self.lane.timeline, self.job, verdict, shares, live=not self.is_final)

    @cached_property
    def job(self) -> list[JobPart] | None:
        return job_parts(self.lane.timeline, self.at, self.lane.loop)

    @cached_property
    def stages(self) -> dict[str, StageStats | None]:
        start, end = (self.window.start, self.window.end) if self.window else (0, 0)
        return stage_stats(self.lane, start, end)

    @cached_property
    def batches_done(self) -> int:
        return self.lane.batches.count_until(self.at)

    @cached_property
    def slide(self) -> ev.SlideOpened | None:
        return self.lane.slide_at(self.at)

    @cached_property
    def ceiling(self) -> float | None:
        ceiling = self.lane.ceiling
        is_known = ceiling.t <= self.at if ceiling else self.batches_done
        return self.lane.model_alone if is_known else None

    @cached_property
    def progress(self) -> Progress:
        rate = self.window.tiles_per_second if self.window else None
        return run_progress(self.lane.timeline, self.at, rate, self.lane.loop)

    @cached_property
    def stalls(self) -> list[Stall]:
        return [stall for stall in self.lane.detector.stalls if stall.noticed <= self.at]

    def alert(self, stall: Stall) -> Alert:
        return explain(self.lane, stall, self.at)

    @cached_property
    def told(self) -> list[ev.Event]:
        return [event for event in self.lane.timeline.messages if event.t <= self.at]

    @cached_property
    def notices(self) -> list[tuple[int, str]]:
        told = [(event.t, line) for event in self.told if (line := notices.describe(event))]
        return told + [(self.at, warning.message) for warning in run_warnings(self.lane, self.at)]

    @cached_property
    def labels(self) -> list[str]:
        return notices.lane_labels(self.lane)
