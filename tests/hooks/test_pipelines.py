"""Real scripts of known behaviour, under `wsiprof run`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import wsiprof
from wsiprof import events as ev

import faults
import harness
from support import events_of, needs_gpu, run_cli, stained, write_slide
from watched_scripts import watch


@pytest.mark.alone
def test_loaders_of_every_kind_over_two_slides(slide, tmp_path):
    code = """
if __name__ == "__main__":
    model = Encoder()
    model(torch.zeros(5, 3, 64, 64))
    for path, context in zip(sys.argv[1:] * 2, ("fork", "spawn", "forkserver", None)):
        options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
        for batch in DataLoader(Tiles(path, 20), 8, **options):
            model.forward_features(batch["image"])
            model(batch["image"].flip(2))
        time.sleep(0.3)
"""
    other = write_slide(tmp_path / "other.tiff", stained(1024, 512), block=128)
    summary, _ = watch(code, slide, other)
    stages = summary["stages"]
    assert (summary["tiles"], summary["timed_batches"], summary["slides"]) == (80, 12, 2)
    counted = (
        "worker_batch",
        "reader_read",
        "transform",
        "reader_open",
        "loader_start",
        "slide_gap",
    )
    assert [stages[name]["count"] for name in counted] == [12, 12, 12, 4, 4, 3]
    assert stages["forward"]["p50_ms"] > 20
    assert stages["slide_gap"]["p50_ms"] > 300
    assert stages["copy"] is None
    assert "copy" not in summary["stages_seen"]
    assert summary["verdict"]["cause"] == "startup"
    run = wsiprof.load("s.json").run
    assert [facts["block"] for facts in run["slides"]] == [[256, 256], [128, 128]]
    assert (run["engine"]["model"], run["engine"]["batch_size"]) == ("Encoder", 8)
    batches = events_of("s.json", ev.Batch)
    assert [(b.slide, b.index) for b in batches] == [(s, i) for s in (0, 1) * 2 for i in range(3)]
    assert [(b.x, b.y) for b in batches[:3]] == [(0, 0), (512, 0), (0, 64)]


def test_results_imports_compiling_and_tracebacks_are_unchanged(slide):
    code = """
graphs = []
def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward
model = Encoder()
module = torch.compile(model, backend=backend, fullgraph=True)
doubled = lambda images: model.to(images.device)(images) * 2
function = torch.compile(doubled, backend=backend, fullgraph=True)
for compiled in (module, function):
    for batch in DataLoader(Tiles(sys.argv[1], 16), 4, shuffle=True, num_workers=1):
        print(compiled(batch["image"]).tolist())
torch.compile(function, backend=backend)(batch["image"])
free = ({0: torch.export.Dim("rows")},)
exported = torch.export.export(model, (batch["image"],), dynamic_shapes=free).run_decompositions()
print(exported.range_constraints)
print(graphs, torch.rand(1), sorted(name for name in sys.modules if "_wsiprof_hooks" not in name))
model(torch.zeros(1, 5, 64, 64))
"""
    summary, watched = watch(code, slide, returncode=1)
    plain = subprocess.run([sys.executable, "job.py", slide], capture_output=True, text=True)
    assert watched.stdout == plain.stdout
    assert watched.stderr.startswith(plain.stderr)
    assert (summary["tiles"], summary["stages"]["forward"]["count"]) == (16, 4)
    assert [part["tiles"] for part in summary["job"] if part["name"] == "loop"] == [16, 16]


@pytest.mark.alone
def test_a_loop_with_no_loader(slide):
    code = """
slide, model = openslide.OpenSlide(sys.argv[1]), Encoder()
slide.get_thumbnail((100, 100))
model(torch.zeros(1, 3, 64, 64))
time.sleep(1)
for first in range(0, 120, 8):
    images = torch.stack([read(slide, first + n) for n in range(8)])
    time.sleep(0.08)
    model(images)
time.sleep(2)
"""
    summary, _ = watch(code, slide)
    assert (summary["tiles"], summary["alerts"]) == (120, [])
    assert summary["stages"]["reader_read"]["count"] == summary["timed_batches"] == 15
    assert summary["stages"]["loader_start"] is None
    assert summary["phases"]["finish"] > 2
    verdict = summary["verdict"]
    assert (verdict["cause"], verdict["other_causes"][0]) == ("outside-loop", "host-preprocess")


def test_a_loaded_script_module_behind_a_prefetching_thread(slide):
    code = """
