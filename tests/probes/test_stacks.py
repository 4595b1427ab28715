import shutil
import subprocess
import sys

import pytest

from wsiprof.events import RunClock
from wsiprof.probes.py_spy import explain_failure
from wsiprof.probes.py_spy_output import Role
from wsiprof.probes.stacks import StackProbe, why_no_stacks

from support import wait_for

PROGRAM = """
import ctypes, sys, threading
from wsiprof.hooks.shared.ptrace import allow_stack_dumps
allow_stack_dumps(int(sys.argv[1]))
if sys.argv[2] == "private":
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE

def spin():
    while True: pass

def rest():
    print(flush=True)
    sys.stdin.read()

threading.Thread(target=spin, name="spinner", daemon=True).start()
rest()
"""

DUMP_A_PRIVATE_PROCESS = """
import os, subprocess, sys
from wsiprof.events import RunClock
from wsiprof.probes.py_spy_output import Role
from wsiprof.probes.stacks import StackProbe
command = [sys.executable, "-c", sys.argv[1], str(os.getpid()), "private"]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
    target.stdout.readline()
    probe = StackProbe(RunClock(), {target.pid: Role(0)})
    probe.dump(0)
    print(probe.close(10), probe.reason)
"""


def test_dumps_and_samples_show_idle_and_busy_threads():
    if reason := why_no_stacks():
        pytest.skip(reason)
    # py-spy's own format is divided by these characters, and by newlines.
    command = [sys.executable, "-c", PROGRAM, "-1", 'a";b']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        probe = StackProbe(RunClock(), {target.pid: Role(0, 3)})
        probe.dump(0)
        (dump,) = wait_for(probe.collect)
        probe.keep_sampling(target.pid)
        (samples,) = wait_for(probe.collect, seconds=10)
    seen = [(t.name, t.running, t.frames[0].split()[0]) for t in dump.threads]
    assert (dump.worker, seen) == (3, [("MainThread", False, "rest"), ("spinner", True, "spin")])
    ends = {(samples.frames[s[0]], samples.frames[s[-1]].split()[0]) for s, _ in samples.stacks}
    assert (samples.role, ends) == ("workers", {("MainThread", "rest"), ("spinner", "spin")})


@pytest.mark.skipif(not shutil.which("setpriv"), reason="dropping a capability needs setpriv")
def test_a_denied_ptrace_says_what_would_allow_it():
    command = [sys.executable, "-c", DUMP_A_PRIVATE_PROCESS, PROGRAM]
    unprivileged = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    if subprocess.run([*unprivileged, "true"], capture_output=True).returncode:
        unprivileged = []
    assert subprocess.check_output([*unprivileged, *command], text=True).startswith(
        "[] ptrace is denied; "
    )


def test_a_strict_yama_is_named(tmp_path):
    (scope := tmp_path / "ptrace_scope").write_text("2\n")
    assert "ptrace_scope is 2" in explain_failure("Permission Denied: Try again", scope)
    assert "SYS_PTRACE" in explain_failure("Permission Denied: Try again", tmp_path / "none")
