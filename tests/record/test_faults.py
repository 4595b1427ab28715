"""Real recordings, with signals sent to their real processes."""

import json
import os
import signal
import subprocess
import time

import h5py
import numpy as np
import psutil
import pytest

import wsiprof
from wsiprof.events import Batch, End, SystemSample, TilesFailed, WorkersStarted

from support import (
    WSIPROF,
    corrupt_block,
    events_of,
    is_alive,
    openslide_tiles,
    record,
    run_cli,
    stained,
    wait_for,
    write_slide,
)

MEAN_COLOUR = """
import time, torch

class MeanColour(torch.nn.Module):
    pretrained_cfg = {"input_size": (3, 64, 64), "mean": (0, 0, 0), "std": (1, 1, 1)}

    def forward(self, images):
        time.sleep(0.02)
        return images.mean(dim=(2, 3)) * 255
"""
MEAN_COLOUR_FLAGS = ["--model", "mean_colour:MeanColour", "--device", "cpu", "--embeddings", "out"]


def alerts(out):
    return wsiprof.load(out).summary["alerts"]


def worker_pid(out):
    return wait_for(lambda: events_of(out, WorkersStarted))[-1].pids[0]


def assert_embeddings_are_mean_colours(path, slide, count):
    with h5py.File(path) as file:
        assert len(file["coords"]) == count
        expected = openslide_tiles(slide, file["coords"][:], 64).mean(axis=(1, 2))
        np.testing.assert_allclose(file["features"][:], expected, atol=1e-2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_session(live, number):
    process, out = live
    assert wsiprof.load(out).summary["status"] == "running"
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (130, "")
    assert "interrupted" in stdout
    summary = json.loads(out.read_text())["summary"]
    assert (summary["status"], summary["alerts"]) == ("interrupted", [])
    assert summary["tiles"] > 0
    assert not any(map(is_alive, family))


def test_killing_the_recorder_ends_everything_and_keeps_the_run(live):
    process, out = live
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 4
    os.kill(worker_pid(out), signal.SIGSTOP)  # Even one that cannot run must go.
    killed_at = (time.monotonic_ns() - wsiprof.load(out).run["monotonic_origin_ns"]) / 1e9
    process.kill()
    wait_for(lambda: not any(map(is_alive, family)), seconds=2)
    summary = wsiprof.load(out).summary
    assert summary["status"] == "interrupted"
    assert summary["end_to_end_seconds"] > killed_at - 1


def test_killing_the_engine_fails_the_run_and_says_so(live):
    process, out = live
    family = psutil.Process(process.pid).children(recursive=True)
    family[0].kill()
    assert "the engine was killed by SIGKILL" in process.communicate()[1]
    assert (process.returncode, wsiprof.load(out).summary["status"]) == (1, "failed")
    wait_for(lambda: not any(map(is_alive, family)), seconds=2)


def test_a_frozen_worker_raises_an_alert_while_it_is_frozen(live):
    process, out = live
    os.kill(worker_pid(out), signal.SIGSTOP)
    (during,) = wait_for(lambda: alerts(out), seconds=2)
    assert (during["cause"], during["open"]) == ("worker-frozen", True)
    assert "STALL: worker 0 stopped" in process.stderr.readline()
    time.sleep(1.5)
    os.kill(worker_pid(out), signal.SIGCONT)
    assert "stall ended after" in process.stderr.readline()
    (after,) = wait_for(lambda: [alert for alert in alerts(out) if not alert["open"]])
    assert after["duration_s"] > 1.5


def test_a_recorder_that_is_suspended_causes_no_stall(live):
    process, out = live
    process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    process.send_signal(signal.SIGCONT)
    time.sleep(1)
    assert alerts(out) == []


def test_a_killed_worker_costs_no_tile(slide, tmp_path):
    (tmp_path / "mean_colour.py").write_text(MEAN_COLOUR)
    flags = ["--slide", slide, "--out", "s.json", "--workers", "2", "--batch-size", "4"]
    with subprocess.Popen([*WSIPROF, "record", *flags, *MEAN_COLOUR_FLAGS]) as process:
        wait_for(lambda: events_of("s.json", Batch))
        os.kill(worker_pid("s.json"), signal.SIGKILL)
    assert process.returncode == 0
    assert [(a["cause"], a["open"]) for a in alerts("s.json")] == [("worker-died", False)]
    planned = wsiprof.load("s.json").run["slides"][0]["tiles"]
    assert_embeddings_are_mean_colours("out/tissue.h5", slide, planned)


def test_an_interrupted_slide_leaves_no_embeddings(slide, tmp_path):
    (tmp_path / "mean_colour.py").write_text(MEAN_COLOUR)
    flags = ["--slide", slide, "--out", "s.json", "--batch-size", "1"]
    with subprocess.Popen([*WSIPROF, "record", *flags, *MEAN_COLOUR_FLAGS]) as process:
        wait_for(lambda: events_of("s.json", Batch))
        process.terminate()
    assert process.returncode == 130
    assert list((tmp_path / "out").iterdir()) == []


def test_damage_costs_only_its_own_tiles_and_slides(tmp_path):
    (tmp_path / "mean_colour.py").write_text(MEAN_COLOUR)
    (tmp_path / "a.svs").write_text("not a slide")
    good = write_slide(tmp_path / "good.tiff", stained(512, 512), block=128)
    (bad := tmp_path / "b.tiff").write_bytes(good.read_bytes())
    corrupt_block(bad, 0)
    session = record("s.json", "--slide", "a.svs", "--slide", bad, *MEAN_COLOUR_FLAGS, code=1)
    summary = session.summary
    assert (summary["status"], summary["failed_slides"]) == ("failed", 1)
    assert (summary["tiles"], summary["failed_tiles"]) == (60, 4)
    failed = {xy for event in events_of("s.json", TilesFailed) for xy in event.coords}
    assert failed == {(0, 0), (64, 0), (0, 64), (64, 64)}
    assert_embeddings_are_mean_colours("out/partial/b.h5", good, 60)
    assert not (tmp_path / "out/b.h5").exists()


def test_force_keeps_the_old_session_if_the_new_run_never_began(slide, tmp_path):
    (tmp_path / "s.json").write_text("precious")
    command = [*WSIPROF, "record", "--slide", slide, "--out", "s.json", "--force"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: events_of("s.json", SystemSample))
        process.terminate()
        assert "s.json was kept" in process.communicate()[1]
    assert process.returncode == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_model_that_fails_midway_gets_one_line(slide, tmp_path):
    failing = MEAN_COLOUR.replace("time.sleep(0.02)", "assert len(images) in (2, 7), 'short batch'")
    (tmp_path / "mean_colour.py").write_text(failing)
    done = run_cli(
        "record", "--slide", slide, "--out", "s.json", "--batch-size", 7, *MEAN_COLOUR_FLAGS
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "AssertionError: short batch" in line) == (1, True)
    assert "mean_colour.py" in events_of("s.json", End)[0].traceback
