"""Real scripts with work around their loops, several passes, and other readers and runtimes."""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import wsiprof
from wsiprof import events as ev
from wsiprof.hooks.shared.meter import written_between
from wsiprof.probes.stacks import why_no_stacks

import faults
import harness
from support import events_of, run_cli, stained, write_slide
from watched_scripts import watch

needs_stacks = pytest.mark.skipif(bool(why_no_stacks()), reason="ptrace is denied here")


def parts_of(summary):
    return {part["model"] or part["name"]: part for part in summary["job"]}


def run_python(code, *arguments):
    Path("job.py").write_text(code)
    done = run_cli("run", "--force", "--out", "s.json", "--", sys.executable, "job.py", *arguments)
    assert done.returncode == 0, done.stderr
    return wsiprof.load("s.json").summary


@needs_stacks
def test_a_job_of_two_passes_is_in_parts_that_agree_with_its_own_timers(slide, tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor
class Coarse(torch.nn.Module):
    def forward(self, images): return images > 0.5
def segment_tissue(): time.sleep(2)
def stitch_heatmap(): time.sleep(1.5)
def embed():
    began = time.monotonic()
    for batch in DataLoader(torch.utils.data.ConcatDataset(tiles), 8, collate_fn=slowly):
        small(batch["image"]), large(batch["image"]), gc.collect(0)
    print(time.monotonic() - began)
def slowly(items): return time.sleep(0.03) or torch.utils.data.default_collate(items)
tiles = [Tiles(path, count) for path, count in zip(sys.argv[1:], (43, 37))]
segment_tissue()
for batch in DataLoader(Tiles(sys.argv[2], 3), 2): Coarse()(batch["image"])
small, large = Encoder(), Encoder()
torch.save(torch.nn.Linear(3000, 3000).state_dict(), "weights.pt"), torch.load("weights.pt")
with ThreadPoolExecutor(1) as pool:
    pool.submit(embed).result()
    pool.submit(stitch_heatmap)
"""
    other = write_slide(tmp_path / "other.tiff", stained(1024, 512), block=128)
    summary, done = watch(code, slide, other)
    parts = parts_of(summary)
    assert list(parts) == [
        *("imports", "model_load", "before", "Coarse", "Encoder", "between", "after", "exit")
    ]
    assert parts["Encoder"]["seconds"] == pytest.approx(float(done.stdout), rel=0.05, abs=0.05)
    assert sum(p["seconds"] for p in summary["job"]) <= summary["end_to_end_seconds"]
    assert [(row["id"], row["tiles"]) for row in summary["per_slide"]] == [
        *(("tissue", 43), ("other", 37))
    ]
    models = [(row["name"], row["tiles"]) for row in summary["models"]]
    assert models == [("Coarse", 3), ("Encoder", 80), ("Encoder (2)", 80)]
    assert (summary["tiles"], summary["alerts"]) == (80, [])
    assert summary["stages"]["collate"]["p50_ms"] > 30
    assert all(batch.gc_ns for batch in events_of("s.json", ev.Batch)[-5:])
    line = Path("job.py").read_text().splitlines().index("def segment_tissue(): time.sleep(2)") + 1
    assert summary["verdict"]["cause"] == "outside-loop"
    assert f"segment_tissue (job.py:{line})" in summary["verdict"]["evidence"][0]
    assert parts["after"]["functions"][0]["function"] == "stitch_heatmap"
    assert events_of("s.json", ev.LoopThread)[-1].name.startswith("ThreadPoolExecutor")


ONNX = """
import numpy as np, onnx, onnxruntime, sys
from onnx import helper as h
values = [h.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy"]
graph = h.make_graph([h.make_node("Relu", ["x"], ["y"])], "g", values[:1], values[1:])
onnx.save(h.make_model(graph, ir_version=8, opset_imports=[h.make_opsetid("", 17)]), "net.onnx")
session = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
def embed(tiles): return session.run(None, {"x": np.stack(tiles).astype("f4")})[0]
"""
READERS = {
    "tifffile": "import tifffile; read = lambda: tifffile.imread(sys.argv[1], level=1)",
    "zarr": "import tifffile, zarr; store = tifffile.imread(sys.argv[1], aszarr=True, level=0)"
    "; z = zarr.open(store, mode='r'); read = lambda: z[:300, :300]",
    "pyvips": "import pyvips; read = lambda: pyvips.Image.new_from_file(sys.argv[1])"
    ".crop(0, 0, 99, 99).numpy()",
    "h5py": "import h5py; read = lambda: h5py.File('tiles.h5')['tiles'][0]",
    "Pillow": "from PIL import Image; read = lambda: np.array(Image.open('tile.png'))",
}


@pytest.mark.parametrize("library", READERS)
def test_reads_in_other_libraries_feed_a_model_in_onnx_runtime(slide, library):
    Image.fromarray(stained(200, 200)).save("tile.png")
    with h5py.File("tiles.h5", "w") as file:
        file["tiles"] = np.stack([stained(200, 200)])
    code = f"{ONNX}{READERS[library]}\nfor _ in range(6): embed([read(), read()])"
    summary = run_python(code, slide)
    assert (summary["tiles"], summary["notices"]) == (12, [])
    assert [(row["name"], row["tiles"]) for row in summary["models"]] == [("net.onnx", 12)]
    assert summary["stages"]["reader_read"]["count"] >= 6
    assert [event.library for event in events_of("s.json", ev.FileRead)] == [library]


@pytest.mark.alone
@pytest.mark.parametrize(("saves", "cause"), [(1, "write"), (0, "post-process")])
def test_work_after_the_model_is_seen_as_such_behind_a_reading_thread(slide, saves, cause):
    code = f"""{ONNX}
import openslide, queue, threading, time
slide, ready = openslide.OpenSlide(sys.argv[1]), queue.Queue(2)
def produce():
    for x in range(20): ready.put([np.array(slide.read_region((x, 0), 0, (256, 256)))])
threading.Thread(target=produce).start()
for _ in range(20):
    features = embed(ready.get())
    {saves} and np.save("features.npy", features), time.sleep(0.04)
"""
    summary = run_python(code, slide)
    assert (summary["tiles"], summary["verdict"]["cause"]) == (20, cause)


def test_each_slide_gets_its_own_reads_and_no_model_no_loader_advice(slide, tmp_path):
    code = """
import openslide, sys
for path, count in zip(sys.argv[1:], (300, 7, 50)):
    slide = openslide.OpenSlide(path)
    for n in range(count): slide.read_region((n % 4 * 256, 0), 0, (256, 256))
"""
    others = [shutil.copy(slide, tmp_path / f"{name}.tiff") for name in "bc"]
    summary = run_python(code, slide, *others)
    assert [row["tiles"] for row in summary["per_slide"]] == [300, 7, 50]
    assert "DataLoader" not in str(summary["verdict"])
    assert all(min(event.costs_us) > 0 for event in events_of("s.json", ev.TilesRead))


def test_ctrl_c_in_a_long_collection_is_not_swallowed():
    code = """
import gc, openslide, signal
junk = [[n] for n in range(1_000_000)]
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    for _ in range(50): gc.collect()
    raise SystemExit(1)
except KeyboardInterrupt: pass
"""
    assert run_python(code)["exit_code"] == 0


@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("cc"), reason="slowing storage needs a C compiler")
def test_a_full_link_gets_no_more_workers_and_its_file_system_is_named(tmp_path):
    pixels = stained(4096, 4096)
    pixels[::2, :2048] = 200  # So that blocks differ in size.
    slide = write_slide(tmp_path / "uneven.tiff", pixels)
    flags = ["--slide", slide, "--model", "none", "--workers", 4, "--min-tissue", 0]
    flags += ["--reader", "openslide", "--loop", "--duration", 2]
    session = harness.record("s", flags, Path(), faults.narrow_storage(slide, 5, tmp_path))
    verdict = session.summary["verdict"]
    assert (verdict["cause"], verdict["flags"]) == ("storage", [])
    [found] = events_of("s.json", ev.FileSystem)
    assert f"on {found.type} at {found.mount}" in verdict["evidence"][0]
    assert tmp_path.resolve().is_relative_to(found.mount)


@pytest.mark.alone
def test_workers_that_start_many_threads_are_named_and_given_a_command(slide):
    code = """
class Threaded(Tiles):
    def __getitem__(self, index):
        torch.set_num_threads(4 * len(os.sched_getaffinity(0)))
        for _ in range(20): torch.ones(400, 1000).exp()
        return super().__getitem__(index)
model = Encoder()
for batch in DataLoader(Threaded(sys.argv[1], 96), 4, num_workers=2): model(batch["image"])
"""
    verdict = watch(code, slide)[0]["verdict"]
    assert verdict["cause"] == "thread-oversubscription"
    assert verdict["steps"][0]["command"].startswith(
        f"wsiprof run -- env OMP_NUM_THREADS=1 {sys.executable} "
    )


def test_a_prefetching_thread_and_an_empty_loader_lose_no_tile(slide, tmp_path):
    code = """
import pickle, queue, threading, PIL.Image
for function in (torch.load, torch.jit.load, PIL.Image.open): pickle.dumps(function)
model, ready = Encoder(), queue.Queue(4)
def prefetch():
    for path, count in zip(sys.argv[1:], (40, 0, 80)):
        for batch in DataLoader(Tiles(path, count), 8): ready.put(batch["image"])
    ready.put(None)
threading.Thread(target=prefetch).start()
while (images := ready.get()) is not None: model.forward_features(images)
"""
    summary, _ = watch(code, slide, slide, shutil.copy(slide, tmp_path / "b.tiff"))
    assert [row["tiles"] for row in summary["per_slide"]] == [40, 80]


def test_a_page_that_a_files_date_dirties_is_not_taken_for_saving():
    assert written_between((0, 0), (0, 4096)) == 0
    assert [written_between((0, 0), after) for after in ((700, 4096), (0, 65536))] == [700, 65536]


def test_a_loop_ends_with_its_process_and_a_few_pictures_are_no_loop(slide):
    Image.fromarray(stained(200, 200)).save("mask.png")
    mask = "from PIL import Image; Image.open('mask.png').load()"
    assert run_python(f"{mask}; {mask}")["tiles"] == 0
    Path("one.py").write_text("""
import openslide, sys, wsiprof
slide = openslide.OpenSlide(sys.argv[1])
for x in range(9):
    slide.read_region((x, 0), 0, (64, 64))
    with wsiprof.stage("forward", tiles=1): pass
""")
    twice = ['"$0" one.py "$1"; sleep 1.5; "$0" one.py "$1"', sys.executable, slide]
    run_cli("run", "--force", "--out", "s.json", "--", "sh", "-c", *twice)
    summary = wsiprof.load("s.json").summary
    assert (summary["tiles"], summary["alerts"]) == (18, [])
    assert parts_of(summary)["between"]["seconds"] > 1.1  # An exit is seen a tick or so late.
