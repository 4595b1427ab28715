import pytest

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.units import MS

from scripted import BATCH, Script


def summary_of(script):
    return summarise(script.timeline())


def test_fractions_are_weighted_by_time_and_not_by_batch():
    summary = summary_of(Script().batches(100).hang(4).batches(100).end())
    assert summary.tiles == 200 * BATCH
    assert summary.tiles_per_second == pytest.approx(200 * BATCH / 8)
    assert summary.loader_wait_fraction == pytest.approx(0.5)
    assert summary.forward_fraction == pytest.approx(0.5)
    assert summary.gpu_busy_fraction == pytest.approx(0.5)
    assert summary.stages["loader_wait"].max_ms == pytest.approx(4000)
    assert sum(filter(None, summary.phases.values())) == pytest.approx(summary.end_to_end_seconds)
    assert summary.pressure["cgroup"]["io"]["some_us"] == pytest.approx(11.2e6 / 4, rel=0.01)


@pytest.mark.parametrize(
    ("wait_ms", "nvml", "busy"),
    [(0, 1.0, 1.0), (60, 0.25, 0.25), (0, 0.1, 0.1), (0, 0.0, 0.0), (60, 1.0, 0.25)],
    ids=["saturated", "starved", "launch-bound", "held by the GIL", "starved beside a stranger"],
)
def test_gpu_busy_needs_both_the_events_and_nvml_to_agree(wait_ms, nvml, busy):
    summary = summary_of(Script().batches(100, wait_ms, utilization=nvml).end())
    assert summary.gpu_busy_fraction == pytest.approx(busy, abs=0.01)


def test_what_was_not_measured_is_none_with_a_reason():
    on_cpu = summary_of(Script(gpu=False).batches(50).end())
    assert on_cpu.gpu_busy_fraction is on_cpu.stages["copy"] is on_cpu.stages["write"] is None
    assert on_cpu.limits["GPU"] == "the model runs on the CPU"
    brief = summary_of(Script().batches(2).end())
    assert brief.gpu_busy_fraction is None
    assert "NVML" in brief.limits["GPU busy"]
    idle = summary_of(Script().end("interrupted"))
    assert idle.tiles_per_second is idle.loader_wait_fraction is idle.read_amplification is None


def test_a_wait_that_never_ended_still_counts():
    summary = summary_of(Script().batches(100).hang(6))
    assert summary.status == "interrupted"
    assert summary.loader_wait_fraction == pytest.approx(0.75)
    assert [alert.open for alert in summary.alerts] == [True]


def test_dropped_batches_keep_their_tiles():
    summary = summary_of(Script().batches(10).add(ev.Dropped, count=3, tiles=128).end())
    assert (summary.tiles, summary.timed_batches, summary.dropped_events) == (768, 10, 3)


OPENSLIDE = {"reader": "openslide", "openslide_cache_bytes": 32 << 20}


@pytest.mark.parametrize(
    ("slide", "pace", "cause", "flags"),
    [
        ({}, {}, "model", []),
        ({}, {"wait_ms": 20, "job_ms": 160}, "decode", ["--workers", "10"]),
        (
            {**OPENSLIDE, "blocks_tile_ns": MS // 4},
            {"wait_ms": 480, "job_ms": 2000, "amplification": 334},
            "read-amplification",
            ["--reader", "blocks"],
        ),
        (
            {**OPENSLIDE, "blocks_refusal": "another vendor"},
            {"wait_ms": 480, "job_ms": 2000, "amplification": 334},
            "read-amplification",
            ["--supertile", "8", "--openslide-cache", "256MiB"],
        ),
        ({**OPENSLIDE}, {"amplification": 334}, "model", []),
        ({}, {"wait_ms": 20, "job_ms": 160, "on_cpu": 0.2}, "unknown", []),
        ({}, {"wait_ms": 20, "job_ms": 5}, "unknown", []),
        ({}, {"utilization": 0.1}, "launch-bound", ["--batch-size", "1024"]),
    ],
)
def test_verdicts(slide, pace, cause, flags):
    verdict = summary_of(Script(**slide).batches(100, **pace).end()).verdict
    assert (verdict.cause, verdict.flags) == (cause, flags)
    assert verdict.evidence


def test_amplification_is_explained_in_the_users_terms():
    script = Script(**OPENSLIDE, blocks_tile_ns=2 * MS, workers=15)
    verdict = summary_of(script.batches(100, 110, job_ms=2000, amplification=334).end()).verdict
    assert verdict.evidence[0] == (
        "Each 224 px tile decodes a whole 4096 px block (about 334x), because a block needs 64 MiB"
        " and OpenSlide's cache holds 32 MiB."
    )
    assert verdict.predicted_tiles_per_second == 3200  # The workers could supply 7,500.


@pytest.mark.parametrize(
    ("ways", "flags", "gains"),
    [
        (("compile", "fp8"), ["--compile"], [1.25, 1.7]),
        (("fp8",), ["--precision", "fp8"], [1.7 / 1.25]),
        ((), [], [1]),
    ],
)
def test_a_model_bound_run_gives_its_arithmetic_its_energy_and_what_would_be_faster(
    ways, flags, gains
):
    script, rate = Script(workers=16), BATCH * 50
    figures = {"flops_per_tile": 125 * 10**9, "card_tflops": 640, "faster_ways": ways}
    script.add(ev.Ceiling, tiles_per_second=rate, batch_ns=20 * MS, batches=3, **figures)
    summary = summary_of(script.batches(250).end())
    verdict = summary.verdict
    assert summary.model_tflops == 400 and "400 TFLOP/s, 62% of the 640" in verdict.evidence[1]
    # 350 W, from the first sample at 0.2 s to the last at 8.4 s.
    assert summary.energy_joules == pytest.approx(350 * 8.2)
    predicted = [each.predicted_tiles_per_second for each in (verdict, *verdict.alternatives)]
    assert verdict.flags == flags and predicted == pytest.approx([rate * gain for gain in gains])
