"""Blows at seeded moments, full disks and vanishing slides, in real recordings on a terminal."""

import random
import resource
import shutil
from contextlib import closing

import pytest

from wsiprof.events import Batch, SlideOpened, WorkerDied

from bad_days import EMBEDDING, Job
from support import events_of, read_embeddings, stained, write_slide


@pytest.fixture
def cohort(tmp_path):
    first = write_slide(tmp_path / "0.tiff", stained(512, 512), block=128)
    slides = [first, *(shutil.copy(first, tmp_path / f"{n}.tiff") for n in range(1, 6))]
    return [word for slide in slides for word in ("--slide", slide)]


@pytest.mark.parametrize(
    ("verb", "devices", "blow", "status"),
    [
        ("record", "cpu,cpu", "terminate all", "interrupted"),
        ("record", "cpu", "terminate", "interrupted"),
        ("record", "cpu", "hang up", "interrupted"),
        ("record", "cpu", "kill engine", "failed"),
        ("record", "cpu", "kill worker", "interrupted"),
        ("record", "cpu", "ctrl-c twice", "interrupted"),
        ("record", "cpu", "kill recorder", "interrupted"),
        ("tui", "cpu", "kill recorder", "interrupted"),
        ("tui", "cpu", "kill viewer", "complete"),
    ],
)
def test_a_blow_leaves_a_session_and_nothing_else(tmp_path, cohort, verb, devices, blow, status):
    seconds = 1 if status == "complete" else 100
    workers = int(blow in ("kill engine", "kill worker"))
    flags = ["--model", "none", "--workers", workers, "--loop", "--duration", seconds]
    with closing(Job(tmp_path, verb, [*cohort, *flags, "--device", devices])) as job:
        job.until(lambda: (b"\x1b[?1003h" if verb == "tui" else b"\x1b[?25l") in job.screen)
        # The others may fall in start-up, before there is an engine to listen or to be killed.
        if workers or blow == "terminate all":
            job.until(lambda: events_of(job.out, Batch))
        job.pause(random.Random(blow).uniform(0, 1))
        assert job.strike(blow)
        if blow == "kill worker":  # The run outlives it.
            job.until(lambda: events_of(job.out, WorkerDied))
            assert job.strike("terminate")
        summary = job.settle()
    assert summary["status"] == status
    assert any("recorder was killed" in n for n in summary["notices"]) == (blow == "kill recorder")
    assert (b"The viewer was killed" in job.screen) == (blow == "kill viewer")


def test_embeddings_outlast_a_full_session_disk_a_killed_planner_and_lost_slides(tmp_path, cohort):
    with closing(Job(tmp_path, "record", [*cohort, *EMBEDDING, "--device", "cpu"])) as job:
        job.until(lambda: events_of(job.out, SlideOpened))
        (tmp_path / "3.tiff").unlink()
        with (tmp_path / "4.tiff").open("r+b") as file:
            file.truncate(1000)
        assert job.strike("kill planner")
        job.processes("recorder")[0].rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert job.settle()["status"] == "interrupted"
    saved = {path.name: len(read_embeddings(path)[0]) for path in (tmp_path / "out").iterdir()}
    assert saved == {f"{number}.h5": 64 for number in (0, 1, 2, 5)}
    for words in (b"3.tiff", b"4.tiff", b"the run goes on for its embeddings", b"exit code 1."):
        assert words in job.screen
