"""`wsiprof tui` on a real terminal, with a real recording behind it."""

import os
import signal
import sys
from pathlib import Path

import pexpect
import psutil
import pytest

import wsiprof
from wsiprof.events import Batch, Output

from support import events_of, is_alive, run_cli, wait_for

NOISY_MODEL = """
import os, torch

def build():
    os.write(2, b"NATIVE NOISE\\n")
    return torch.nn.Flatten()
"""
ENDLESS = ["--model", "none", "--workers", "1", "--loop", "--duration", "120"]


@pytest.fixture
def start(slide):
    terminals = []

    def spawn(*flags):
        arguments = ["-m", "wsiprof", "tui", "--slide", str(slide), "--out", "s.json", *flags]
        env = os.environ | {"TERM": "xterm-256color"}
        terminals.append(pexpect.spawn(sys.executable, arguments, env=env, timeout=90))
        return terminals[-1]

    yield spawn
    for terminal in terminals:
        terminal.close(force=True)
    if Path("s.json").exists() and status() == "running":
        os.kill(wsiprof.load("s.json").run["recorder_pid"], signal.SIGKILL)


def status():
    return wsiprof.load("s.json").summary["status"]


def exit_code(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def assert_still_recording():
    batches = len(events_of("s.json", Batch))
    wait_for(lambda: len(events_of("s.json", Batch)) > batches + 5)
    assert status() == "running"


def test_it_stays_open_when_the_run_ends_and_libraries_never_draw_on_it(start, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_MODEL)
    terminal = start("--model", "noisy:build")
    terminal.expect("DONE")
    assert b"NATIVE NOISE" not in terminal.before
    assert "NATIVE NOISE" in [event.text for event in events_of("s.json", Output)]
    terminal.send("3")
    terminal.expect("queue")
    terminal.send("q")
    terminal.expect("Verdict")
    assert (exit_code(terminal), status()) == (0, "complete")


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm"])
def test_interrupting_saves_the_session(start, how):
    terminal = start(*ENDLESS)
    terminal.expect("Loop time")
    terminal.sendintr() if how == "ctrl-c" else terminal.kill(signal.SIGTERM)
    assert (exit_code(terminal), status()) == (130, "interrupted")
    assert b"\x1b[?1049l" in terminal.before  # The ordinary screen is back.


def test_leaving_keeps_the_run_going(start):
    terminal = start(*ENDLESS)
    terminal.expect("Loop time")
    terminal.send("q")
    terminal.expect("Leave running")
    terminal.send("l")
    terminal.expect(r"`kill (\d+)`")
    recorder = psutil.Process(int(terminal.match[1]))
    assert exit_code(terminal) == 0
    assert_still_recording()
    recorder.terminate()
    wait_for(lambda: not is_alive(recorder))
    assert status() == "interrupted"


def test_a_dropped_terminal_loses_nothing(start):
    terminal = start(*ENDLESS)
    terminal.expect("Loop time")
    terminal.ptyproc.fileobj.close()
    wait_for(lambda: not terminal.isalive())
    assert_still_recording()


def test_bad_input_closes_the_screen_and_leaves_one_line(start):
    terminal = start("--level", "9")
    assert exit_code(terminal) == 2
    assert terminal.before.rstrip().endswith(b"has no level 9; choose one from 0 to 1")
    assert not Path("s.json").exists()


def test_without_a_terminal_it_points_to_record(slide):
    done = run_cli("tui", "--slide", slide)
    assert done.returncode == 2
    assert "wsiprof record" in done.stderr
