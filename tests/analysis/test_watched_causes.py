"""The causes of a watched loop, and the steps that mend them, on a made-up clock."""

import heapq
import random

import msgspec
import numpy as np
import pytest

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.metrics.storage import storage_shortage
from wsiprof.events import codec
from wsiprof.units import MS

from scripted import Script
from watched import BATCH, H100, Watched


def summary_of(machine=(), **loop):
    return Watched(**dict(machine)).loop(**loop).end().summary()


@pytest.mark.parametrize(
    ("loop", "causes"),
    [
        ({"after": 150, "written": 100}, ["post-process"]),
        ({"after": 150, "written": 1 << 20}, ["write"]),
        ({"after": 900, "written": 8192}, ["post-process"]),
        ({"gc": 150}, ["gc"]),
        ({"collate": 900}, ["collate"]),
        (
            {"transform": 900, "threads": 16, "queued": 4000},
            ["thread-oversubscription", "transform"],
        ),
        ({"transform": 900, "threads": 2}, ["transform"]),
        ({"collate": 2000, "after": 150}, ["collate", "post-process"]),
        ({"transform": 600, "after": 150}, ["post-process", "transform"]),
        ({"gc": 150, "after": 100, "written": 1 << 20}, ["gc", "write"]),
        ({"batches": 16, "read": 100}, ["model"]),
    ],
)
def test_each_cause_is_named_and_so_is_a_second(loop, causes):
    verdict = summary_of(**loop).verdict
    assert [verdict.cause, *verdict.other_causes] == causes


def test_one_full_collection_in_a_short_loop_is_no_cause():
    job = Watched().loop(batches=30).end()
    last = max(n for n, event in enumerate(job.events) if isinstance(event, ev.Batch))
    job.events[last] = msgspec.structs.replace(job.events[last], gc_ns=300 * MS)
    assert job.summary().verdict.cause == "model"


def test_a_watched_loop_has_a_ceiling_from_its_own_passes():
    summary = summary_of(read=900)
    assert summary.ceiling_tiles_per_second == pytest.approx(BATCH / 0.05)
    assert summary.tiles_per_second < summary.ceiling_tiles_per_second / 4


def test_a_model_that_queued_for_its_cores_has_no_ceiling():
    job = Watched()
    for ns in (0, 1000 * MS):
        times = dict.fromkeys(
            ("cpu_ns", "run_queue_ns", "threads_cpu_ns", "threads_run_queue_ns"), ns
        )
        job.loop().add(ev.LoopSample, **times)
    summary = job.end().summary()
    assert summary.ceiling_tiles_per_second is None
    assert "queued for its cores" in summary.limits["ceiling"]


def test_steps_go_on_past_the_model_and_each_assumes_those_before_it():
    clam = {"batches": 200, "workers": 8, "read": 600, "transform": 400, "gpu": H100}
    verdict = summary_of(forward=160, **clam).verdict
    assert [(step.cause, step.flags, step.changes_results) for step in verdict.steps] == [
        ("model", ['torch.autocast("cuda")'], True),
        ("decode", ["num_workers=16"], False),
        ("decode", ["wsiprof.read_tiles"], True),
    ]
    assert [step.binds_next for step in verdict.steps] == ["decode", "decode", "model"]
    assert verdict.predicted_tiles_per_second == verdict.steps[0].predicted_tiles_per_second
    followed = [{"workers": 8}, {"workers": 16}]
    for step, changed in zip(verdict.steps, followed, strict=False):
        measured = summary_of(forward=25, **clam | changed).tiles_per_second
        assert step.predicted_tiles_per_second == pytest.approx(measured, rel=0.1)


def commands_after(*changes, **asked):
    job = Watched().loop(batches=200, workers=8, read=900, forward=160, gpu=H100, cached=1)
    job.run.settings.update(asked)
    for setting, value in changes:
        job.add(ev.SettingChanged, setting=setting, value=value)
    return [step.command for step in job.end().summary().verdict.steps]


def test_each_step_is_the_users_command_with_all_the_changes_so_far():
    changes = ["--apply autocast=fp16", "--apply num_workers=16", "--apply reader=blocks"]
    expected = [f"wsiprof run {' '.join(changes[:n])} -- python job.py" for n in (1, 2, 3)]
    assert commands_after()[:3] == expected


