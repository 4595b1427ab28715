"""From py-spy's timed trace to the user's own frames."""

import json

import pytest

from wsiprof.probes.own_frames import parse_trace

PYTHON = "/usr/lib/python3.11"
SITE = "/env/lib/python3.11/site-packages"
JOINING = [("<module>", "/lab/job.py"), ("join", f"{PYTHON}/threading.py")]
WORKING = [("_bootstrap", f"{PYTHON}/threading.py"), ("stitch", "/lab/job.py")]


def seen(threads, loop_thread=None, last_seen=()):
    """The functions and the library call, from a second in which no stack changes."""
    changes = [
        {"name": name, "ph": phase, "tid": tid, "ts": ts, "args": {"filename": file, "line": 1}}
        for phase, ts in (("B", 0), ("E", 10**6))
        for tid, frames in threads.items()
        for name, file in [(f"thread ({tid}): t", ""), *frames]
    ]
    [stack] = parse_trace(json.dumps(changes), 2 * 10**9, 1, loop_thread, dict(last_seen)).stacks
    return [place[0] for place in stack.places], stack.calls


def test_library_frames_are_left_out_but_for_the_one_that_was_called():
    frames = [
        ("<module>", "/lab/job.py"),
        ("fit", f"{SITE}/sklearn/a.py"),
        ("dot", f"{SITE}/numpy/b.py"),
    ]
    assert seen({1: frames}) == (["<module>"], "fit (sklearn/a.py)")


def test_an_installed_pipeline_counts_as_the_users_own():
    frames = [("<module>", "/env/bin/trident"), ("segment", f"{SITE}/trident/a.py")]
    assert seen({1: [*frames, ("dot", f"{SITE}/numpy/b.py")]})[0] == ["segment"]


@pytest.mark.parametrize(
    ("main", "options", "function"),
    [
        (JOINING, {}, "stitch"),
        (JOINING, {"last_seen": {2: 0}}, "<module>"),
        (JOINING[:1], {}, "<module>"),
        (JOINING[:1], {"loop_thread": 2}, "stitch"),
    ],
)
def test_the_thread_at_work_is_followed(main, options, function):
    assert seen({1: main, 2: WORKING}, **options)[0] == [function]
