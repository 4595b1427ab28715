"""Each cause, induced for real and so strongly that a busy machine does not hide it.

benchmarks/causes.py induces them at several strengths.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import faults
import harness
from support import run_cli, stained, write_slide

READING = ["--model", "none", "--workers", 2]
SMALL_MODEL = ["--tile-size", 64, "--device", "cpu", "--weights", "random", "--model"]


def summary_of(slide, flags, seconds=2, folder=Path(), **options):
    flags = ["--slide", slide, "--loop", "--duration", seconds, *flags]
    return harness.record("s", flags, folder, **options).summary


def causes(summary):
    return [summary["verdict"]["cause"], *summary["verdict"]["other_causes"]]


def require_stacks(summary):
    if "ptrace" in (reason := summary["limits"].get("stacks", "")):
        pytest.skip(reason)


@pytest.fixture(scope="module")
def frozen(slide, tmp_path_factory):
    folder, freeze = tmp_path_factory.mktemp("frozen"), partial(faults.freeze_worker, 2.5)
    return summary_of(slide, READING, seconds=3, folder=folder, during=freeze)


@pytest.fixture(scope="module")
def healthy(slide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    flags = [*SMALL_MODEL, "resnet18", "--stacks", "--kernel-trace", "--embeddings", folder / "out"]
    return harness.record("s", ["--slide", slide, *flags], folder), folder / "s.json"


@pytest.fixture(scope="module")
def large_blocks(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "large.tiff"
    return write_slide(path, stained(4096, 1024), block=4096, downsamples=(1, 16))


@pytest.mark.alone
def test_decode(slide):
    summary = summary_of(slide, ["--model", "none", "--workers", 1], seconds=1)
    assert "decode" in causes(summary)
    assert summary["workers"][0]["blocked_fraction"] < 0.5


@pytest.mark.alone
def test_read_amplification_is_named_and_cured_by_its_flags(large_blocks):
    sentence = "Each 224 px tile decodes a whole 4096 px block"
    flags = [*READING, "--reader", "openslide", "--batch-size", 4]
    before = summary_of(large_blocks, flags)
    assert "read-amplification" in causes(before)
    assert any(line.startswith(sentence) for line in before["verdict"]["evidence"])
    after = summary_of(large_blocks, [*flags, "--reader", "blocks"], seconds=0.5)
    assert after["read_amplification"] < before["read_amplification"] / 50


@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("cc"), reason="slowing storage needs a C compiler")
@pytest.mark.parametrize("reader", ["blocks", "openslide"])
def test_storage(slide, tmp_path, reader):
    env = faults.slow_storage(slide, 500, tmp_path)
    summary = summary_of(slide, [*READING, "--reader", reader, "--batch-size", 8], env=env)
    assert summary["verdict"]["cause"] == "storage"
    assert summary["verdict"]["predicted_tiles_per_second"] > 2 * summary["tiles_per_second"]


@pytest.mark.alone
def test_memory_pressure(tmp_path):
    slide = write_slide(tmp_path / "raw.tiff", stained(4096, 4096), compression=None)
    summary = summary_of(slide, READING, seconds=3, during=partial(faults.page_out, slide, 0))
    if (summary["pressure"]["host"]["memory"]["some_us"] or 0) < 300_000:
        pytest.skip("paging the slide out raised no memory PSI here")
    assert "memory-pressure" in causes(summary)


@pytest.mark.alone
def test_cpu_contention(slide):
    if len(os.sched_getaffinity(0)) > 16:
        pytest.skip("too many cores to fill")
    summary = summary_of(slide, READING, during=partial(faults.busy_loops, 4))
    assert summary["verdict"]["cause"] == "cpu-contention"


@pytest.mark.alone
def test_a_frozen_worker_is_named(frozen):
    (alert,) = frozen["alerts"]
    assert alert["cause"] == frozen["verdict"]["cause"] == "worker-frozen"
    assert "kill -CONT" in alert["advice"]


@pytest.mark.alone
def test_a_frozen_workers_stall_has_stacks(frozen):
    require_stacks(frozen)
    places = {stack["who"]: " ".join(stack["frames"]) for stack in frozen["alerts"][0]["stacks"]}
    assert "loop.py" in places.pop("loop")
    assert all("worker.py" in place for place in places.values())
    assert any("0" in who for who in places)


def test_a_dead_worker(slide):
    summary = summary_of(slide, READING, during=partial(faults.kill_worker, 1))
    assert [alert["cause"] for alert in summary["alerts"]] == ["worker-died"]
    assert "worker-died" in causes(summary)


@pytest.mark.alone
def test_gil(slide):
    flags = [*SMALL_MODEL, "planted_models:beside_busy_threads", "--batch-size", 1]
    verdict = summary_of(slide, flags, env=faults.busy_threads(1))["verdict"]
    assert verdict["cause"] == "gil"
    assert "'spinner'" in verdict["evidence"][0]


@pytest.mark.alone
def test_a_healthy_run_with_its_kernels(healthy):
    session, path = healthy
    summary, trace = session.summary, session.summary["kernel_trace"]
    assert summary["alerts"] == []
    # On a shared machine, other people's work may truly be in the way.
    assert summary["verdict"]["cause"] in ("model", "cpu-contention")

    assert summary["tiles"] == session.run["slides"][0]["tiles"]
    assert summary["tiles"] / summary["phases"]["steady"] == pytest.approx(
        summary["tiles_per_second"], rel=0.05
    )
    assert summary["phases"]["trace"] > trace["seconds"] >= 1
    assert trace["top_kernels"][0]["name"] == "aten::conv2d"
    assert trace["host_to_device_fraction"] is None
    assert "inflated" in run_cli("report", path).stdout


@pytest.mark.alone
def test_a_healthy_runs_stacks_show_the_model_only_in_the_loop(healthy):
    summary = healthy[0].summary
    require_stacks(summary)
    assert any("conv" in frame for frame in summary["stacks"]["loop"])
    assert not any("conv" in frame for frame in summary["stacks"]["workers"])
