import pytest

from wsiprof import events as ev
from wsiprof.analysis.diagnosis.alerts import alerts_until
from wsiprof.units import MS, SECOND

from scripted import Script


def alerts(script):
    timeline = script.timeline()
    return alerts_until(timeline.first_lane, timeline.now)


def test_an_alert_opens_during_the_hang_and_closes_with_its_duration():
    script = Script().batches(50)
    began = script.t
    assert alerts(script.hang(1.0)) == []
    (during,) = alerts(script.hang(0.2))
    assert (during.start, during.open) == (began, True)
    (after,) = alerts(script.hang(1.8).batches(50))
    assert (after.end - after.start, after.open) == (3 * SECOND + 20 * MS, False)


def test_a_hang_inside_the_model_is_found_by_the_samples_alone():
    (alert,) = alerts(Script().batches(50).idle(1.4))
    assert (alert.open, alert.cause) == (True, "unknown")


def test_a_steadily_slow_model_is_no_stall_from_its_first_batch_on():
    script = Script(gpu=False, forward_ms=4000).batches(5)
    assert alerts(script) == []
    assert alerts(script.hang(15).batches(1)) == []
    assert len(alerts(script.hang(21))) == 1


def test_a_stopped_worker_and_the_gap_that_it_causes_are_one_alert():
    script = Script().batches(50)
    script.stopped = (2,)
    assert [(a.cause, a.open) for a in alerts(script.batches(15))] == [("worker-frozen", True)]
    script.hang(3).stopped = ()
    (alert,) = alerts(script.batches(50))
    assert (alert.message, alert.open) == ("worker 2 stopped by a signal", False)
    assert (alert.end - alert.start) / SECOND == pytest.approx(3.2, abs=0.2)


def test_a_death_lasts_until_the_workers_are_replaced():
    script = Script().batches(50).add(ev.WorkerDied, worker=1, exit_code=-9)
    script.dead = (0, 1, 2, 3)  # The engine ends the rest.
    script.hang(0.6)  # And a sample of the old workers may come after the news of the new ones.
    (alert,) = alerts(script.add(ev.WorkersStarted, pids=[5, 6, 7, 8]).batches(50))
    assert (alert.cause, alert.message) == ("worker-died", "worker 1 died")
    assert alert.end - alert.start == 600 * MS


def test_a_restart_that_ends_just_short_of_a_stall_is_still_one_alert():
    script = Script().batches(50).add(ev.WorkerDied, worker=1, exit_code=-9).idle(0.95)
    (alert,) = alerts(script.add(ev.WorkersStarted, pids=[5, 6, 7, 8]).batches(1, 80).batches(50))
    assert (alert.cause, alert.end - alert.start) == ("worker-died", 1050 * MS)


def test_workers_that_end_with_the_run_raise_nothing():
    script = Script().batches(50).add(ev.Phase, name="finish")
    script.dead = (0, 1)
    assert alerts(script.idle(3)) == []


def test_batches_that_were_only_reported_late_are_no_stall():
    script = Script().batches(150)
    late = [e for e in script.events if isinstance(e, ev.Batch)][50:]
    script.events = [e for e in script.events if e not in late]
    assert len(alerts(script)) == 1
    script.events += late
    assert alerts(script) == []
