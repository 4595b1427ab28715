"""Tasks of one launch: each slide that any is given gets done, and once."""

import json
import os
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pexpect
import pytest

import wsiprof
from wsiprof.analysis.report.rows import work_rows
from wsiprof.errors import InputError
from wsiprof.inputs.slide_claims import Claims, Relief
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.record.shares import find_share
from wsiprof.system import presence

from in_process import embed, saved
from launchers import array, enroot, srun, torchrun
from support import WSIPROF, stained, write_slide

TWO = [SlideEntry("a", "a"), SlideEntry("b", "b")]


@pytest.mark.parametrize(
    ("asked", "env", "expected"),
    [
        ("auto", {"RANK": "1"}, None),
        ("auto", srun(0, 4, STEP_ID=None, STEP_NUM_TASKS=None), None),  # The batch script itself.
        ("auto", srun(0, 4, STEP_ID=-5, STEP_NUM_TASKS=None), None),  # The same, from 26.05 on.
        ("auto", srun(0, 4, STEP_ID=4294967290), None),  # salloc's shell.
        ("auto", srun(0, 4, STEP_ID=-6), None),
        ("auto", srun(1, 4, PTY_PORT=1), (1, 4, 1)),
        ("auto", srun(1, 8, STEP_NUM_TASKS=2), (1, 2, 1)),
        ("auto", srun(1, 2) | enroot(1, 2), (1, 2, 1)),
        ("auto", enroot(1, 2), (1, 2, 1)),
        ("auto", srun(1, 2) | torchrun(3, 4, 2), (3, 4, 1)),
        ("auto", srun(1, 2) | torchrun(1, 2, 2), (3, 4, 1)),  # --standalone on two machines.
        ("auto", array(7, 1, 10, 4, step=3), (2, 4, None)),
        ("auto", array(5, 5, 5, 1), None),
        ("auto", array(1, 0, 1, 2) | torchrun(3, 4, 2), (7, 8, 1)),
        ("off", torchrun(3, 4, 2), None),
        ("1/3", array(5, 1, 7, 3), (1, 3, None)),
    ],
)
def test_a_share_follows_the_launcher(asked, env, expected):
    share = find_share(asked, TWO, env)
    assert (share and (share.rank, share.count, share.local_rank)) == expected
    assert bool(share and share.launch) == bool(expected and asked == "auto")


def test_a_share_that_cannot_be_told_is_refused_and_one_slide_a_task_is_left_alone():
    for asked, env in [("auto", array(5, 1, 7, 3)), ("auto", srun("x", 2)), ("2/2", {})]:
        with pytest.raises(InputError, match="--share RANK/COUNT"):
            find_share(asked, TWO, env)
    assert find_share("auto", TWO[:1], array(1, 0, 1, 2) | srun(1, 2) | enroot(1, 2)) is None


def test_standalone_ranks_on_two_machines_are_one_launch():
    envs = [srun(n, 2) | torchrun(0, 2, 2) | {"TORCHELASTIC_RUN_ID": f"r{n}"} for n in (0, 1)]
    assert len({find_share("auto", TWO, env).launch for env in envs}) == 1


def test_only_the_task_with_a_terminal_is_the_interactive_shell():
    code = "from wsiprof.record.shares import _srun; import os; print(bool(_srun(os.environ)))"
    command, env = [sys.executable, "-c", code], os.environ | srun(0, 4, PTY_PORT=1)
    assert pexpect.spawn(command[0], command[1:], env=env).read().strip() == b"False"
    assert subprocess.check_output(command, env=env, start_new_session=True).strip() == b"True"


@pytest.mark.parametrize(
    ("own", "expected"), [({}, "['OMP_NUM_THREADS']"), ({"OMP_NUM_THREADS": "1"}, "[]")]
)
def test_one_thread_is_kept_only_if_the_user_asked_for_it(own, expected):
    code = "from wsiprof.record.shares import launchers_thread_limit as f; print([*f()])"
    launcher = 'LOCAL_RANK=0 OMP_NUM_THREADS=1 sh -c \'"$0" "$@"; true\' "$@"; true'
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | own
    command = ["sh", "-c", launcher, "sh", sys.executable, "-c", code]
    assert subprocess.check_output(command, env=env, text=True).strip() == expected


