import json

import msgspec
import pytest

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.report.lanes import pace_of
from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.report.summary import summarise
from wsiprof.cli.report import run_report
from wsiprof.events import facts
from wsiprof.units import SECOND

from scripted import BATCH, cohort, on_gpu, rank_of, with_lane


def test_each_slide_has_its_own_rate_and_verdict_and_a_slow_one_stands_out():
    summary = summarise(cohort([0, 0, 60, None, 0]).end().timeline())
    assert [(s.id, s.status, s.cause) for s in summary.per_slide] == [
        ("s0", "done", "model"),
        ("s1", "done", "model"),
        ("s2", "done", "decode"),
        ("s3", "failed", None),
        ("s4", "done", "model"),
    ]
    assert [s.tiles_per_second for s in summary.per_slide] == [3200, 3200, 800, None, 3200]
    assert (summary.cohort.outliers, summary.cohort.left) == (["s2"], 0)
    assert summary.cohort.gpu_hours == pytest.approx(summary.end_to_end_seconds / 3600)


def test_what_is_left_is_projected_from_the_slides_so_far():
    summary = summarise(cohort([None, None, 0, 0], more=8).timeline())
    assert (summary.cohort.done, summary.cohort.left) == (2, 8)
    assert summary.cohort.eta_seconds == pytest.approx(8.0)
    assert summary.cohort.gpu_hours_left == pytest.approx(8.0 / 3600)


@pytest.mark.parametrize(("wait_ms", "seconds_a_batch"), [(0, 0.02), (60, 0.08)])
def test_a_sample_is_scaled_to_whole_slides_and_then_to_the_cohort(wait_ms, seconds_a_batch):
    script = cohort([wait_ms] * 3, tiles_available=1000 * BATCH).end()
    sample = facts.Sample(slides=30, file_bytes=60 << 30)  # The others are larger.
    script.run = msgspec.structs.replace(script.run, sample=sample)
    projection = summarise(script.timeline()).cohort.projection
    assert projection.tiles == 60 * 1000 * BATCH
    assert projection.seconds == pytest.approx(60 * 1000 * seconds_a_batch, rel=0.02)
    assert projection.gpu_hours == pytest.approx(projection.seconds / 3600)


def test_a_slow_lane_is_a_straggler_and_the_rate_counts_the_wait_for_it():
    timeline = with_lane(cohort([0, 0], more=2), cohort([40, 40], first=2)).timeline()
    summary = summarise(timeline)
    assert [lane.straggler for lane in summary.lanes] == [None, "runs at 33% of the others' rate"]
    paces = [pace_of(lane).tiles_per_second for lane in timeline.running_lanes]
    assert paces == pytest.approx([lane.tiles_per_second for lane in summary.lanes])
    assert summary.tiles_per_second == pytest.approx(200 * BATCH / 6)
    assert summary.ceiling_tiles_per_second is None  # They share one GPU.
    assert summary.cohort.gpu_hours == pytest.approx(timeline.now / SECOND / 3600)


@pytest.mark.parametrize(("uuid", "ceiling"), [("0", None), ("1", 3200)])
def test_a_lane_has_a_ceiling_only_on_a_gpu_of_its_own(uuid, ceiling):
    timeline = with_lane(cohort([0], more=1), on_gpu(cohort([0], first=1), uuid)).timeline()
    summary = summarise(timeline)
    assert Snapshot(timeline.first_lane, timeline.now).ceiling == ceiling
    assert summary.ceiling_tiles_per_second == (ceiling and 2 * ceiling)
    assert summary.verdict.cause == "model"
    assert ("ceiling" in summary.verdict.evidence[0]) == bool(ceiling)
    assert ("ceiling" in summary.limits) == (not ceiling)


@pytest.mark.parametrize(("minute", "rate"), [(0, 6400), (30, 3200)])
def test_ranks_merge_and_time_in_a_queue_does_not_count(tmp_path, capsys, minute, rate):
    first = rank_of(cohort([0, 0]).end(), 0, 2).save(tmp_path / "run.rank0.json")
    second = rank_of(cohort([0, 0]).end(), 1, 2, minute).save(tmp_path / "run.rank1.json")
    other = cohort([0]).end().save(tmp_path / "other.json")
    run_report([second, other, first], as_json=True)
    text = capsys.readouterr().out
    merged, end = json.JSONDecoder().raw_decode(text)
    assert json.loads(text[end:]) == wsiprof.load(other).summary
    assert merged == wsiprof.load(tmp_path / "run.json").summary
    assert (merged["status"], merged["slides"], merged["tiles"]) == ("complete", 4, 200 * BATCH)
    assert merged["tiles_per_second"] == merged["ceiling_tiles_per_second"] == pytest.approx(rate)
    assert merged["stages"]["forward"]["count"] == 200
    assert merged["stages"]["forward"]["p95_ms"] == pytest.approx(20, rel=0.01)
    assert wsiprof.load(first).summary["ranks"] is None


def test_a_gpu_that_two_ranks_share_counts_once(tmp_path):
    for rank in (0, 1):
        rank_of(cohort([30, 30]).end(), rank, 2, gpus=1).save(tmp_path / f"run.rank{rank}.json")
    one, both = (wsiprof.load(tmp_path / name).summary for name in ("run.rank0.json", "run.json"))
    assert both["cohort"]["gpu_hours"] == pytest.approx(one["cohort"]["gpu_hours"])
    assert both["gpu_busy_fraction"] == pytest.approx(2 * one["gpu_busy_fraction"])
    assert both["ceiling_tiles_per_second"] is None


def test_a_job_with_a_rank_missing_is_not_complete(tmp_path):
    for rank in (0, 2):
        rank_of(cohort([0, 0]).end(), rank, 3).save(tmp_path / f"run.rank{rank}.json")
    summary = wsiprof.load(tmp_path / "run.json").summary
    assert (summary["status"], summary["ranks"]["missing"]) == ("interrupted", [1])
    assert (summary["cohort"]["done"], summary["cohort"]["left"]) == (4, 2)


def test_a_rank_that_was_run_differently_is_pointed_out(tmp_path):
    for rank, mpp in enumerate((None, 1.0)):
        script = rank_of(cohort([0]).end(), rank, 2)
        script.run.settings["mpp"] = mpp
        script.save(tmp_path / f"run.rank{rank}.json")
    notices = wsiprof.load(tmp_path / "run.json").summary["notices"]
    assert notices == ["the ranks were not all given the same --mpp"]


def test_a_stage_name_for_each_slide_does_not_make_a_row_for_each():
    script = cohort([0])
    script.run = msgspec.structs.replace(script.run, watched=True)
    for number in range(300):
        script.add(ev.StageTimed, name=f"save {number}", start=script.t - 1000)
    assert summarise(script.timeline()).stages["further stages"].count == 200


def test_two_runs_of_one_job_stay_apart(tmp_path, capsys):
    paths = [
        rank_of(cohort([0, 0]).end(), rank, 2).save(tmp_path / f"{name}.rank{rank}.json")
        for name in "ab"
        for rank in (0, 1)
    ]
    run_report(paths, as_json=False)
    assert capsys.readouterr().out.count("4 of 4 slides done") == 2
