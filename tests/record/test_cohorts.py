"""Many slides in one run: lanes, lists, --resume, --sample, and the ranks of a cluster."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

import wsiprof
from wsiprof.engine.planning.slide_queue import SlideQueue
from wsiprof.errors import InputError
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.record.preflight import plan_run, plan_trials
from wsiprof.settings import Settings

from launchers import torchrun
from support import WSIPROF, needs_gpu, read_embeddings, record, run_cli, stained, write_slide

NAMES = ("a.1.svs", "a.2.svs", "b & [c] é.SVS", "d.tiff", "e.tiff")
IDS = ("a.1", "a.2", "b & [c] é", "d", "e")
MEANS = """
import torch
def build(): return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """Of 4, 6, 8, 10 and 12 tiles."""
    folder = tmp_path_factory.mktemp("cohort")
    for number, name in enumerate(NAMES):
        write_slide(folder / name, stained(224 * (number + 2), 448, number))
    return folder


@pytest.fixture(scope="module")
def embedded(slides, tmp_path_factory):
    """The cohort and a bad slide, from a list, on two lanes."""
    folder = tmp_path_factory.mktemp("embedded")
    shutil.copytree(slides, folder / "slides")
    (folder / "slides/bad.svs").write_text("no slide")
    (folder / "means.py").write_text(MEANS)
    rows = [f"{name};slides/{file}" for name, file in zip(IDS[:4], NAMES, strict=False)]
    rows += ["bad;slides/bad.svs", "007;slides/e.tiff"]
    (folder / "list.csv").write_text("\r\n".join(["Sample_ID;image_path", *rows]), "utf-8-sig")
    flags = ["--manifest", "list.csv", "--model", "means:build", "--embeddings", "features"]
    session = record(folder / "s.json", *flags, "--device", "cpu,cpu", code=1, cwd=folder)
    return folder, flags, session


def test_lanes_do_each_slide_once_and_a_bad_one_stops_no_other(embedded):
    folder, _, session = embedded
    summary = session.summary
    assert summary["message"] == "1 slide could not be processed"
    assert [(s["id"], s["status"], s["tiles"]) for s in summary["per_slide"]] == [
        *zip(IDS[:4], ["done"] * 4, (4, 6, 8, 10), strict=True),
        ("bad", "failed", 0),
        ("007", "done", 12),
    ]
    assert [lane["tiles"] > 0 for lane in summary["lanes"]] == [True, True]
    assert (summary["tiles"], summary["slides"], summary["failed_slides"]) == (40, 6, 1)
    files = {path.stem for path in (folder / "features").iterdir()}
    assert files == {*IDS[:4], "007"}
    assert len(read_embeddings(folder / "features/007.h5")[0]) == 12


def test_resume_does_only_what_is_missing_unfinished_or_changed(embedded, tmp_path):
    shutil.copytree(embedded[0], tmp_path, dirs_exist_ok=True)
    features = tmp_path / "features"
    (features / "a.1.h5").unlink()
    with h5py.File(features / "a.2.h5", "r+") as file:
        file.attrs["complete"] = False
    (tmp_path / "slides/d.tiff").touch()
    write_slide(tmp_path / "slides/e.tiff", stained(448, 448, 9))
    before = {path.name: path.read_bytes() for path in features.iterdir()}

    summary = record("s.json", *embedded[1], "--device", "cpu", "--resume", code=1).summary
    assert {s["id"]: s["status"] for s in summary["per_slide"]} == {
        "a.1": "done",
        "a.2": "done",
        "d": "skipped",
        "bad": "failed",
        "007": "failed",
    }
    assert "was made from another file" in summary["failures"][0]
    assert (summary["cohort"]["slides"], summary["cohort"]["skipped"]) == (6, 2)
    assert wsiprof.load("s.earlier1.json").summary == embedded[2].summary
    changed = [name for name, old in before.items() if (features / name).read_bytes() != old]
    assert changed == ["a.2.h5"]
    old, new = (read_embeddings(each / "features/a.1.h5") for each in (embedded[0], tmp_path))
    np.testing.assert_array_equal(old[0], new[0])