def make_slides(folder, names):
    Path(folder).mkdir()
    paths = [f"{folder}/{name}.tiff" for name in names]
    for seed, path in enumerate(paths, start=sum(folder.encode())):
        write_slide(path, stained(128, 128, seed))
    return [SlideEntry(str(Path(path).absolute()), Path(path).stem) for path in paths]


@pytest.fixture
def as_task(monkeypatch):
    def run(task, *slides, count=2, **settings):
        for name, value in array(task, 0, count - 1, count).items():
            monkeypatch.setenv(name, value)
        return embed(*slides, **settings)

    return run


def test_tasks_with_folders_of_their_own_do_all_of_them(as_task):
    make_slides("first", "abc"), make_slides("second", "def")
    ran = [as_task(0, "first"), as_task(1, "second")]
    assert saved() == [f"{name}.h5" for name in "abcdef"]
    assert [(r.summary.cohort.done, r.summary.cohort.left) for r in ran] == [(3, 0), (3, 0)]
    assert ["--share 0/2" in " ".join(r.summary.notices) for r in ran] == [True, False]
    assert sorted(path.suffix for path in Path("out").iterdir()) == [".h5"] * 6


def test_a_late_task_finds_its_share_done_and_needs_no_resume(as_task):
    make_slides("all", "abc")
    assert list(as_task(0, "all").statuses) == ["a", "c", "b"]
    late = as_task(1, "all")
    assert (late.statuses, late.summary.status, late.summary.cohort.left) == ({}, "complete", 0)
    assert work_rows(late.run, late.summary)[0][1].startswith("0 slides")
    with pytest.raises(InputError, match="exists"):  # That launch is over.
        as_task(1, "all")


def test_one_id_for_two_slides_fails_but_a_copy_does_not(as_task):
    make_slides("first", "ab"), make_slides("second", "ac")
    shutil.copy("first/b.tiff", "second")
    as_task(0, "first")
    before = Path("out/a.h5").read_bytes()
    second = as_task(1, "second", force=True)
    assert second.statuses == {"a": "failed", "c": "done"}
    assert "first/a.tiff" in second.summary.failures[0]
    assert Path("out/a.h5").read_bytes() == before


def test_a_fixed_share_takes_nothing_else(as_task):
    make_slides("all", "abc")
    assert as_task(0, "all", share="1/2").statuses == {"b": "done"}


HOLDER = """
import sys, time
from wsiprof.inputs.slide_claims import Claims
from wsiprof.inputs.slide_names import SlideEntry
claims = Claims(".", "job", 1, 2, "theirs")
with claims.taking_part():
    for path in sys.argv[1:]:
        claims.take(slide := SlideEntry(path, path[-6]))
    claims.finish(slide)
    print(flush=True)
    time.sleep(100)
"""


