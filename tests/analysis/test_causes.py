"""The rules, on scripted readings and on readings that were recorded on an H100."""

import gzip
import json

import pytest
from msgspec.structs import replace

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.diagnosis.suggestions import suggestions
from wsiprof.analysis.diagnosis.verdict import judge
from wsiprof.analysis.metrics.window import measure
from wsiprof.analysis.report.summary import summarise
from wsiprof.events.facts import ThreadStack
from wsiprof.units import GIB, MIB, MS, SECOND

from scripted import BATCH, Script
from support import ROOT

STARVED = {"wait_ms": 20, "job_ms": 160}


def verdict_of(script):
    return summarise(script.timeline()).verdict


def recorded(name, change=lambda event: None):
    packed = (ROOT / "tests" / "sessions" / f"h100-{name}.json.gz").read_bytes()
    document = json.loads(gzip.decompress(packed))
    for event in document["events"]:
        change(event)
    with open("s.json", "w") as file:  # noqa: PTH123
        json.dump(document, file)
    return wsiprof.load("s.json").summary


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("launch-bound", "launch-bound", "a kernel runs for only 44%"),
        ("shared", "gpu-shared", "1 other process"),
        ("idle-neighbour", "model", "of its ceiling"),
        ("gil", "gil", "'spinner'"),
    ],
)
def test_recorded_gpu_causes(name, cause, words):
    verdict = recorded(name)["verdict"]
    assert (verdict["cause"], verdict["other_causes"]) == (cause, [])
    assert words in verdict["evidence"][0]


def test_a_neighbours_kernels_are_not_counted_as_ours():
    shared, alone = recorded("shared"), recorded("idle-neighbour")
    slowdown = shared["tiles_per_second"] / alone["tiles_per_second"]
    assert shared["gpu_busy_fraction"] == pytest.approx(slowdown, abs=0.1)
    predicted = shared["verdict"]["predicted_tiles_per_second"]
    assert predicted == pytest.approx(alone["tiles_per_second"], rel=0.1)


@pytest.mark.parametrize(
    ("mask", "limit_w", "cause"),
    [(0x4, 700, "model"), (0x4, 250, "gpu-throttled"), (0x20, 700, "gpu-throttled")],
    ids=["capped at full power", "a lowered power limit", "heat"],
)
def test_only_an_unusual_limit_on_the_clock_is_throttling(mask, limit_w, cause):
    def slow_the_clock(event):
        if event["kind"] == "gpu_sample":
            event.update(clock_events=mask, sm_clock_mhz=1200)
        elif event["kind"] == "gpu_identified":
            event["gpu"]["power_limit_w"] = limit_w

    assert recorded("idle-neighbour", slow_the_clock)["verdict"]["cause"] == cause


@pytest.mark.parametrize(
    ("throttled", "others", "queued", "cause"),
    [
        (0.95, 0, 0.74, "cpu-quota"),
        (0.95, 0, 0.0, "cpu-quota"),
        (0, 15, 0.74, "cpu-contention"),
        (0, 0, 0.74, "decode"),
    ],
    ids=["throttled", "throttled and counted as blocked", "strangers", "behind its own workers"],
)
def test_who_keeps_the_workers_off_their_cores(throttled, others, queued, cause):
    script = Script().on(cpu_quota=1.0)
    periods = 1 / (100 * MS)
    script.rates |= {"quota_periods": periods, "throttled_periods": throttled * periods}
    script.rates |= {"cpu_ns": 1, "others_cpu_ns": others}
    verdict = verdict_of(script.batches(200, **STARVED, on_cpu=0.25, queued=queued))
    assert verdict.cause == cause
    gain = None if cause == "decode" else pytest.approx(3200, rel=0.01)
    assert verdict.predicted_tiles_per_second == gain


def test_the_audits_slow_passes_are_blamed_on_memory_and_no_others():
    script, passes = Script(workers=8).on(own_cgroup=True), []
    for seconds, stalled in zip(
        (43.97, 3.80, 3.70, 3.79, 14.25), (36.8, 0.03, 0, 0.01, 9.6), strict=True
    ):
        script.rates["cgroup_memory"], began = stalled / seconds, script.t
        turn_ms = seconds * 1000 / 40
        script.batches(40, turn_ms - 20, job_ms=8 * turn_ms, on_cpu=3.6 / seconds, storage=0.8)
        passes.append((began, script.t))
    lane = script.timeline().first_lane
    verdicts = [judge(lane, measure(lane, *span)) for span in passes]
    assert [v.cause for v in verdicts] == ["memory-pressure", *["decode"] * 3, "memory-pressure"]
    assert not any(verdict.other_causes for verdict in verdicts[1:4])
    assert "stall on memory 83% of the time" in verdicts[0].evidence[0]


@pytest.mark.parametrize("own_cgroup", [True, False])
def test_the_hosts_pressure_convicts_only_with_a_sign_from_the_run(own_cgroup):
    def under_pressure(**job):
        script = Script().on(own_cgroup=own_cgroup)
        script.rates |= {"host_memory": 0.6, "cgroup_memory": 0 if own_cgroup else 0.6}
        return verdict_of(script.batches(100, **job))

    assert under_pressure().cause == "model"
    assert under_pressure(**STARVED).cause == "decode"
    blocked = {**STARVED, "on_cpu": 0.2, "storage": 0.8}
    assert under_pressure(**blocked, disk_bytes=0).cause == "storage"
    expected = "storage" if own_cgroup else "memory-pressure"
    assert under_pressure(**blocked, disk_bytes=MIB).cause == expected


