"""From stacks and counts to shares of time, for `wsiprof attach`."""

import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from wsiprof.probes import job_gpu
from wsiprof.probes.nvml import Nvml
from wsiprof.probes.py_spy import how_to_allow
from wsiprof.probes.py_spy_output import parse_read
from wsiprof.probes.py_spy_traces import counted_stacks
from wsiprof.record.attach.code import Code
from wsiprof.record.attach.frames import work_in
from wsiprof.record.attach.gpu import GpuUse
from wsiprof.record.attach.shares import mix_of
from wsiprof.record.attach.slices import with_gpu
from wsiprof.record.attach.tile_loop import TileLoop

SOURCE = """def batches(loader):
    for batch in loader:
        yield batch
def main():
    for slide in slides:
        warm_up(), segment(slide)
        for batch in batches(loader):
            batch = normalise(batch), cuimage.read_region(corner)
            features = model(batch)
            save(features)
"""
LOADER = ("_BaseDataLoaderIter.__next__", "/site-packages/torch/utils/data/dataloader.py", 1)
MODULE = ("Module._call_impl", "/site-packages/torch/nn/modules/module.py", 1)
H5PY = ("Dataset.__setitem__", "/site-packages/h5py/_hl/dataset.py", 1)
RESIZE = ("forward", "/site-packages/torchvision/transforms/transforms.py", 1)


def test_the_tile_loop_is_told_from_the_loop_over_slides_and_from_a_generators():
    (script := Path("job.py").absolute()).write_text(SOURCE)

    def at(line, *called):
        return ("main", str(script), line), *called

    waiting = at(7, ("batches", str(script), 2), LOADER)
    loop = TileLoop(Code(os.getpid()))
    loop.learn(Counter({waiting: 50, at(9, MODULE): 50, at(6, MODULE): 5}))
    expected = {
        waiting: "loader_wait",
        at(8): "loader_wait",
        at(8, MODULE, RESIZE): "preprocess",
        at(9, MODULE): "forward",
        at(10, H5PY): "write",
        at(6, H5PY): "outside",
        at(6, ("_find_and_load", "<frozen importlib._bootstrap>", 1)): "imports",
    }
    assert {stack: loop.stage_of(stack) for stack in expected} == expected


def test_with_no_loader_and_no_model_it_is_the_loop_that_reads():
    (script := Path("reader.py").absolute()).write_text(SOURCE.replace("loader", "corners"))
    reading, thumbnail = (
        (("main", str(script), 8),),
        (("main", str(script), 6), *[("f", "/a.py", 1)] * 2, H5PY),
    )
    loop = TileLoop(Code(os.getpid()))
    loop.learn(Counter({reading: 1, thumbnail: 1}))
    assert (loop.stage_of(reading), loop.stage_of(thumbnail)) == ("loader_wait", "outside")


def test_a_loop_over_a_loader_is_found_though_only_its_slow_work_was_sampled():
    (script := Path("slow.py").absolute()).write_text(SOURCE)
    saving, segmenting = ((("main", str(script), line),) for line in (10, 6))
    loop = TileLoop(Code(os.getpid()))
    loop.learn(Counter({saving: 1, segmenting: 1}))
    assert (loop.stage_of(saving), loop.stage_of(segmenting)) == ("write", "outside")


def test_a_workers_helper_threads_are_idle():
    serving = ("_serve", "/lib/python3.11/multiprocessing/resource_sharer.py", 1)
    stack = serving, ("socket.accept", "/lib/python3.11/socket.py", 1)
    assert work_in(stack, Code(os.getpid())) == "idle"


def test_blocked_time_goes_to_where_the_thread_was_seen_but_not_running():
    seen, running = Counter(reading=70, transform=20, idle=10), Counter(reading=10, transform=20)
    mix = mix_of(seen, running, wanting=0.3, works_alone=True)
    assert mix.running == pytest.approx({"reading": 0.1, "transform": 0.2, "collate": 0})
    assert mix.blocked == pytest.approx({"reading": 0.6, "transform": 0, "collate": 0})


def test_time_in_which_the_gpu_works_is_the_models_wherever_the_loop_waits_for_it():
    sampled = {"loader_wait": 0.3, "preprocess": 0.1, "forward": 0.1, "write": 0.5}
    assert with_gpu(sampled, GpuUse(0.05)) == with_gpu(sampled, None) == sampled
    expected = sampled | {"forward": 0.55, "write": 0.05}
    assert with_gpu(sampled, GpuUse(0.55)) == pytest.approx(expected)
    assert [*with_gpu(sampled, GpuUse(0.9)).values()] == pytest.approx([0.1, 0, 0.9, 0])
    assert with_gpu(sampled, GpuUse(1, is_own=False))["loader_wait"] == 0.3


def test_an_older_pythons_threads_and_odd_file_names_are_read():
    text = (
        "thread (0X7F0A): MainThread;<module> (/a (1)/b.py:3);f (/c.py:9) 4\nthread (5);g (x:1) 2"
    )
    assert counted_stacks(text) == {
        0x7F0A: {(("<module>", "/a (1)/b.py", 3), ("f", "/c.py", 9)): 4}
    }


def test_a_read_is_taken_from_numbers_and_never_from_an_address():
    def dump(**values):
        named = [{"name": name, "repr": text} for name, text in values.items()]
        frame = {"name": "OpenSlide.read_region", "filename": "", "short_filename": "", "line": 1}
        thread = {"thread_name": None, "active": True, "owns_gil": False}
        return json.dumps([thread | {"frames": [frame | {"locals": named}]}])

    array = "<numpy.ndarray at 0x7f70>"
    assert parse_read(dump(location=array, x="8", y="9", level="1", size="(2, 3)")) == (
        8,
        9,
        1,
        2,
        3,
    )
    assert parse_read(dump(location="(8, 9)", level="1", size=array)) is None


def test_the_command_that_would_allow_stacks_suits_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    (scope := tmp_path / "ptrace_scope").write_text("1\n")
    assert "-m wsiprof attach 7; or" in (hint := how_to_allow(7, scope)) and "scope=0" in hint
    scope.write_text("3\n")
    assert "sudo" not in how_to_allow(7, scope)


@pytest.mark.parametrize(
    ("users", "uuid"),
    [
        ([[7], [7]], "1"),
        ([[2**23], [2**24]], "0"),
        ([[os.getpid()], []], None),
        ([[], []], None),
    ],
)
def test_a_jobs_gpu_is_found_by_its_pid_or_in_a_container_by_its_files(monkeypatch, users, uuid):
    files = {7: ["/dev/nvidiactl", "/dev/nvidia5", "/dev/nvidia4", "/dev/nvidia4"]}
    monkeypatch.setattr(job_gpu, "open_files", lambda pid: files.get(pid, []))
    driver = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda n: n,
        nvmlDeviceGetComputeRunningProcesses=lambda n: [
            SimpleNamespace(pid=p, usedGpuMemory=n) for p in users[n]
        ],
        nvmlDeviceGetMinorNumber=lambda n: n + 4,
        nvmlDeviceGetUUID=lambda n: f"GPU-{n}",
        nvmlDeviceGetName=lambda n: "H100",
        nvmlDeviceGetMemoryInfo=lambda n: SimpleNamespace(total=80),
    )
    gpu = job_gpu.gpu_of(Nvml(driver), 7)
    assert (gpu and gpu.uuid) == uuid