def test_a_command_keeps_what_was_applied_and_asks_for_nothing_that_was_declined():
    declined = ("autocast", None), ("reader", None)
    commands = commands_after(
        *declined, ("num_workers", "8"), apply=["num_workers=8", "safe", "autocast=fp16"]
    )
    assert commands[0] is None
    assert commands[1].startswith(
        "wsiprof run --apply num_workers=16 --apply safe --apply autocast"
    )
    assert not any("reader" in command for command in filter(None, commands))


def test_no_command_overrules_what_safe_found_to_be_unsafe():
    job = Watched().loop(batches=200, read=1600)
    job.run.settings["apply"] = ["safe"]
    job.add(ev.SettingChanged, setting="num_workers", for_results=True)
    step = job.end().summary().verdict.steps[0]
    assert (step.flags, step.command, step.changes_results) == (["num_workers=16"], None, True)


def test_no_prediction_counts_on_a_core_that_others_take():
    free, crowded = (summary_of({"taken": n}, batches=200, read=1600).verdict for n in (0, 10))
    assert (free.flags, crowded.flags) == (["num_workers=16"], ["num_workers=6"])
    assert crowded.predicted_tiles_per_second < 6 * BATCH / 1.62


def test_an_engines_step_is_a_command_that_spares_the_session():
    script = Script(workers=2).batches(100, wait_ms=80, job_ms=200)
    script.run.command[:] = ["wsiprof", "record", "--slide", "a b.svs", "--workers=2", "--out", "s"]
    [step] = Watched.summary(script.end()).verdict.steps
    assert step.command == f"wsiprof record --slide 'a b.svs' --workers {step.flags[1]}"


def storage_jobs(workers, wait_ns):
    """Jobs of 20 reads of uneven size. `wait_ns` is given the time and a read's bytes."""
    script, seeded = Script(workers=workers), random.Random(0)
    turns = [(script.t, worker, 0, script.t, 0, 20_000) for worker in range(workers)]
    for _ in range(20 * 12 * workers):
        now, worker, done, start, total, size = heapq.heappop(turns)
        now, done, total = now + wait_ns(now, size) + MS // 10, done + 1, total + size
        if done == 20:
            job = {"slide": 0, "job": 0, "tiles": 20, "read_ns": now - start, "cpu_ns": 2 * MS}
            amounts = {"pixels_covered": 20, "pixels_decoded": 20, "bytes_read": total}
            script.events.append(
                ev.WorkerBatch(t=now, start=start, worker=worker, **job, **amounts)
            )
            done, start, total, size = 0, now, 0, seeded.randrange(5_000, 40_000)
        heapq.heappush(turns, (now, worker, done, start, total, size))
    return script.timeline().first_lane


def shared_link():
    free_at = [0]

    def wait_ns(now, size):
        free_at[0] = max(free_at[0], now) + 100 * size
        return free_at[0] - now

    return wait_ns


@pytest.mark.parametrize(
    ("workers", "storage", "shortage"),
    [
        (4, shared_link, "bandwidth"),
        (16, shared_link, "bandwidth"),
        (1, shared_link, None),
        (1, lambda: lambda now, size: 5 * MS, "latency"),
        (8, lambda: lambda now, size: 5 * MS, "latency"),
        (8, lambda: lambda now, size: 100 * size, "latency"),
    ],
)
def test_a_full_link_is_told_from_a_distant_server_or_left_open(workers, storage, shortage):
    lane = storage_jobs(workers, storage())
    assert storage_shortage(lane, 0, lane.now) == shortage


def test_a_prediction_from_an_array_is_saved_as_any_number_is():
    job = Watched()
    for name in "abc":
        job.loop(batches=8, slide=name, read=4, transform=1).work(0.3)
    step = wsiprof.load(job.end().saved("s.json")).summary["verdict"]["steps"][0]
    assert (step["cause"], type(step["predicted_seconds"])) == ("startup", float)
    assert codec.to_json([np.float64(0.5), np.int64(2), np.bool_(True)]) == b"[0.5,2,true]"