def test_a_killed_tasks_unfinished_slides_are_taken_over():
    held, finished, free = slides = make_slides("all", "abc")
    ours = Claims(".", "job", 0, 2, "ours")
    command = [sys.executable, "-c", HOLDER, held.path, finished.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer, ours.taking_part():
        try:
            peer.stdout.readline()
            relief = Relief(ours, slides)
            assert [relief.next_slide(), relief.next_slide()] == [free, None]
        finally:
            peer.kill()
        peer.wait()
        assert [relief.next_slide(), relief.next_slide()] == [held, None]
        assert [ours.take(slide) for slide in slides] == ["ours", "finished", "ours"]
        # A requeued task answers for all that it had, even what failed.
        assert replace(ours, rank=1, attempt="again").take(finished) == "taken"


def test_a_task_on_another_machine_lives_until_it_falls_silent():
    (slide,) = make_slides("all", "a")
    ours, theirs = (Claims(".", "job", rank, 2, str(rank)) for rank in (0, 1))
    with ours.taking_part(), theirs.taking_part():
        theirs.take(slide)
        beat = theirs.folder / "task-1"
        beat.write_text(json.dumps(json.loads(beat.read_text()) | {"space": "far", "pid": 0}))
        assert ours.take(slide) == "busy"
        long_ago = beat.stat().st_mtime - presence.SILENT_SECONDS - 1
        os.utime(beat, (long_ago, long_ago))
        assert ours.take(slide) == "taken"


def test_slurm_tasks_inside_array_tasks_do_each_slide_once():
    make_slides("all", "abcde"), make_slides("more", "fg")
    flags = ["--model", "none", "--workers", "0", "--tile-size", "64"]
    ranks = [
        subprocess.Popen(
            [*WSIPROF, "record", "--slide", "more" if task == 3 else "all", *flags],
            env=os.environ | array(task, 1, 3, 3) | srun(rank, 2),
        )
        for task in (1, 2, 3)
        for rank in (0, 1)
    ]
    assert [rank.wait() for rank in ranks] == [0] * 6
    summary = wsiprof.load("wsiprof-36.json").summary
    assert (summary["status"], summary["tiles"]) == ("complete", 28)
    assert sorted(row["id"] for row in summary["per_slide"]) == list("abcdefg")
    assert [summary["cohort"][name] for name in ("slides", "done", "left")] == [7, 7, 0]
    assert not Path(".wsiprof").exists()


def test_tasks_with_one_slide_each_cannot_force_their_way_over_a_namesake(as_task):
    make_slides("first", "a"), make_slides("second", "a")
    as_task(0, "first/a.tiff", force=True)
    before = Path("out/a.h5").read_bytes()
    with pytest.raises(InputError, match="which rank 0 has taken"):
        as_task(1, "second/a.tiff", force=True)
    assert Path("out/a.h5").read_bytes() == before


def test_tasks_may_each_do_the_one_slide_that_they_are_all_given(as_task):
    make_slides("all", "a")
    assert [as_task(n, "all", force=True).statuses for n in (0, 1)] == [{"a": "done"}] * 2


def test_an_ended_tasks_claim_does_not_outlive_its_slide():
    replaced, broken = make_slides("all", "ab")
    theirs, ours = (Claims(".", "job", rank, 3, str(rank), "", True) for rank in (0, 1))
    with theirs.taking_part():
        theirs.take(replaced), theirs.finish(replaced), theirs.take(broken), theirs.fail(broken)
    write_slide(replaced.path, stained(256, 128))
    (mended,) = make_slides("mended", "b")
    with ours.taking_part():
        assert [ours.take(replaced), ours.take(mended)] == ["taken", "taken"]
    assert replace(ours, settings="other").holder(replaced) is None


@pytest.mark.parametrize(
    ("is_unique", "settings", "expected"),
    [
        (True, "", ["finished", "taken", "finished"]),
        (False, "", ["finished", "taken", "taken"]),
        (True, "other", ["taken"] * 3),
    ],
)
def test_what_an_ended_task_says_holds_only_while_it_can_be_true(is_unique, settings, expected):
    kept, deleted, failed = slides = make_slides("all", "abc")
    theirs = Claims(".", "job", 1, 3, "theirs")
    with theirs.taking_part():
        assert [theirs.take(slide) for slide in slides] == ["taken"] * 3
        Path("a.h5").touch()
        theirs.finish(kept, Path("a.h5")), theirs.finish(deleted, Path("b.h5")), theirs.fail(failed)
    ours = Claims(".", "job", 0, 3, "ours", settings, is_unique)
    with ours.taking_part():
        assert [ours.take(slide) for slide in slides] == expected


def test_a_claim_that_cannot_be_written_keeps_nobody_off_its_slide():
    (slide,) = make_slides("all", "a")
    ours, room = Claims(".", "job", 0, 2, "ours"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with ours.taking_part():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, room[1]))
        try:
            standings = [ours.take(slide), ours.take(slide)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, room)
    assert standings == ["taken", "taken"]
