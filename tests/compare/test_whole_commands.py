"""Work that only moves out of the loop is no gain."""

import pytest

from wsiprof import events as ev

from scripted import Script
from watched import Watched


def test_work_that_moved_to_a_thread_is_no_speed_up(document, compare_files):
    inside = Watched().part("imports", 3).loop(after=150).end().saved("post.json")
    moved = Watched().part("imports", 3).loop().work(6).end().saved("thread.json")
    [found] = document(inside, moved)["comparisons"]
    assert (found["finding"], found["basis"]) == ("no clear difference", "whole command")
    assert (found["speedup"], found["loop_speedup"]) == pytest.approx((1, 3.9), abs=0.05)
    printed = " ".join(compare_files(inside, moved)[1].out.split())
    assert "Time moved loop -6.0 s, after +6.0 s" in printed


def test_the_gate_sees_a_slowdown_outside_the_loop_and_needs_no_loop(compare_files):
    fast, slow = (Watched().loop().work(s).end().saved(f"{s}.json") for s in (1, 9))
    assert compare_files(fast, slow, gate=10)[0] == 1
    fast, slow = (Watched().part("imports", 1).work(s).end().saved(f"{s}.json") for s in (4, 8))
    assert [compare_files(*pair, gate=10)[0] for pair in ((fast, slow), (slow, fast))] == [1, 0]


def test_the_engines_finish_counts(document, session, tmp_path):
    late = Script(planned=40).batches(40).add(ev.Phase, name="finish").idle(1.3)
    late = late.add(ev.End, status="complete").save(tmp_path / "late.json")
    [found] = document(session("a.json"), late)["comparisons"]
    assert (found["finding"], found["stage"], found["loop_speedup"]) == ("slower", None, 1)
    assert found["speedup"] == pytest.approx(0.5)
