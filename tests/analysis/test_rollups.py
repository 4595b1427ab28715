"""A rolled-up session must say what the whole one would."""

import csv
import json
from dataclasses import replace

import jsonschema
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.metrics.stats import combine, describe, describe_sketch, sketch_of
from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.rollup.rollup import Budget
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.cli.export import run_export
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.record.writer import SessionWriter
from wsiprof.sessions.follower import Follower
from wsiprof.sessions.schema import session_schema
from wsiprof.store.journal import Journal
from wsiprof.store.reader import SessionReader
from wsiprof.units import MS, SECOND

from rolled import MEDIUM, rolled_up
from scripted import Script
from support import ROOT


def uneven(script, count, **behaviour):
    """Batches whose times vary, so that percentiles have something to get wrong."""
    random, wait = np.random.default_rng(0), behaviour.pop("wait_ms", 0)
    for scale in random.lognormal(0, 0.3, count).tolist():
        varied = behaviour | {"job_ms": behaviour.get("job_ms", 10) * scale}
        script.batches(1, wait_ms=wait * scale, **varied)
    return script


def measured(figures):
    """As a dict without the Nones, which `approx` cannot take."""
    if not isinstance(figures, dict):
        figures = {"value": figures} if isinstance(figures, float) else vars(figures)
    return {name: value for name, value in figures.items() if value is not None}


