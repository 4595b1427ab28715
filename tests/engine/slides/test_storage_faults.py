"""Storage that fails for a while or for good, and damage that is not worth waiting for."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from wsiprof.engine.loading.worker import ReaderMaker
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.slides.open import block_index, read_header
from wsiprof.engine.slides.storage import BACK_OFF

from support import ROOT, corrupt_block, stained, write_slide
from vendor_slides import write_series

HERE = Path(__file__).parent
FAILURES = ["error", "short", "empty", "open"]


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder, pixels = tmp_path_factory.mktemp("storage"), stained(256, 256)
    shim, slides = folder / "shim.so", folder / "slides"
    compile = ["cc", "-shared", "-fPIC", "-o", shim, HERE / "failing_storage.c", "-ldl"]
    subprocess.run(compile, check=True)
    write_series(slides, [(pixels, 0.5), (pixels[::2, ::2], 1)])
    write_slide(slides / "jpeg.tiff", pixels, 64, downsamples=(1, 4))
    write_slide(slides / "webp.tiff", pixels, 64, downsamples=(1, 4), compression="webp")
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    env = {"LD_PRELOAD": str(shim), "PYTHONPATH": os.pathsep.join([str(ROOT), *paths])}
    command = [sys.executable, HERE / "storage_trials.py"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | env))


@pytest.mark.parametrize("failure", FAILURES)
def test_a_passing_fault_changes_nothing(trials, failure):
    for name, outcomes in trials.items():
        result, waited = outcomes[failure]["passing"]
        assert result == outcomes["sound"], name
        assert waited >= 3, name


@pytest.mark.parametrize("failure", FAILURES)
def test_a_lasting_fault_is_named_and_waited_for_once(trials, failure):
    cause = "returns less than the file holds" if failure == "empty" else "Input/output error"
    for name, outcomes in trials.items():
        message, waited = outcomes[failure]["lasting"]
        assert cause in message, name
        assert waited == sum(BACK_OFF), name


@pytest.mark.parametrize("reader", ["blocks", "openslide"])
@pytest.mark.parametrize("harm", ["corrupt", "cut", "removed"])
def test_real_damage_is_not_waited_for(reader, harm, monkeypatch):
    path = write_slide("a.tiff", stained(256, 256), 64)
    os.utime(path, (0, 0))
    header = read_header(path)
    index = block_index(header, header.levels[0]) if reader == "blocks" else None
    source = Source(path, header.levels[0], 64, index and index.format)
    plan = plan_reads(source, index, np.array([[192, 192]]), batch_size=1, buffers=1, workers=0)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited"))
    with closing(ReaderMaker()(source)) as opened:
        if harm == "removed":
            Path(path).unlink()
            with pytest.raises(FileNotFoundError):
                ReaderMaker()(source)
            return
        corrupt_block(path, 15) if harm == "corrupt" else os.truncate(path, 2000)
        reading = opened.read(plan.job(0), [np.zeros((1, 64, 64, 3), np.uint8)])
    assert reading.failed == [0]
    assert ("the file ends early" in reading.error) == (harm == "cut" and reader == "blocks")
