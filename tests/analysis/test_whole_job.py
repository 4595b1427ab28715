"""A watched command's parts, its loops and the verdict on all of it."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsiprof import events as ev
from wsiprof.analysis.metrics.functions import hottest_functions
from wsiprof.analysis.metrics.job import job_parts
from wsiprof.analysis.report.cohort_rows import cohort_rows
from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.rollup.packing import pack
from wsiprof.analysis.rollup.rollup import Budget, roll_up
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events.command import CallStack
from wsiprof.units import SECOND

from watched import Watched

COARSE = {"model": ("Otsu", 0), "read_size": 2048}


def seconds(parts):
    return {part.label: round(part.seconds, 2) for part in parts}


def test_work_outside_the_loop_is_named_by_function_file_and_line():
    job = Watched().part("imports", 3).work(8, "<module>", "segment").part("model_load", 2)
    summary = job.loop().work(6, "<module>", "stitch", "blend").end().summary()
    assert seconds(summary.job) == {
        **{"imports": 3, "model load": 2, "before any loop": 8, "loop": 2.06},
        **{"after the loop": 6, "exit": 0.5},
    }
    assert summary.verdict.cause == "outside-loop"
    assert summary.verdict.evidence[:2] == [
        "8.0 s before any loop go to segment (job.py:20).",
        "6.0 s after the loop go to blend (job.py:30), called from stitch (job.py:20).",
    ]
    assert summary.verdict.steps[0].predicted_seconds == pytest.approx(13.56, abs=0.01)


def test_imports_the_models_load_and_the_exit_never_decide():
    verdict = Watched().part("imports", 60).part("model_load", 60).loop().end(60).summary().verdict
    assert (verdict.cause, verdict.other_causes) == ("model", [])


def test_a_lesser_part_outside_is_listed_and_one_with_no_stacks_says_why():
    job = Watched().add(ev.Limit, subject="stacks", reason="ptrace is denied")
    verdict = job.loop(80).work(2).end().summary().verdict
    assert (verdict.cause, verdict.other_causes) == ("model", ["outside-loop"])
    assert verdict.evidence[-1].endswith("in an unknown function: ptrace is denied.")


def test_a_model_that_is_loaded_for_each_slide_is_work_and_is_named():
    job = Watched().part("model_load", 5).loop().part("model_reload", 5).loop(slide="b")
    summary = job.end().summary()
    assert seconds(summary.job)["between loops"] == 5
    assert summary.verdict.advice.startswith("Load the model once")


def test_a_live_verdict_forgets_what_came_before_the_loop():
    job = Watched().part("imports", 1).work(30, "segment").loop(80)
    timeline = job.timeline()
    timeline.set_recording(True)
    causes = [Snapshot(timeline.first_lane, at).verdict.cause for at in (20 * SECOND, job.t)]
    assert causes == ["outside-loop", "model"]


@pytest.mark.parametrize("order", ["aAbB", "abAB"])
def test_a_pass_that_finds_tissue_is_kept_apart_and_raises_no_stall(order):
    job = Watched()
    for letter in order:
        options = {"batches": 3, **COARSE} if letter.islower() else {"batches": 200}
        job.loop(slide=letter.lower(), **options).work(2)
    summary, run = job.end().summary(), job.timeline().run
    assert (summary.tiles, [row.tiles for row in summary.per_slide]) == (25600, [12800] * 2)
    assert (summary.alerts, summary.read_amplification) == ([], 1)
    assert (run.engine.model, [slide.read_size for slide in run.slides]) == ("Encoder", [256] * 2)
    assert [(row.name, row.tiles) for row in summary.models] == [("Otsu", 384), ("Encoder", 25600)]
    assert seconds(summary.job)["between loops"] == 6


def test_the_main_loop_is_the_large_models_and_a_slow_lesser_one_is_judged_too():
    job = Watched().loop(200, model=("Filter", 10**5), read=800, read_size=64).loop(20)
    summary = job.end().summary()
    assert (summary.tiles, summary.verdict.cause) == (1280, "outside-loop")
    assert summary.verdict.evidence[0].endswith("the Filter loop; its verdict is decode.")


def test_workers_that_deliver_in_bursts_are_no_stall_but_a_hang_is():
    assert Watched().loop(48, workers=12, read=8000).end().summary().alerts == []
    job = Watched().loop(48)
    job.events.pop()  # The loop is not left, and no batch comes.
    assert [alert.open for alert in job.work(3).summary().alerts] == [True]


def test_the_slide_on_screen_is_the_one_being_read_and_the_total_is_not_guessed():
    job = Watched().loop(1, forward=9000).loop(1, "b", forward=9000)
    lane = job.timeline().first_lane
    assert [lane.slide_at(at * SECOND).facts.id for at in (5, 12)] == ["a", "b"]
    assert cohort_rows(job.end().summary().cohort)[0] == ("Slides", "2 slides done")


SPANS = st.tuples(
    st.sampled_from(["imports", "model_load", "loop", "exit"]),
    st.integers(0, 2),
    st.integers(0, 1000),
    st.integers(0, 300),
)


@given(st.lists(SPANS, max_size=12), st.integers(1, 1200))
def test_the_parts_add_up_however_the_processes_overlap(spans, at):
    job = Watched()
    for name, loop, start, length in spans:
        job.events.append(ev.CommandPart(t=start + length, start=start, name=name, loop=loop))
    parts = job_parts(job.timeline(), at, 0)
    assert sum(part.seconds for part in parts) * SECOND == pytest.approx(at)


def test_a_rolled_up_session_keeps_its_parts_its_loops_and_their_functions():
    job = Watched().part("imports", 3)
    for slide in "abc":
        job.loop(2, slide, **COARSE).loop(30, slide).work(200, "<module>", "stitch")
    whole, timeline = job.end().summary(), Timeline(job.run)
    for position, event in enumerate(job.events):
        timeline.add(event)
        if position % 900 == 899:
            roll_up(timeline, Budget(recent=200))
            packed, timeline = list(pack(timeline)), Timeline(job.run)
            for each in packed:
                timeline.add(msgspec.json.decode(msgspec.json.encode(each), type=ev.AnyEvent))
    rolled = summarise(timeline)
    assert timeline.command.totals.t > 100 * SECOND
    assert seconds(rolled.job) == seconds(whole.job)
    assert (rolled.tiles, rolled.models) == (whole.tiles, whole.models)
    assert rolled.verdict.evidence == whole.verdict.evidence


def test_a_function_does_not_vanish_behind_its_many_small_callees():
    def stack(*names):
        return CallStack(tuple((name, "job.py", 1) for name in ("<module>", *names)), None)

    seen = [(stack("segment", f"step{n}"), 7) for n in range(10)] + [(stack("save", "zip"), 30)]
    found = hottest_functions(seen, 10)
    assert [(f.function, round(f.seconds)) for f in found] == [("segment", 7), ("zip", 3)]
