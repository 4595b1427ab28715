"""A GPU or a disk that is too small. With no GPU, a model raises what torch would."""

import gc
import resource
import signal
import sys

import pytest

from wsiprof.engine.run.pipeline import Pipeline
from wsiprof.engine.run.process import ending_for
from wsiprof.events import Batch, RunClock
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.protocol import RunRequest
from wsiprof.settings import Settings
from wsiprof.system.children import STOP_SIGNALS

from support import needs_gpu, run_cli

MODEL = """
import torch

def too_much(device):
    if device == "cpu":
        raise {error}
    torch.empty(1 << 40, device=device)

class Greedy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        if "{when}" == "loading":
            too_much("{device}")

    def forward(self, images):
        # The warm-up's noise has no colour, and tissue has.
        red, green, _ = images.float().mean(dim=(0, 2, 3)).tolist()
        if "{when}" == "warm-up" or red - green > 0.7:
            too_much("{device}")
        return images.mean(dim=(2, 3))
"""
ALLOCATOR = 'torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")'
CUBLAS = 'RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")'
RUNTIME = 'RuntimeError("CUDA error: out of memory")'
ADVICE = {
    "loading": "the GPU ran out of memory loading the model, at any batch size",
    "warm-up": "the GPU ran out of memory; try --batch-size 4",
    "mid-run": "the GPU ran out of memory; try --batch-size 4",
}


@pytest.fixture
def failure_of(slide, tmp_path, monkeypatch):
    """Runs the engine in this process until it fails, and returns how it ended."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    room = resource.getrlimit(resource.RLIMIT_FSIZE)

    def run(model, emit, **more):
        (tmp_path / "greedy.py").write_text(model)
        settings = Settings(model="greedy:Greedy", device="cpu", batch_size=8, workers=0, **more)
        assignment = RunRequest(settings=settings, slides=[SlideEntry(str(slide), "tissue")])
        pipeline = Pipeline(assignment, RunClock(), emit)
        try:
            pipeline.run()
        except Exception as error:
            return ending_for(error, RunClock(), pipeline.batch_size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, room)

    yield run
    sys.modules.pop("greedy")
    gc.unfreeze()
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("when", "error"),
    [("loading", RUNTIME), ("warm-up", CUBLAS), ("mid-run", ALLOCATOR)],
    ids=ADVICE,
)
def test_a_full_gpu_says_what_to_try(failure_of, when, error):
    events = []
    end = failure_of(MODEL.format(when=when, error=error, device="cpu"), events.append)
    assert end.message.startswith(ADVICE[when])
    assert (end.status, end.rejected) == ("failed", False)
    assert any(getattr(event, "name", "") == "steady" for event in events) == (when == "mid-run")


@pytest.mark.parametrize("room", [100, 4000], ids=["for the rows", "for the file"])
def test_a_full_embeddings_disk_leaves_no_file(failure_of, tmp_path, room):
    def fill_the_disk(event):
        if isinstance(event, Batch):
            _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))

    model = MODEL.format(when="never", error="None", device="meta")
    end = failure_of(model, fill_the_disk, embeddings="out")
    assert end.message.startswith("cannot write embeddings in out: File too large")
    assert not any((tmp_path / "out").iterdir())


@needs_gpu
@pytest.mark.parametrize("when", ADVICE)
def test_on_a_real_gpu(slide, tmp_path, when):
    (tmp_path / "greedy.py").write_text(MODEL.format(when=when, error="None", device="cuda"))
    flags = ["--model", "greedy:Greedy", "--batch-size", 8, "--out", "s.json"]
    done = run_cli("record", "--slide", slide, *flags)
    assert done.returncode == 1
    assert ADVICE[when] in done.stderr.splitlines()[-1]
