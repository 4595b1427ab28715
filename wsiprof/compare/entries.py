"""Sessions and bench results, reduced to the one shape in which they are compared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from wsiprof.analysis.diagnosis.causes import Cause
from wsiprof.analysis.metrics import spans
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.ranks import unlike_flags
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.series import ratio
from wsiprof.bench.result import BenchResult, Ladder
from wsiprof.bench.result_file import is_bench, load_bench
from wsiprof.compare import estimates, speeds
from wsiprof.compare.differences import Facts, facts_of
from wsiprof.compare.estimates import Spread
from wsiprof.compare.speeds import Basis, Speed
from wsiprof.events.facts import Engine, Run
from wsiprof.per_model import per_model
from wsiprof.sessions.follower import Follower
from wsiprof.sessions.session import load
from wsiprof.units import SECOND, plural

STAGES = (*spans.LOOP_STAGES, "other")
# Few and long, so that neighbouring blocks are nearly independent though their batches are not.
_MOST_BLOCKS, _LEAST_BLOCKS, _BATCHES_A_BLOCK = 8, 3, 2
# The pipeline fills once, so a run cannot show how that time varies. This share of it is assumed.
_FILL_DEVIATION = 0.25

Stages = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One model's speed in one file, or in a folder of repeated runs.

    `problems` are why a gate cannot trust it. `job` has the seconds of a `watched` command's parts.
    `us_per_tile` is one loop's time. Where `queued`, a scheduler chose the `loops_at_once`.
    `resumed_in` are the folders with the embeddings of slides that the run skipped.
    """

    name: str
    files: list[str]
    kind: str
    status: str
    model: str | None
    labels: list[str]
    facts: Facts
    problems: list[str]
    note: str | None = None
    tiles_per_second: float | None = None
    speeds: dict[Basis, Speed] = field(default_factory=dict)
    watched: bool = False
    job: dict[str, float] | None = None
    floor: float | None = None
    cause: str | None = None
    us_per_tile: Stages = field(default_factory=lambda: dict.fromkeys(STAGES))
    embeddings: list[str] = field(default_factory=list)
    resumed_in: Sequence[str] = ()
    loops_at_once: float = 1
    queued: bool = False

    @property
    def seconds(self) -> float | None:
        """From start to end."""
        whole = self.speeds.get("whole command")
        return whole.seconds if whole else None


def read_entries(path: Path, name: str) -> list[Entry]:
    if not is_bench(path):
        return [_of_session(path, name)]
    result = load_bench(path)
    several = len(result.ladders) > 1
    return [
        _of_ladder(path, f"{name}: {ladder.engine.model}" if several else name, result, ladder)
        for ladder in result.ladders
    ] or [_of_ladder(path, name, result, None)]


def mean_stages(each: Sequence[Stages]) -> Stages:
    measured = {
        stage: [value for one in each if (value := one.get(stage)) is not None] for stage in STAGES
    }
    return {stage: fmean(values) if values else None for stage, values in measured.items()}


def _of_session(path: Path, name: str) -> Entry:
    session = load(path)
    timelines = [Follower(part.path).catch_up() for part in session.parts]
    summary, lanes = session.typed_summary, [lane for t in timelines for lane in t.running_lanes]
    run, rate = session.typed_run, summary.tiles_per_second or None
    floor = _floor(run.engine, summary.verdict.cause == Cause.MODEL.key)
    within, at_once = _within_lanes(lanes) if rate else None, _loops_at_once(summary)
    problems = _ending(summary.status, summary.message)
    failed = {"slide": summary.failed_slides, "tile": summary.failed_tiles}
    if lost := [plural(count, noun) for noun, count in failed.items() if count]:
        problems.append(f"could not process {' and '.join(lost)}")
    if flags := unlike_flags([timeline.head for timeline in timelines]):
        problems.append(f"has ranks that were not all given the same {', '.join(flags)}")
    if run.origin.sampled:
        problems.append("was only attached to, so its speed is not known; use `wsiprof run`")
    resumed = summary.cohort and summary.cohort.skipped
    watched = not run.origin.own_loop
    if within is None and not watched:
        least = _LEAST_BLOCKS * _BATCHES_A_BLOCK + 1
        problems.append(f"is too short to judge, with under {least} batches")
    return Entry(
        name=name,
        files=[str(path)],
        kind="session",
        status=summary.status,
        model=run.engine.model if run.engine else None,
        labels=summary.labels,
        facts=facts_of(run, run.engine, kind="session", lanes=len(lanes))
        | _devices(lanes)
        | _changes(summary),
        problems=problems,
        tiles_per_second=rate,
        speeds=speeds.of_session(summary, within, floor),
        watched=watched,
        job=_seconds_by_part(summary),
        floor=floor,
        cause=summary.verdict.cause,
        us_per_tile=_us_per_tile(summary.loop_fractions or {}, rate and rate / at_once),
        embeddings=summary.embeddings,
        resumed_in=_folders_of(run) if resumed else [],
        loops_at_once=at_once,
        queued=summary.ranks is not None and "job array" in summary.ranks.launcher,
    )


