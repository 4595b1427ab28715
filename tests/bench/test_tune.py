import shlex
from pathlib import Path

import pytest

from wsiprof.bench.tune import Candidate, pick
from wsiprof.events.facts import Engine
from wsiprof.settings import Settings

from support import record, run_cli, stained, write_slide

SMALL_MEMORY = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        if len(x) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.mean((2, 3))
"""


def test_a_tie_goes_to_the_fewer_workers():
    engine = Engine(model="m", device="cpu", batch_size=1, workers=1, prefetch=1, tile_size=1)
    rates = {16: 1000, 4: 990, 2: 950}
    tried = [Candidate(Settings(workers=n), [rate], engine=engine) for n, rate in rates.items()]
    assert pick([*tried, Candidate(Settings(workers=1), [2000], "it died")]).settings.workers == 4


def test_it_leaves_a_slow_reader_and_prints_a_command_that_runs():
    path = write_slide("a b.tiff", stained(4096, 4096), 4096)
    flags = ["--slide", path, "--model", "none", "--reader", "openslide", "--batch-size", 4]
    done = run_cli("tune", *flags, "--budget", 8)
    command = shlex.split(done.stdout.splitlines()[-1])
    assert command[:2] == ["wsiprof", "record"]
    assert record("s.json", *command[2:]).run["slides"][0]["reader"] == "blocks"


def test_the_command_names_the_batch_size_that_the_buffers_allowed(slide):
    flags = ["--slide", slide, "--model", "none", "--batch-size", 500, "--budget", 1]
    flags += ["--patch-size", 1024, "--tile-size", 64, "--overlap", 0.95]
    lines = run_cli("tune", *flags).stdout.splitlines()
    picked = next(line for line in lines if line.startswith(">"))
    timed = int(picked.partition("batch ")[2].partition(",")[0])
    assert timed < 100
    assert int(lines[-1].partition("--batch-size ")[2].split()[0]) == timed


def test_the_command_keeps_a_batch_size_for_which_the_buffers_grew(slide):
    flags = ["--slide", slide, "--model", "none", "--batch-size", 400, "--budget", 1]
    flags += ["--patch-size", 1024, "--tile-size", 512, "--overlap", 0.95]
    lines = run_cli("tune", *flags).stdout.splitlines()
    picked = next(line for line in lines if line.startswith(">"))
    timed = int(picked.partition("batch ")[2].partition(",")[0])
    assert record("s.json", *shlex.split(lines[-1])[2:]).run["engine"]["batch_size"] == timed


def test_it_survives_running_out_of_memory_and_shows_what_precision_costs(slide):
    Path("small.py").write_text(SMALL_MEMORY)
    flags = ["--slide", slide, "--model", "small:Model", "--device", "cpu", "--tile-size", 32]
    flags += ["--embeddings", "kept", "--resume"]
    done = run_cli("tune", *flags, "--budget", 6, "--allow", "precision")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert {"kept", "--resume"} < set(lines[-1].split())
    assert not Path("kept").exists()
    assert "ran out of memory" in lines[1]
    assert int(lines[-1].partition("--batch-size ")[2].split()[0]) <= 8
    *_, error, _ = next(line for line in lines if "bf16" in line).split()
    assert 0 < float(error) < 0.05


@pytest.mark.parametrize(
    "flags", [["--budget", 0], ["--level", 9], ["--allow", "anything"], ["--resume"]]
)
def test_bad_input_gets_one_line(slide, flags):
    done = run_cli("tune", "--slide", slide, "--model", "none", *flags)
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (2, 1, "")