def test_ranks_refuse_an_out_that_would_hide_their_sessions(slides, tmp_path):
    (tmp_path / "run.json").touch()
    with pytest.raises(InputError, match="would hide"):
        plan_run(Settings(slide=(str(slides),), share="0/2", force=True), tmp_path / "run.json")


def test_max_tiles_is_divided_among_the_lanes(slides):
    flags = ["--slide", slides, "--model", "none", "--device", "cpu,cpu,cpu", "--max-tiles", 13]
    summary = record("s.json", *flags).summary
    assert [lane["tiles"] for lane in summary["lanes"]] == [5, 4, 4]
    assert (summary["cohort"]["done"], summary["cohort"]["left"]) == (1, 4)


def test_a_lane_leaves_the_last_slides_to_whoever_is_free_first():
    entries, fd = [SlideEntry(str(n), str(n)) for n in range(5)], os.memfd_create("queue")
    first, second = (SlideQueue(entries, None, lane, 2, fd) for lane in (0, 1))
    assert [first.take(), first.take(), first.take()] == [0, 2, 3]
    assert (first.plentiful, second.take(), second.take(), first.take()) == (False, 1, 4, None)
    os.close(fd)


def test_a_sample_spans_the_sizes_and_counts_the_tiles_that_it_leaves(slides):
    done = run_cli("record", "--slide", slides, "--model", "none", "--sample", 2, "--max-tiles", 3,
                   "--out", "s.json")  # fmt: skip
    summary = wsiprof.load("s.json").summary
    assert [(s["id"], s["tiles"]) for s in summary["per_slide"]] == [("a.2", 3), ("d", 3)]
    assert wsiprof.load("s.json").run["slides"][0]["extra_decoding"] == pytest.approx(1)
    assert summary["cohort"]["projection"]["tiles"] == pytest.approx(40, abs=2)
    assert "for 5 slides, about" in done.stdout


def test_torchrun_ranks_share_the_cohort_and_a_bad_slide_stops_no_other_rank(slides, tmp_path):
    (tmp_path / "bad.svs").write_text("no slide")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    launch += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    flags = ["--slide", "bad.svs", "--slide", slides / "d.tiff", "--model", "none"]
    command = [
        *launch,
        *WSIPROF,
        "record",
        *flags,
        "--loop",
        "--duration",
        "2",
        "--out",
        "run.json",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 1
    statuses = [wsiprof.load(f"run.rank{rank}.json").summary["status"] for rank in (0, 1)]
    assert statuses == ["failed", "complete"]
    merged = json.loads(run_cli("report", "run.json", "--json").stdout)
    assert (merged["slides"], merged["failed_slides"], merged["ranks"]["count"]) == (2, 1, 2)


def test_bench_and_tune_take_no_share_and_no_lanes(slides, monkeypatch):
    for name, value in torchrun(3, 4, 2).items():
        monkeypatch.setenv(name, value)
    settings = Settings(slide=(str(slides / "d.tiff"),))
    assert len(plan_trials(settings, None, "bench")[0].slide_paths) == 1
    with pytest.raises(InputError, match="one device"):
        plan_trials(replace(settings, device="cpu,cpu"), None, "tune")
    with pytest.raises(InputError, match="cannot take --resume"):
        plan_trials(replace(settings, embeddings="out", resume=True, force=True), None, "bench")


@needs_gpu
def test_two_lanes_on_one_gpu_give_the_embeddings_of_one(slides):
    flags = ["--slide", slides, "--model", "resnet18", "--weights", "random", "--precision", "fp32"]
    one = record("one.json", *flags, "--device", "all", "--embeddings", "one")
    two = record("two.json", *flags, "--device", "cuda:0,cuda:0", "--embeddings", "two").summary
    assert one.run["devices"][0] == "cuda:0"
    assert [lane["device"] for lane in two["lanes"]] == ["cuda:0", "cuda:0"]
    assert two["cohort"]["gpu_hours"] == pytest.approx(two["end_to_end_seconds"] / 3600)
    for name in IDS:
        ours, theirs = (read_embeddings(f"{folder}/{name}.h5") for folder in ("two", "one"))
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)
