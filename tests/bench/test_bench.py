import hashlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.bench import ladder
from wsiprof.bench.result_file import load_bench
from wsiprof.cli.bench import FINGERPRINT
from wsiprof.probes import page_cache
from wsiprof.sessions.follower import Follower

from support import ROOT, WSIPROF, is_alive, needs_gpu, read_embeddings, record, run_cli, wait_for

MODELS = """
import torch

class InPlace(torch.nn.Module):
    def forward(self, x):
        return x.mul_(0.5)[:, :, ::56, ::56].flatten(1)

class Named(torch.nn.Module):
    def forward(self, x):
        return {"mean": x.mean()}

class Noisy(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) + torch.rand(1, device=x.device)
"""


def bench(*flags, code=0, **options):
    Path("models.py").write_text(MODELS)
    done = run_cli("bench", "--out", "b.json", *flags, **options)
    assert done.returncode == code, done.stderr
    return load_bench("b.json"), done.stdout


@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "models:InPlace", "--device", "cpu"],
        pytest.param(
            ["--model", "resnet18", "--weights", "random", "--batch-size", 20], marks=needs_gpu
        ),
    ],
)
def test_a_ladder_runs_the_same_tiles_on_every_rung(slide, tmp_path, flags):
    (tmp_path / "fast").mkdir()
    flags = [*flags, "--slide", slide, "--repeat", 2, "--stage", "fast", "--embeddings", "out"]
    result, printed = bench(*flags, "--note", "[bold]a note", "--cache-policy", "fresh-reader")
    (climbed,) = result.ladders
    assert list(climbed.rungs) == ["model-only", "cached", "wsi", "read-only"]
    for rung in climbed.rungs.values():
        assert [round(each.seconds * each.tiles_per_second) for each in rung.samples] == [63, 63]
        assert rung.best_seconds <= rung.median_seconds <= rung.worst_seconds
        assert rung.batch_latency.count == 8
    assert climbed.rungs["read-only"].samples[0].loop_fractions["forward"] is None
    assert climbed.load_seconds > 0
    features, *_ = read_embeddings(climbed.embeddings[0])
    assert climbed.agreement.agree
    assert climbed.agreement.sha256 == hashlib.sha256(features.tobytes()).hexdigest()
    assert (result.staging.bytes, os.listdir("fast")) == (slide.stat().st_size, [])  # noqa: PTH208
    assert result.run.slides[0].path == str(slide)
    assert (result.decode[0].threads, len(result.decode[0].samples)) == (1, 2)
    assert "[bold]a note" in printed
    assert run_cli("report", "b.json").stdout == printed
    Path("c.json").write_bytes(Path("b.json").read_bytes())
    assert "no clear difference" in run_cli("compare", "b.json", "c.json").stdout


def test_embeddings_that_differ_fail_the_bench_and_are_saved_as_such(slide):
    flags = [
        "--model",
        "none",
        "--model",
        "models:Noisy",
        "--model",
        "models:Named",
        "--repeat",
        1,
        "--warmup",
        0,
    ]
    result, printed = bench("--slide", slide, *flags, code=1)
    assert [len(each.rungs) for each in result.ladders] == [1, 4, 4]
    assert (result.ladders[2].agreement, "no embeddings are compared" in printed) == (None, True)
    assert result.ladders[1].agreement.max_error > result.ladders[1].agreement.tolerance
    assert (result.status, "DIFFER" in printed) == ("failed", True)


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    """A bench of the built-in slide, whose cached copy was damaged, with the page cache dropped."""
    folder = tmp_path_factory.mktemp("built-in")
    cached = folder / "wsiprof" / wsiprof.__version__ / "bench.tiff"
    cached.parent.mkdir(parents=True)
    cached.write_text("damaged")
    flags = ["--model", "none", "--repeat", 1, "--max-tiles", 50, "--cache-policy", "drop"]
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}
    done = run_cli("bench", "--out", folder / "b.json", *flags, env=env)
    assert done.returncode == 0, done.stderr
    return load_bench(folder / "b.json"), cached


