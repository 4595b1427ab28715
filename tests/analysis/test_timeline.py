"""A run and its lanes, and what is remembered about them."""

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.alerts import explain, known_verdict
from wsiprof.analysis.report.cohort import known_cause, slide_cause

from scripted import Script, cohort, with_lane


def test_a_run_has_what_its_lanes_share_and_each_lane_its_own():
    other = cohort([0], first=1).add(ev.Limit, subject="stacks", reason="denied")
    timeline = with_lane(cohort([0, 0], more=1), other).timeline()
    assert [(lane.number, len(lane.batches)) for lane in timeline.running_lanes] == [
        (0, 100),
        (1, 50),
    ]
    assert (timeline.limits, timeline.status) == ({"stacks": "denied"}, "complete")


def test_a_restart_keeps_the_lanes_and_forgets_what_was_judged():
    script = Script().batches(100).hang(2).batches(100).idle(11)
    timeline = script.add(ev.Phase, name="finish").timeline()
    lane = timeline.first_lane
    stall = lane.detector.stalls[0]
    judged = explain(lane, stall, lane.now).verdict, slide_cause(lane, 0)
    assert None not in judged
    assert (known_verdict(lane, stall), known_cause(lane, 0)) == judged
    timeline.restart()
    for event in script.events:
        timeline.add(event)
    assert timeline.first_lane is lane
    assert (known_verdict(lane, stall), known_cause(lane, 0)) == (None, None)


def test_a_slide_is_judged_again_once_more_of_it_has_run():
    script = Script().batches(100).idle(11)
    timeline, seen = script.timeline(), len(script.events)
    assert slide_cause(timeline.first_lane, 0) == "model"
    for event in script.batches(600, wait_ms=20, job_ms=150).events[seen:]:
        timeline.add(event)
    assert slide_cause(timeline.first_lane, 0) != "model"