import queue, threading
torch.jit.trace(Encoder(), torch.zeros(1, 3, 64, 64)).save("model.pt")
model, ready = torch.jit.load("model.pt"), queue.Queue()
def prefetch():
    for batch in DataLoader(Tiles(sys.argv[1], 80), 8):
        ready.put(batch["image"])
threading.Thread(target=prefetch).start()
time.sleep(0.5)
for _ in range(10):
    model(ready.get())
"""
    summary, _ = watch(code, slide)
    assert summary["tiles"] == 80
    assert summary["timed_batches"] == summary["stages"]["forward"]["count"] == 10
    assert wsiprof.load("s.json").run["engine"]["model"] == "Encoder"


def test_loops_that_regroup_nest_or_read_in_fresh_threads(slide):
    code = """
from concurrent.futures import ThreadPoolExecutor
class Pipeline(Encoder):
    def forward(self, loader):
        return [self.stem(batch["image"]) for batch in loader]
model, held = Encoder(), []
for batch in DataLoader(Tiles(sys.argv[1], 600), 1):
    held.append(batch["image"])
    if len(held) == 300:
        model(torch.cat(held))
        held = []
Pipeline()(DataLoader(Tiles(sys.argv[1], 80), 8))
slide = openslide.OpenSlide(sys.argv[1])
for _ in range(20):
    with ThreadPoolExecutor(2) as pool:
        model(torch.stack(list(pool.map(lambda index: read(slide, index), range(4)))))
read(slide, 0)
time.sleep(2)
"""
    summary, _ = watch(code, slide)
    assert (summary["tiles"], summary["alerts"]) == (600 + 80, [])
    assert [row["tiles"] for row in summary["models"]] == [680, 80]
    assert len(summary["workers"]) <= 4
    steady = summary["tiles"] / summary["tiles_per_second"]
    assert (steady, summary["phases"]["finish"] > 2) == (
        pytest.approx(summary["phases"]["steady"]),
        True,
    )


def test_read_tiles_is_seen_as_a_loader(slide):
    code = """
import wsiprof
model, coords = Encoder(), [(x, y) for x in range(0, 1024, 64) for y in range(0, 1024, 64)]
for _, tiles in wsiprof.read_tiles(sys.argv[1], coords, 64, batch_size=32, workers=2):
    model(tiles.permute(0, 3, 1, 2) / 255)
"""
    summary, _ = watch(code, slide)
    assert (summary["tiles"], summary["read_amplification"]) == (256, pytest.approx(1, abs=0.5))
    run = wsiprof.load("s.json").run
    assert (run["slides"][0]["reader"], run["engine"]["workers"]) == ("blocks", 2)


def test_each_rank_is_a_lane(slide):
    code = """
model = Encoder()
for batch in DataLoader(Tiles(sys.argv[1], 40 + 40 * int(os.environ["RANK"])), 8, num_workers=1):
    model.forward_features(batch["image"])
"""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    summary, done = watch(code, slide, launcher=torchrun)
    assert [(lane["lane"], lane["tiles"]) for lane in summary["lanes"]] == [(0, 40), (1, 80)]
    assert [(w["lane"], w["tiles"]) for w in summary["workers"]] == [(0, 40), (1, 80)]
    assert (summary["tiles"], summary["slides"], summary["alerts"]) == (120, 1, [])
    assert "Lane 1 " in done.stderr


@pytest.mark.alone
def test_a_frozen_worker_and_then_a_dead_one(slide):
    code = """
import signal, threading
model, batches = Encoder(), iter(DataLoader(Tiles(sys.argv[1], 320), 8, num_workers=2))
for number, batch in enumerate(batches):
    model(batch["image"])
    pid = batches._workers[1].pid
    if number == 5:
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(2, os.kill, (pid, signal.SIGCONT)).start()
    if number == 30:
        time.sleep(0.5)
        os.kill(pid, signal.SIGKILL)
        time.sleep(5)