def test_the_built_in_slide_is_mended_and_a_different_one_is_flagged(built_in):
    result, cached = built_in
    assert (result.labels, result.run.slides[0].path) == (["synthetic slide"], str(cached))
    flagged = any("like for like" in notice for notice in result.notices)
    assert flagged == (result.run.slides[0].fingerprint != FINGERPRINT)


def test_a_dropped_slide_is_read_into_the_page_cache_again(built_in):
    result, _ = built_in
    if notice := next((notice for notice in result.notices if "no effect" in notice), None):
        pytest.skip(notice)
    (only,) = result.ladders[0].rungs["read-only"].samples
    assert only.resident_before < only.resident_after


def test_dropping_a_file_on_tmpfs_is_said_to_have_no_effect():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.write(b"x" * 100_000)
        file.flush()
        assert "no effect: 100% stays" in page_cache.drop(file.name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--repeat", 0], "--repeat must be"),
        (["--duration", 3], "does not apply"),
        (["--stage", "nowhere"], "cannot stage"),
        (["--out", "kept.json"], "exists"),
        (["--level", 9], "no level 9"),
    ],
)
def test_bad_input_gets_one_line_and_harms_nothing(slide, tmp_path, flags, message):
    (tmp_path / "kept.json").write_text("mine")
    done = run_cli("bench", "--slide", slide, "--model", "none", *flags)
    assert (done.returncode, message in done.stderr.splitlines()[-1]) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.json", "mine")]


def test_a_signal_leaves_no_copy_and_no_process(slide, tmp_path):
    flags = ["--slide", slide, "--model", "none", "--repeat", "900", "--stage", "."]
    with subprocess.Popen([*WSIPROF, "bench", *flags], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"pass 2" in line)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    wait_for(lambda: not any(map(is_alive, family)))
    assert not list(tmp_path.iterdir())


def test_an_engine_that_is_killed_fails_the_bench_with_the_reason(slide):
    command = [*WSIPROF, "bench", "--slide", slide, "--model", "none", "--repeat", "900"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "pass 2" in line)
        (engine,) = psutil.Process(process.pid).children()
        engine.kill()
        assert "the engine was killed by SIGKILL" in process.stderr.read()
    assert process.returncode == 1


def test_record_stages_its_slides_as_a_phase(slide, tmp_path):
    flags = ["--slide", slide, "--model", "none", "--stage", ".", "--cache-policy", "warm"]
    session = record("s.json", *flags)
    assert (session.summary["tiles"], session.summary["phases"]["staging"] > 0) == (63, True)
    assert "were staged" in session.summary["notices"][0]
    assert session.run["slides"][0]["path"] == str(slide)
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]


@pytest.mark.parametrize(
    ("late", "gpu", "flag"),
    [
        ({}, {"others": 1, "others_busy": 0.0}, []),
        (
            {"cgroup": ev.Pressure(memory_some=300_000)},
            {"others": 0},
            ["memory pressure for 30% of the time"],
        ),
        ({}, {"others": 1}, ["another process used the GPU"]),
    ],
)
def test_a_disturbed_pass_is_flagged(late, gpu, flag):
    timeline = Timeline(Follower(ROOT / "tests/sessions/format-1.json").timeline.head)
    turn = {"slide": 0, "index": 0, "tiles": 8, "x": 0, "y": 0, "ready": 0, "loader_wait_ns": 0}
    for event in (
        ev.SystemSample(t=0, cgroup=ev.Pressure(memory_some=0)),
        ev.Phase(t=0, name="steady"),
        ev.Batch(t=10**9, start=0, compute_start=0, **turn),
        ev.GpuProcesses(t=10**9, **gpu),
        ev.SystemSample(t=10**9, **late),
    ):
        timeline.add(event)
    described = ladder.describe_pass(timeline, (None, None), expects_io=False)
    assert (described.disturbances, described.tiles_per_second) == (flag, 8)


def test_a_result_of_format_version_1_opens():
    path = ROOT / "tests/sessions/bench-1.json"
    assert len(load_bench(path).ladders[0].rungs["wsi"].samples) == 5
    assert "21,945" in run_cli("report", path).stdout
    assert "is a bench result" in run_cli("replay", path).stderr
