"""Writing a session when the disk, the path or our own analysis lets us down."""

import json
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgspec
import pytest

import wsiprof
from wsiprof.analysis.report.summary import summarise
from wsiprof.cli.bench import _check_out
from wsiprof.cli.export import run_export
from wsiprof.errors import RunError
from wsiprof.record import writer as books
from wsiprof.record.engine.staging import staged
from wsiprof.sessions.follower import Follower
from wsiprof.settings import Settings
from wsiprof.store import locks
from wsiprof.store.journal import Journal
from wsiprof.system.atomic import written_whole

from rolled import SMALL, rolled_up
from scripted import Script, describe_run

SCRIPT = Script().batches(700).end()
TILES = summarise(SCRIPT.timeline()).tiles


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write(book, events):
    told = []
    for event in events:
        book.add(event)
        told += [notice.message for notice in book.save()]
    return told


@pytest.mark.parametrize("budget", [None, SMALL], ids=["whole", "rolled up"])
@pytest.mark.parametrize("held", [books.MAX_UNWRITTEN_BYTES, 20_000], ids=["briefly", "for long"])
def test_a_session_catches_up_when_room_is_made(tmp_path, monkeypatch, budget, held):
    monkeypatch.setattr(books, "MAX_UNWRITTEN_BYTES", held)
    run = describe_run(embeddings="out")
    with closing(Journal(tmp_path / "s.json", run, force=False)) as journal:
        book = books.SessionWriter(journal, run, budget)
        with room_for(5000):
            (told,) = write(book, SCRIPT.events[:1200])
        assert journal.unwritten_bytes < held + 5000
        write(book, SCRIPT.events[1200:])
        book.finish()
    assert "File too large; the run goes on" in told
    replayed = summarise(Follower(journal.path).catch_up())
    assert (replayed.status, replayed.tiles) == ("complete", TILES)
    assert not any("damaged" in notice for notice in replayed.notices)
    assert list(tmp_path.iterdir()) == [journal.path]


def test_a_full_disk_ends_a_run_that_has_nothing_else_to_save(tmp_path):
    journal = Journal(tmp_path / "s.json", SCRIPT.run, force=False)
    with closing(journal), room_for(5000), pytest.raises(OSError, match="too large"):
        write(books.SessionWriter(journal, SCRIPT.run), SCRIPT.events)
    os.utime(journal.path, (0, 0))
    assert "stops short" in wsiprof.load(journal.path).summary["notices"][-1]


def fail(*_):
    raise ZeroDivisionError("a slip")


def test_a_roll_up_that_fails_halfway_costs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(books, "roll_up", lambda timeline, _: fail(timeline.restart()))
    summary = wsiprof.load(rolled_up(SCRIPT, tmp_path / "s.json")).summary
    assert (summary["status"], summary["tiles"]) == ("complete", TILES)
    assert "ZeroDivisionError: a slip" in summary["notices"][0]


def test_a_summary_that_fails_leaves_the_whole_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(books, "summarise", fail)
    with pytest.raises(RunError, match="holds the whole run"):
        rolled_up(SCRIPT, tmp_path / "s.json")
    summary = wsiprof.load(tmp_path / "s.json").summary
    assert (summary["status"], summary["tiles"]) == ("complete", TILES)


@pytest.mark.parametrize("usurped", [False, True])
def test_a_journal_that_loses_its_name_is_saved_and_replaces_nothing(tmp_path, usurped):
    with closing(Journal(path := tmp_path / "s.json", SCRIPT.run, force=False)) as journal:
        write(book := books.SessionWriter(journal, SCRIPT.run), SCRIPT.events)
        path.unlink()
        if usurped:
            path.write_text("another's")
        book.finish()
    assert len(json.loads(journal.path.read_text())["events"]) == len(SCRIPT.events)
    assert (path.read_text() == "another's") == usurped


@pytest.mark.parametrize("force", [False, True])
def test_of_recorders_that_race_for_a_path_one_wins(tmp_path, monkeypatch, force):
    lock, start = locks.lock, threading.Barrier(4)
    # The moment between making the file and locking it, drawn out.
    monkeypatch.setattr(locks, "lock", lambda fd: (threading.Event().wait(0.05), lock(fd)))
    if force:
        (tmp_path / "s.json").write_text("old")

    def claim(number):
        start.wait()
        try:
            run = msgspec.structs.replace(SCRIPT.run, id=str(number))
            return Journal(tmp_path / "s.json", run, force)
        except wsiprof.InputError as error:
            assert "being recorded" in str(error)

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(claim, range(4)))
    winner.discard()
    assert [path.read_text() for path in tmp_path.iterdir()] == (["old"] if force else [])


def test_neither_export_nor_bench_replaces_a_live_session(tmp_path):
    with closing(Journal(live := tmp_path / "live.json", SCRIPT.run, force=False)):
        with pytest.raises(wsiprof.InputError, match="being recorded"):
            run_export(SCRIPT.save(tmp_path / "s.json"), "csv", live, redact=False, force=True)
        with pytest.raises(wsiprof.InputError, match="being recorded"):
            _check_out(live, Settings(force=True))
        assert wsiprof.load(live).summary["status"] == "running"


def test_the_next_writer_clears_up_after_a_killed_one_only(tmp_path, slide):
    program = """
import os, pathlib, sys
from wsiprof.system.atomic import scratch_path, written_whole
scratch_path(pathlib.Path(), "stage").mkdir()
with written_whole(pathlib.Path("a")) as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as killed:
        killed.stdout.readline()
        dead = set(tmp_path.iterdir())
        with subprocess.Popen([sys.executable, "-c", program], **pipes) as living:
            living.stdout.readline()
            theirs = set(tmp_path.iterdir()) - dead
            assert len(dead) == len(theirs) == 2
            assert all(path.exists() for path in dead)
            killed.kill()
            killed.wait()
            with staged([str(slide)], "."), written_whole(tmp_path / "b") as partial:
                partial.touch()
            assert set(tmp_path.iterdir()) == {*theirs, tmp_path / "b"}