"""
    summary, _ = watch(code, slide, returncode=1)
    assert [(alert["cause"], alert["message"]) for alert in summary["alerts"]] == [
        ("worker-frozen", "worker 1 stopped by a signal"),
        ("worker-died", "worker 1 died"),
    ]


@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("cc"), reason="slowing storage needs a C compiler")
@pytest.mark.parametrize("cause", ["storage", "transform", "read-amplification"])
def test_planted_faults_get_advice_in_the_scripts_terms(slide, tmp_path, cause):
    if cause == "read-amplification":
        slide = write_slide(tmp_path / "large.tiff", stained(4096, 1024), block=4096)
    flags = ["--model", "tiny", "--tiles", 32, "--filters", 5 if cause == "transform" else 0]
    env = faults.distant_storage(slide, 30_000, tmp_path) if cause == "storage" else None
    command = ["--", sys.executable, harness.PIPELINES / "ordinary.py", slide, *flags]
    verdict = harness.record("s", command, Path(), env, verb="run").summary["verdict"]
    assert verdict["cause"] == cause
    if cause == "read-amplification":
        assert verdict["flags"] == ["slide.set_cache(OpenSlideCache(1 << 30))"]
        others = [each["flags"] for each in verdict["alternatives"]]
        assert others == [["--apply reader=blocks"], ["wsiprof.read_tiles"]]
    elif cause == "storage":
        advised = [each["flags"] for each in (verdict, *verdict["alternatives"]) if each["flags"]]
        assert advised[0][0].startswith("num_workers=")


@pytest.mark.parametrize("library", ["openslide", "tiffslide", "cucim"])
def test_each_slide_library_in_a_script_that_only_reads(slide, library):
    pytest.importorskip(library)
    opener = {"openslide": "OpenSlide", "tiffslide": "TiffSlide", "cucim": "CuImage"}[library]
    code = f"""
import {library}, sys
slide = {library}.{opener}(sys.argv[1])
for x in range(0, 1024, 256):
    slide.read_region(location=(x, 0), level=0, size=(128, 128))
slide.read_region(location=(0, 0), level=1, size=(500, 375))
"""
    assert (
        run_cli("run", "--out", "s.json", "--", sys.executable, "-c", code, slide).returncode == 0
    )
    session = wsiprof.load("s.json")
    assert session.summary["notices"] == []
    assert (session.summary["tiles"], session.summary["read_amplification"]) == (4, 4)
    assert session.summary["forward_fraction"] is None
    assert [(s["reader"], s["block"]) for s in session.run["slides"]] == [(library, [256, 256])]


@pytest.mark.alone
def test_named_stages_do_nothing_outside_and_make_a_loop_inside():
    code = """
import time, wsiprof
for _ in range(10):
    with wsiprof.stage("loader_wait"): pass
    with wsiprof.stage("forward", tiles=32): time.sleep(0.05)
    with wsiprof.stage("[b]stitch"): pass
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not list(Path().iterdir())
    done = run_cli("run", "--out", "s.json", "--", sys.executable, "-c", code)
    summary = wsiprof.load("s.json").summary
    assert (summary["tiles"], summary["verdict"]["cause"]) == (320, "model")
    assert summary["stages"]["[b]stitch"]["count"] == 10
    assert "[b]stitch " in done.stderr.split("Stage, ms")[1]


@pytest.mark.alone
@needs_gpu
def test_a_gpu_is_timed_without_waiting_for_it_or_spoiling_a_graph(slide):
    code = """
class Busy(Encoder):
    def forward(self, images):
        torch.cuda._sleep(100_000_000)
        return super().forward(images)
model, took = Busy().cuda(), []
images = torch.zeros(8, 3, 64, 64, device="cuda")
model(images)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    model(images)
graph.replay()
torch.cuda.synchronize()
torch.cuda.set_sync_debug_mode("error")
for batch in DataLoader(Tiles(sys.argv[1], 160), 8, pin_memory=True):
    began = time.perf_counter()
    model(batch["image"].cuda(non_blocking=True))
    took.append(time.perf_counter() - began)
print(sorted(took)[10] * 1000)
"""
    summary, done = watch(code, slide)
    assert summary["tiles"] == 160
    assert summary["stages"]["forward"]["p50_ms"] > 10 * float(done.stdout)
    assert summary["verdict"]["cause"] == "model"
