"""Running out of memory or of processes is called by its name."""

import os
import resource
import shutil
import subprocess

import pytest

from wsiprof.system import cgroup, children

from support import WSIPROF


@pytest.mark.parametrize(("count", "words"), [(4, "killed by SIGKILL"), (5, "memory ran out")])
def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(monkeypatch, count, words):
    monkeypatch.setattr(cgroup, "oom_kills", lambda: 4)
    with children.spawn("json.tool", stdin=subprocess.PIPE) as child:
        child.kill()
    monkeypatch.setattr(cgroup, "oom_kills", lambda: count)
    assert words in child.describe_end()


@pytest.mark.parametrize("allowed", [1, 2, 4])
def test_a_process_limit_is_named(slide, tmp_path, allowed):
    command = [*WSIPROF, "record", "--slide", slide, "--model", "none", "--workers", "8"]
    if os.getuid() == 0:  # The limit does not bind root.
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, to run as another user")
        keep = [f"--{kind}-caps=+dac_override" for kind in ("inh", "ambient")]
        command = ["setpriv", f"--reuid={2**20 + os.getpid()}", *keep, "--", *command]
        if subprocess.run([*command[: command.index("--")], "true"]).returncode:
            pytest.skip("root may not change user here")

    def limit():
        resource.setrlimit(resource.RLIMIT_NPROC, (allowed, allowed))

    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert f"ulimit -u is {allowed}" in done.stderr
