"""Runs of several loops, whose speed may differ in more ways than one loop's."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from wsiprof.errors import InputError

from scripted import cohort, on_gpu, rank_of, with_lane


def job(name, wait_ms=0, minute=0, launcher="a job array", **last_settings):
    Path(name).parent.mkdir(exist_ok=True)
    for rank in (0, 1):
        script = rank_of(cohort([wait_ms]).end(), rank, 2, minute * rank)
        share = replace(script.run.share, launcher=launcher)
        settings = script.run.settings | (last_settings if rank else {})
        script.run = replace(script.run, share=share, settings=settings)
        script.save(Path(f"{name}.rank{rank}.json"))
    return f"{name}.json"


def lanes(name, uuid):
    return with_lane(cohort([0], more=1), on_gpu(cohort([0], first=1), uuid)).save(Path(name))


def test_a_lane_that_did_little_cannot_hide_a_slowdown(compare_files):
    for name, wait_ms in (("a.json", 0), ("b.json", 10)):
        short = on_gpu(cohort([], first=8), "1").next_slide(8).batches(1, 300).batches(7)
        with_lane(cohort([wait_ms] * 8, more=1), short).save(Path(name))
    assert compare_files("a.json", "b.json", gate=5)[0] == 1


def test_a_second_gpu_is_named_and_no_stage_gets_its_credit(document, compare_files):
    pair = cohort([0, 0]).end().save(Path("one.json")), lanes("two.json", "1")
    (found,) = document(*pair)["comparisons"]
    assert (found["speedup"], found["stage"]) == (pytest.approx(2), None)
    assert found["change_us_per_tile"]["forward"] == pytest.approx(0)
    assert "running at once: 1.0 → 2.0" in compare_files(*pair)[1].out
    (found,) = document(lanes("shared.json", "0"), "two.json")["comparisons"]
    assert [(d["name"], d["baseline"], d["value"]) for d in found["differences"]] == [
        ("gpus", 1, 2)
    ]


def test_the_gate_judges_an_array_by_its_tasks_and_not_by_its_queue(compare_files):
    together, in_turn, slower = job("a"), job("b", minute=30), job("c", wait_ms=10)
    assert compare_files(together, in_turn, gate=5)[0] == 0
    assert compare_files(in_turn, slower, gate=5)[0] == 1


def test_a_job_whose_ranks_did_unlike_work_cannot_be_judged(compare_files):
    with pytest.raises(InputError, match="not all given the same --model"):
        compare_files(job("a"), job("b", model="uni"), gate=5)


def test_the_ranks_in_a_folder_are_one_run(document):
    job("repeats/first"), job("repeats/second")
    one, pooled = document(job("a"), "repeats")["entries"]
    assert pooled["files"] == ["repeats/first.json", "repeats/second.json"]
    assert pooled["tiles_per_second"] == pytest.approx(one["tiles_per_second"])
