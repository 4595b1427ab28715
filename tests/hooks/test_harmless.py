"""A command under `wsiprof run` behaves as it would without."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import wsiprof

from support import WSIPROF, is_alive, oldest_python, run_cli, wait_for

RUN = [*WSIPROF, "run", "--out", "s.json", "--"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def both_ways(code, *arguments, python=sys.executable, **options):
    Path("job.py").write_text(code)
    command = [python, "job.py", *arguments]
    return [subprocess.run([*run, *command], capture_output=True, **options) for run in ([], RUN)]


def assert_same(plain, watched):
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert watched.stderr.startswith(plain.stderr + b"\nSession ")


def test_streams_arguments_descriptors_and_the_exit_code():
    code = """
import os, signal, sys
sys.stdout.buffer.write(sys.stdin.buffer.read() + os.pread(int(sys.argv[1]), 9, 0))
print(ascii(sys.argv), sys.path, sorted(os.listdir("/proc/self/fd")), file=sys.stderr)
print([name for name in sorted(sys.modules) if "_wsiprof_hooks" not in name])
print([signal.getsignal(n) for n in signal.valid_signals()], signal.pthread_sigmask(0, []))
sys.exit(7)
"""
    Path("extra").write_text("inherited")
    with Path("extra").open() as extra:
        arguments = [str(extra.fileno()), "--help", "--", "--out", os.fsdecode(b"caf\xe9 [b]")]
        assert_same(*both_ways(code, *arguments, input=b"\xff in", pass_fds=[extra.fileno()]))
    summary = wsiprof.load("s.json").summary
    assert (summary["status"], summary["exit_code"], summary["tiles"]) == ("failed", 7, 0)
    assert "before any loop" in summary["notices"][0]


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", "interrupted"), ("SIGKILL", "failed"), ("SIGSEGV", "failed")]
)
def test_a_command_that_a_signal_ends_looks_so(name, status):
    plain, watched = both_ways(f"import os, signal; os.kill(os.getpid(), signal.{name})")
    assert watched.returncode == plain.returncode == -signal.Signals[name]
    assert wsiprof.load("s.json").summary["status"] == status


# A handler would miss a signal that comes just before a blocking read, until that read returns.
COUNT_SIGNALS = """
import select, signal, sys
numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while not select.select([0], [], [], 0.01)[0]:
    for number in signal.sigpending():
        print(int(signal.sigwait([number])), flush=True)
"""


def test_each_signal_arrives_once_whether_sent_to_wsiprof_or_to_the_whole_job():
    command = [*RUN, sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, start_new_session=True, text=True, **PIPES) as process:
        assert process.stdout.readline() == "ready\n"
        for send, number in (
            (os.killpg, signal.SIGINT),
            (os.kill, signal.SIGTERM),
            (os.killpg, signal.SIGUSR1),
            (os.kill, signal.SIGINT),
        ):
            os.killpg(process.pid, signal.SIGSTOP)  # As Ctrl-Z and then fg would.
            time.sleep(0.6)
            os.killpg(process.pid, signal.SIGCONT)
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
        assert (process.communicate()[0], process.returncode) == ("", 0)


def test_a_signal_to_the_job_is_not_sent_again_when_its_witness_runs_late():
    command = [*RUN, sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, start_new_session=True, text=True, **PIPES) as process:
        assert process.stdout.readline() == "ready\n"
        (witness,) = [p for p in psutil.Process(process.pid).children() if "-IS" in p.cmdline()]
        witness.suspend()
        os.killpg(process.pid, signal.SIGINT)
        assert int(process.stdout.readline()) == signal.SIGINT
        time.sleep(0.4)
        witness.resume()
        time.sleep(0.2)
        assert process.communicate()[0] == ""


READ_ON_REQUEST = """
import openslide, sys
slide = openslide.OpenSlide(sys.argv[1])
for line in sys.stdin:
    print(sum(slide.read_region((x, 0), 0, (8, 8)).getpixel((0, 0))[3] for x in range(int(line))))
    sys.stdout.flush()
"""


def test_the_command_goes_on_when_the_recorder_is_killed(slide, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [*RUN, sys.executable, "-c", READ_ON_REQUEST, slide]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        print(1, file=process.stdin, flush=True)
        assert process.stdout.readline() == "255\n"
        family = psutil.Process(process.pid).children()
        process.kill()
        process.wait()
        assert process.communicate("1000\n" * 2) == ("255000\n" * 2, "")
    wait_for(lambda: not any(map(is_alive, family)), seconds=5)
    assert wsiprof.load("s.json").summary["status"] == "interrupted"


def test_the_command_goes_on_when_the_session_cannot_be_written():
    done = subprocess.run(
        [*RUN, "sh", "-c", "sleep 2; echo done; exit 3"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # It would be left cut short.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (done.returncode, done.stdout) == (3, "done\n")
    assert "the recording stopped early" in done.stderr


def test_an_existing_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customised = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    plain, watched = both_ways(
        "import sys; print(sys.customised, sys.modules['sitecustomize'], sys.path)"
    )
    assert plain.stdout.startswith(b"True ")
    assert_same(plain, watched)


def test_a_hook_that_fails_is_switched_off_with_one_notice(slide):
    code = """
import openslide, sys
class Odd(openslide.OpenSlide):
    properties = property(lambda self: 1 / 0)
slide = Odd(sys.argv[1])
print([slide.read_region((x, 0), 0, (8, 8)).size for x in range(5)])
"""
    assert_same(*both_ways(code, slide))
    failures = [line for line in wsiprof.load("s.json").summary["notices"] if "hook for" in line]
    assert failures == [
        "the hook for slide reads failed and is off: ZeroDivisionError: division by zero"
    ]


def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_script(slide):
    code = """
import openslide, signal, sys
def timeout(*_): raise TimeoutError("the script's own")
signal.signal(signal.SIGALRM, timeout)
class Slow(openslide.OpenSlide):
    properties = property(lambda self: signal.raise_signal(signal.SIGALRM))
Slow(sys.argv[1]).read_region((0, 0), 0, (8, 8))
"""
    assert b"TimeoutError: the script's own" in both_ways(code, slide)[1].stderr


def test_the_hooks_run_on_python_3_9_with_no_libraries():
    code = """
import importlib, sys, time
importlib.import_module("_wsiprof_hooks.install")
importlib.import_module("_wsiprof_hooks.changes.install")
timed = importlib.import_module("_wsiprof_hooks.stages").timed
for _ in range(5):
    with timed("loader_wait", None): time.sleep(0.01)
    with timed("forward", 8): time.sleep(0.01)
"""
    done = run_cli("run", "--out", "s.json", "--", oldest_python(), "-c", code)
    assert (done.returncode, wsiprof.load("s.json").summary["tiles"]) == (0, 40), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--"], "no command was given"),
        (["python", "x.py"], "put `--` before the command"),
        (["--", "no-such-program"], "cannot run no-such-program"),
        (["--out", "old.json", "--", "touch", "ran"], "old.json exists"),
        (["--out", "old.json", "--force", "--", "no-such-program"], "cannot run"),
        (["--out", "old.json", "--force", "--", "cat", "old.json"], "names a slide or an input"),
        (["--tui", "--", "touch", "ran"], "needs a terminal"),
    ],
)
def test_bad_usage_changes_nothing(tmp_path, arguments, message):
    Path("old.json").write_text("precious")
    done = run_cli("run", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
