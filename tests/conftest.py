import gc
import os
import signal
import subprocess

import pytest
import torch
from hypothesis import settings

from wsiprof.engine.execution.cpu import CEILING_VARIABLE
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.events import Batch
from wsiprof.settings import Settings

from support import WSIPROF, events_of, stained, wait_for, write_slide

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ[CEILING_VARIABLE] = "0"
if "PYTEST_XDIST_WORKER" in os.environ:  # Torch's threads spin while they wait for a busy core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """The libraries' objects would otherwise be searched for garbage again and again."""
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def _own_folders(request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("alone"):  # It may judge a run against the ceiling.
        monkeypatch.delenv(CEILING_VARIABLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture(scope="session")
def slide(tmp_path_factory):
    """9 x 7 tiles of tissue, the last column and row overhanging."""
    path = tmp_path_factory.mktemp("slides") / "tissue.tiff"
    return write_slide(path, stained(2000, 1500), downsamples=(1, 4))


@pytest.fixture
def live(slide, tmp_path):
    """A recording that has begun its loop and goes on until it is stopped."""
    out = tmp_path / "live.json"
    flags = [
        "--model",
        "none",
        "--workers",
        "2",
        "--batch-size",
        "8",
        "--loop",
        "--duration",
        "200",
    ]
    command = [*WSIPROF, "record", "--slide", slide, "--out", out, *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_for(lambda: len(events_of(out, Batch)) > 10)
            yield process, out
        finally:
            process.kill()


@pytest.fixture
def prepare(slide):
    def prepare(path=slide, size=100, max_tiles=None, id=None, **settings):
        request = SlideRequest(0, str(path), Settings(**settings), size, 16, 1, max_tiles, id=id)
        return prepare_slide(request)

    return prepare