@pytest.mark.parametrize(
    ("blocked", "causes"), [(0.7, ["storage", "decode"]), (0.25, ["decode", "storage"])]
)
def test_of_two_causes_the_costlier_leads(blocked, causes):
    verdict = verdict_of(Script().batches(100, **STARVED, on_cpu=1 - blocked, storage=blocked))
    assert [verdict.cause, *verdict.other_causes] == causes
    assert any("blocked on the slide's file" in line for line in verdict.evidence)


def test_a_bad_minute_is_not_diluted_by_the_healthy_rest():
    script = Script().batches(500, job_ms=70).batches(5, 580, job_ms=600, on_cpu=0.1, storage=0.9)
    assert verdict_of(script.batches(500, job_ms=70)).cause == "storage"


def test_a_brief_interruption_is_named_but_does_not_lead():
    script = Script().batches(1000)
    script.stopped = (1,)
    script.hang(1).stopped = ()
    verdict = verdict_of(script.batches(1000))
    assert (verdict.cause, verdict.other_causes) == ("model", ["worker-frozen"])


@pytest.mark.parametrize(
    ("worker", "frame", "cause"),
    [(2, "_fetch (blocks.py:84)", "storage"), (2, "recv_fds (socket.py:1)", "unknown")],
)
def test_a_read_that_has_not_returned_is_seen_in_the_dump(worker, frame, cause):
    thread = ThreadStack(name="MainThread", running=False, owns_gil=False, frames=[frame])
    script = (
        Script().batches(50).hang(1.2).add(ev.StackDump, pid=1, worker=worker, threads=[thread])
    )
    (alert,) = summarise(script.hang(1).timeline()).alerts
    assert (alert.cause, alert.stacks[0].who) == (cause, "worker 2")
    assert ("No worker has finished a job" in " ".join(alert.evidence)) == (cause == "unknown")


@pytest.mark.parametrize(
    ("stage", "cause"), [("preprocess", "host-preprocess"), ("write", "write")]
)
def test_stages_of_the_loop_that_crowd_out_the_model(stage, cause):
    script = Script(gpu=False, read_size=448).batches(100)
    halves = {"forward_ns": 10 * MS, f"{stage}_ns": 10 * MS}
    script.events = [replace(e, **halves) if isinstance(e, ev.Batch) else e for e in script.events]
    verdict = verdict_of(script)
    assert (verdict.cause, verdict.predicted_tiles_per_second) == (cause, pytest.approx(6400))


def test_waiting_for_the_next_slide_is_start_up():
    script = Script(planned=100).batches(100).hang(3)
    summary = summarise(script.timeline())
    assert (summary.verdict.cause, summary.alerts[0].cause) == ("startup", "startup")


def test_each_workers_time_is_split():
    script = Script().batches(400, job_ms=40, on_cpu=0.5, queued=0.2)
    workers = summarise(script.timeline()).workers
    assert [worker.tiles for worker in workers] == [100 * BATCH] * 4
    for w in workers:
        shares = w.cpu_fraction, w.run_queue_fraction, w.blocked_fraction, w.idle_fraction
        assert shares == pytest.approx((0.25, 0.1, 0.15, 0.5), abs=0.01)


def warnings_of(script):
    return {warning.kind: warning.message for warning in summarise(script.timeline()).warnings}


@pytest.mark.parametrize(("seconds", "warned"), [(30, True), (8, False)])
def test_memory_that_keeps_growing_is_told_from_a_cache_that_fills(seconds, warned):
    script = Script()
    for second in range(30):
        script.rss_bytes += 100 * MIB if second < seconds else 0
        script.batches(SECOND // (20 * MS))
    assert ("by 5.9 GiB a minute" in warnings_of(script).get("memory-growth", "")) == warned
    assert len(warnings_of(script)) == warned


def test_a_model_left_on_the_cpu_beside_a_gpu():
    (warning,) = recorded("on-cpu")["warnings"]
    assert (warning["kind"], "H100" in warning["message"]) == ("model-on-cpu", True)


@pytest.mark.parametrize(("free", "kinds"), [(64 * MIB, ["shm-too-small"]), (8 * GIB, [])])
def test_a_queue_that_does_not_fit_in_dev_shm(free, kinds):
    script = Script().on(shm_free_bytes=free).batches(10)
    assert not warnings_of(script)
    ready = next(event for event in script.events if isinstance(event, ev.EngineReady))
    script.add(ev.EngineReady, engine=replace(ready.engine, shm_queue_bytes=GIB))
    assert list(warnings_of(script)) == kinds


def test_a_healthy_runs_ceiling_is_not_offered_as_a_gain():
    verdict = verdict_of(Script().batches(100))
    assert suggestions(verdict, rate=2000) == [(verdict.advice, None)]


def test_a_busy_machine_does_not_hide_the_flags_that_would_help():
    script = Script(forward_ms=5, reader="openslide", blocks_tile_ns=300_000)
    script.rates["others_cpu_ns"] = 15
    script.batches(60, wait_ms=95, job_ms=400, on_cpu=0.3, queued=0.7, amplification=300)
    verdict = summarise(script.end().timeline()).verdict
    assert (verdict.cause, verdict.other_causes) == ("cpu-contention", ["read-amplification"])
    assert verdict.alternatives[0].flags[:2] == ["--reader", "blocks"]


def test_a_cohorts_mean_amplification_is_not_put_down_to_one_block_size():
    script = Script(forward_ms=5, reader="openslide")
    (first,) = (event for event in script.events if isinstance(event, ev.SlideOpened))
    small = replace(first.facts, block=(256, 256))
    script.add(ev.SlideOpened, slide=1, facts=small, map=None)
    script.batches(60, wait_ms=95, job_ms=400, amplification=12)
    (sign, *_) = summarise(script.end().timeline()).verdict.evidence
    assert "12.0x their pixels on average" in sign and "up to 4096x4096" in sign