def with_stalls(count=2, **script):
    script = Script(forward_ms=50, **script)
    for _ in range(count):
        uneven(script, 3000 // count).hang(3)
    return uneven(script, 800).end()


def throttled():
    script = Script(forward_ms=100)
    script.gpu_readings = {"sm_clock_mhz": 700, "clock_events": 0x40}
    uneven(script, 1500)
    script.gpu_readings = {"sm_clock_mhz": 1900, "clock_events": 0}
    return uneven(script, 400)


def waiting_for_slides():
    script = Script(forward_ms=100)
    for _ in range(150):
        script.next_slide(0).batches(1, wait_ms=400).batches(9)
    return script


RUNS = {
    "model": lambda: uneven(Script(forward_ms=100), 1500),
    "decode": lambda: uneven(Script(forward_ms=10, workers=1), 1500, wait_ms=90, job_ms=90),
    "storage": lambda: uneven(
        Script(forward_ms=10, workers=1), 1500, wait_ms=90, job_ms=90, on_cpu=0.1, storage=0.85
    ),
    "gpu-throttled": throttled,
    "startup": waiting_for_slides,
}


@pytest.mark.parametrize("cause", RUNS)
def test_totals_percentiles_and_the_verdict_survive(cause, tmp_path):
    script = RUNS[cause]().end()
    whole = summarise(script.timeline())
    rolled_up(script, tmp_path / "s.json", MEDIUM)
    timeline = Follower(tmp_path / "s.json").catch_up()
    rolled = summarise(timeline)
    assert len(timeline.first_lane.batches) < whole.timed_batches / 2
    assert (whole.verdict.cause, rolled.verdict.cause) == (cause, cause)
    assert (rolled.tiles, rolled.timed_batches) == (whole.tiles, whole.timed_batches)
    assert (rolled.pressure, rolled.peak_rss_bytes) == (whole.pressure, whole.peak_rss_bytes)
    assert rolled.per_slide == whole.per_slide
    for name in ("tiles_per_second", "loop_fractions", "read_amplification", "cores_used"):
        ours, theirs = (measured(getattr(each, name)) for each in (rolled, whole))
        assert ours == pytest.approx(theirs, rel=1e-9, abs=1e-12)
    assert rolled.gpu_busy_fraction == pytest.approx(whole.gpu_busy_fraction, abs=0.002)
    for ours, theirs in zip(rolled.workers, whole.workers, strict=True):
        assert measured(ours) == pytest.approx(measured(theirs))
    for stage, stats in whole.stages.items():
        if stats:
            assert vars(rolled.stages[stage]) == pytest.approx(vars(stats), rel=0.01, abs=1e-4)
            assert rolled.stages[stage].total_ms == pytest.approx(stats.total_ms, rel=1e-12)
            assert rolled.stages[stage].max_ms == stats.max_ms
    assert msgspec.to_builtins(rolled)["stages"] == wsiprof.load("s.json").summary["stages"]


def test_stalls_keep_their_batches_and_their_verdicts(tmp_path):
    script = with_stalls()
    rolled_up(script, tmp_path / "s.json", MEDIUM)
    timeline, whole = Follower(tmp_path / "s.json").catch_up(), script.timeline()
    assert summarise(timeline).alerts == summarise(whole).alerts
    assert len(whole.first_lane.detector.stalls) == 2
    kinds = ev.Batch | ev.WorkerBatch | ev.SystemSample | ev.GpuSample
    kept = {e for e in wsiprof.load(tmp_path / "s.json").events() if isinstance(e, kinds)}
    for stall in whole.first_lane.detector.stalls:
        window = Snapshot(timeline.first_lane, stall.end).window
        assert window.end - window.start < 6 * SECOND
        assert window.shares["loader_wait"] > 0.5
        near = [e for e in script.events if stall.start - SECOND < e.t < stall.end + SECOND]
        assert {e for e in near if isinstance(e, kinds)} < kept
    assert sum(event.tiles for event in kept if isinstance(event, ev.Batch)) == 3800 * 64


def test_past_the_budget_stalls_lose_readings_but_not_their_alerts(tmp_path):
    script = with_stalls(30)
    rolled_up(script, tmp_path / "s.json", replace(MEDIUM, verdicts=3))
    timeline = Follower(tmp_path / "s.json").catch_up()
    assert 0 < len(timeline.first_lane.blurred) < 30
    ours, theirs = (summarise(each).alerts for each in (timeline, script.timeline()))
    assert sum(not alert.evidence for alert in ours) == len(timeline.first_lane.blurred) - 3
    assert [(a.start_s, a.duration_s, a.cause) for a in ours] == [
        (a.start_s, a.duration_s, a.cause) for a in theirs
    ]


def test_a_hang_that_outlasts_several_roll_ups_stays_one_small_stall(tmp_path):
    script = uneven(Script(), 100).hang(400).batches(10).end()
    rolled_up(script, tmp_path / "s.json", MEDIUM)
    timeline = Follower(tmp_path / "s.json").catch_up()
    assert timeline.first_lane.detector.stalls == script.timeline().first_lane.detector.stalls
    assert len(timeline.system) < len(script.timeline().system) / 2


def test_a_follower_keeps_up_across_roll_ups_and_the_file_stays_small(tmp_path):
    path, followers, sizes = tmp_path / "s.json", [], []

    def follow(writer):
        followers[:] = followers or [Follower(path)]
        sizes.append(path.stat().st_size)
        if (
            len(sizes) % 20 in (0, 1) and not writer.timeline.end
        ):  # It misses whole generations, too.
            seen = followers[0].catch_up()
            assert (seen.status, seen.first_lane.batches.count()) == (
                "running",
                writer.timeline.first_lane.batches.count(),
            )

    script = with_stalls(4)
    rolled_up(script, path, MEDIUM, follow)
    assert summarise(followers[0].catch_up()) == summarise(Follower(path).catch_up())
    assert max(sizes) < len(script.journal()) / 3


def test_keep_detail_rolls_nothing_up(tmp_path):
    script = with_stalls()
    settings = script.run.settings | {"keep_detail": True}
    script.run = msgspec.structs.replace(script.run, settings=settings)
    rolled_up(script, tmp_path / "s.json", MEDIUM)
    assert list(wsiprof.load(tmp_path / "s.json").events()) == script.events


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.sampled_from([0, 5, 90]), st.sampled_from([0, 0, 1.4])),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 200),
    st.booleans(),
)
def test_live_and_replayed_folds_agree_where_nothing_is_merged(
    tmp_path_factory, stretches, every, packed
):
    script = Script()
    for count, wait_ms, hang in stretches:
        script.batches(count, wait_ms).hang(hang)
    path = tmp_path_factory.mktemp("fold") / "s.json"
    journal = Journal(path, script.end().run, force=False)
    writer = SessionWriter(journal, script.run, Budget(first=250, every=60) if packed else None)
    live = Follower(path)
    for number, event in enumerate(script.events):
        writer.add(event)
        if number % every == 0:
            writer.save()
            Snapshot(live.catch_up().first_lane, event.t).verdict  # noqa: B018 (what it caches must not matter)
    writer.save()
    writer.finish()
    journal.close()
    folds = live.catch_up(), Follower(path).catch_up(), script.timeline()
    assert summarise(folds[0]) == summarise(folds[1]) == summarise(folds[2])
    for at in range(0, script.t, script.t // 5):
        first, *others = (Snapshot(fold.first_lane, at) for fold in folds)
        for other in others:
            assert (first.window, first.verdict) == (other.window, other.verdict)
            assert (first.stages, first.progress) == (other.stages, other.progress)


@given(st.lists(st.lists(st.integers(0, 10**12), max_size=30), min_size=1, max_size=4))
def test_sketches_add_up_to_within_one_percent(parts):
    values = [np.array(part, np.float64) / MS for part in parts]
    exact, sketched = (
        describe(np.concatenate(values)),
        describe_sketch(combine(map(sketch_of, values))),
    )
    if exact is None:
        assert sketched is None
    else:
        without_spread = [vars(replace(each, stdev_ms=0)) for each in (sketched, exact)]
        assert without_spread[0] == pytest.approx(without_spread[1], rel=0.01)


def test_exports_and_the_schema_take_a_rolled_up_session(tmp_path):
    script = Script("secret.svs", forward_ms=50)
    script.run = msgspec.structs.replace(script.run, watched=True)
    for _ in range(30):
        script.batches(40).add(ev.GilProbe, wait_ns=9 * MS, holder="secret-thread")
        script.add(ev.StageTimed, name="secret-stage", start=script.t - SECOND).hang(1.4)
    rolled_up(script.batches(600).end(), path := tmp_path / "s.json", MEDIUM)
    document = json.loads(path.read_text())
    document["events"] = [e for e in document["events"] if e["kind"] in ("rollup", "packed_rows")]
    jsonschema.validate(document, session_schema())
    for redact in (False, True):
        for format in ("csv", "html", "perfetto"):
            run_export(path, format, tmp_path / format, redact=redact, force=True)
            assert ("secret" in (tmp_path / format).read_text()) != redact
        rows = list(csv.DictReader((tmp_path / "csv").open()))
        assert len(rows) < sum(int(row["batches"]) for row in rows) == 1800


def test_a_rolled_up_session_of_format_1_opens_whole():
    path = ROOT / "tests/sessions/rolled-up-1.json"
    timeline = Follower(path).catch_up()
    summary = summarise(timeline)
    assert timeline.first_lane.bucket_ns
    assert (summary.tiles, summary.timed_batches, summary.notices) == (320_000, 5000, [])
    assert [(slide.id, slide.tiles) for slide in summary.per_slide[:2]] == [
        ("s0", 3200),
        ("s1", 3200),
    ]
    assert (len(summary.alerts), summary.stages["forward"].total_ms) == (1, 100_000)
    assert sum(e.tiles for e in wsiprof.load(path).events() if isinstance(e, ev.Batch)) == 320_000


def test_the_limit_that_earlier_releases_packed_is_neither_written_nor_shown(tmp_path):
    path = rolled_up(with_stalls(), tmp_path / "s.json", MEDIUM)
    events = list(SessionReader(path).read_all())
    assert any(isinstance(event, ev.Rollup) for event in events)
    assert not any(isinstance(event, ev.Limit) for event in events)
    for kind in (Timeline, RedactedTimeline):
        timeline = kind(Follower(path).timeline.head)
        for event in [ev.Limit(t=0, subject="packed readings", reason="upgrade it"), *events]:
            timeline.add(event)
        assert timeline.limits == {}