def _seconds_by_part(summary: Summary) -> dict[str, float] | None:
    seconds: dict[str, float] = defaultdict(float)
    for part in summary.job or ():
        seconds["other_loops" if part.name == "loop" and not part.main else part.name] += (
            part.seconds
        )
    return dict(seconds) or None


def _changes(summary: Summary) -> Facts:
    facts: Facts = {("applied", each.setting): "declined" for each in summary.declined}
    return facts | {("applied", each.setting): each.value for each in summary.applied}


def _devices(lanes: Sequence[Lane]) -> Facts:
    """A run's own description has only its first lane's."""
    if len(lanes) == 1:
        return {}
    devices = sorted({lane.engine.device for lane in lanes if lane.engine})
    facts: Facts = {("settings", "device"): ",".join(devices)}
    if gpus := {lane.gpu.uuid for lane in lanes if lane.gpu}:
        facts["machine", "gpus"] = len(gpus)
    return facts


def _loops_at_once(summary: Summary) -> float:
    """Their mean number, over the time in which any ran."""
    seconds = sum(lane.loop_seconds or 0 for lane in summary.lanes)
    return ratio(seconds * (summary.tiles_per_second or 0), summary.tiles) or 1


def _within_lanes(lanes: Sequence[Lane]) -> Spread | None:
    judged = [(s, float(lane.batches["tiles"].sum())) for lane in lanes if (s := _within_run(lane))]
    return estimates.of_lanes(*zip(*judged, strict=True)) if judged else None


def _within_run(lane: Lane) -> Spread | None:
    blocks = min(_MOST_BLOCKS, (len(lane.batches) - 1) // _BATCHES_A_BLOCK)
    if blocks < _LEAST_BLOCKS or lane.steady_start is None:
        return None
    filled, end = float(lane.batches["t"][0]), lane.accounted_until(lane.now)
    if end <= max(filled, lane.steady_start):
        return None
    edges = np.linspace(filled, end, blocks + 1)
    rates = spans.tiles(lane, edges) * SECOND / np.diff(edges)
    if not rates.any():
        return None
    fill = (filled - lane.steady_start) / (end - lane.steady_start)
    return estimates.combined(
        estimates.of_mean(rates.tolist()), estimates.assumed(_FILL_DEVIATION * fill)
    )


def _of_ladder(path: Path, name: str, result: BenchResult, ladder: Ladder | None) -> Entry:
    engine = ladder.engine if ladder else None
    judged = "wsi" if engine and engine.has_model else "read-only"
    rung = ladder.rungs.get(judged) if ladder else None
    passes = [one for one in rung.samples if one.tiles_per_second > 0] if rung else []
    rate = rung.tiles_per_second if rung and rung.tiles_per_second > 0 else None
    floor = _floor(engine, ladder is not None and ladder.limited_by == "model")
    problems, spread = _ending(result.status, result.message), None
    if rate and len(passes) > 1:
        within = estimates.of_median([one.tiles_per_second for one in passes])
        spread = estimates.combined(within, estimates.assumed(floor))
    else:
        problems.append(f"is too short to judge, with under 2 passes of the {judged} rung")
    if ladder and ladder.agreement and not ladder.agreement.agree:
        problems.append("gave embeddings that differ between its own passes")
    labels = notices.labels(engine, any(slide.synthetic for slide in result.run.slides))
    if disturbed := sum(bool(one.disturbances) for one in passes):
        labels.append(plural(disturbed, "disturbed pass"))
    causes = [one.cause for one in passes]
    run = result.run
    if ladder and ladder.slide:
        run = msgspec.structs.replace(run, slides=[ladder.slide])
    method = {"warmup": result.warmup, "repeat": result.repeat, "cache_policy": result.cache_policy}
    return Entry(
        name=name,
        files=[str(path)],
        kind="bench",
        status=result.status,
        model=engine.model if engine else None,
        labels=labels,
        facts=facts_of(run, engine, kind="bench", lanes=1, **method),
        problems=problems,
        note=result.note,
        tiles_per_second=rate,
        speeds={"loop": Speed(1, rate, spread)} if rate else {},
        floor=floor,
        cause=max(causes, key=causes.count, default=None),
        us_per_tile=_us_per_tile(mean_stages([one.loop_fractions for one in passes]), rate),
        embeddings=ladder.embeddings if ladder else [],
    )


def _floor(engine: Engine | None, model_bound: bool) -> float:
    on_gpu = engine is not None and engine.has_model and engine.device.startswith("cuda")
    return estimates.GPU_BOUND_FLOOR if on_gpu and model_bound else estimates.CPU_BOUND_FLOOR


def _ending(status: str, message: str | None) -> list[str]:
    words = {"running": "is still running", "interrupted": "was interrupted"}.get(status, status)
    if status == "complete":
        return []
    return [f"{words} ({message})" if message else words]


def _us_per_tile(shares: Stages, rate: float | None) -> Stages:
    return {
        stage: share * 1e6 / rate if rate and (share := shares.get(stage)) is not None else None
        for stage in STAGES
    }


def _folders_of(run: Run) -> list[str]:
    return [each.embeddings for each in per_model(run.typed_settings) if each.embeddings]
