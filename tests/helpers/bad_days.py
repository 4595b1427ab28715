"""A recording of a small cohort that is struck at some moment, and what must hold afterwards."""

import os
import signal
import sys
import termios
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import h5py
import pexpect
import psutil

import wsiprof

from support import is_alive, wait_for

MODEL = """
import time, torch

class Slow(torch.nn.Module):
    pretrained_cfg = {"input_size": (3, 64, 64), "mean": (0, 0, 0), "std": (1, 1, 1)}

    def forward(self, images):
        time.sleep(0.02)
        return images.mean(dim=(2, 3))
"""
EMBEDDING = ["--model", "slow:Slow", "--embeddings", "out", "--batch-size", "4"]
#: Each blow's victims, as the end of their module's name, and the signals that they get.
BLOWS = {
    "kill recorder": ("recorder", [signal.SIGKILL]),
    "kill engine": ("engine", [signal.SIGKILL]),
    "kill worker": ("worker", [signal.SIGKILL]),
    "kill planner": ("planner", [signal.SIGKILL]),
    "kill viewer": ("command", [signal.SIGKILL]),
    "terminate": ("command", [signal.SIGTERM]),
    "terminate all": ("all", [signal.SIGTERM]),
    "hang up": ("command", [signal.SIGHUP]),
    "ctrl-c twice": ("keyboard", [signal.SIGINT] * 2),
}
_PAIRED_MODES = [(b"\x1b[?1049h", b"\x1b[?1049l"), (b"\x1b[?25l", b"\x1b[?25h")]
_PAIRED_MODES += [(b"\x1b[?%dh" % mode, b"\x1b[?%dl" % mode) for mode in (1000, 1003)]


def _module_run_by(words):
    """None for the shell, and for a dying process: its words go before it turns into a zombie."""
    return None if words[1:2] == ["-c"] else dict(pairwise(words)).get("-m")


class Job:
    """`verb` under a shell that keeps the terminal open, and never mends it."""

    def __init__(self, folder, verb, flags):
        self.folder, self.out, self.verb, self.screen = folder, folder / "s.json", verb, b""
        (folder / "slow.py").write_text(MODEL)
        self._mapped = set()
        script = 'trap : INT; "$@"; echo "exit code $?."; read _'
        command = [sys.executable, "-m", "wsiprof", verb, "--out", "s.json", *map(str, flags)]
        env = os.environ | {"TERM": "xterm-256color", "BAD_DAY": str(folder)}
        env["PYTHONDONTWRITEBYTECODE"] = "1"  # A limit on file size would leave it cut short.
        self.terminal = pexpect.spawn("sh", ["-c", script, "sh", *command], cwd=folder, env=env)
        self._modes = termios.tcgetattr(self.terminal.child_fd)

    def processes(self, role="all"):
        """Found by their environment, since an orphan is nobody's child."""
        recorder = "wsiprof.record.detached" if self.verb == "tui" else "wsiprof"
        wanted = {"command": "wsiprof", "recorder": recorder, "all": ""}.get(role, role)
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("BAD_DAY") == str(self.folder) and is_alive(process):
                    module = _module_run_by(process.cmdline())
                    found += [process] if module and module.endswith(wanted) else []
        return found

    def until(self, condition):
        def drained():
            with suppress(pexpect.TIMEOUT, pexpect.EOF):
                while True:
                    self.screen += self.terminal.read_nonblocking(1 << 20, 0)
            return condition()

        return wait_for(drained, 120)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end)

    def strike(self, blow):
        """Returns whether there was anybody to strike."""
        role, signals = BLOWS[blow]
        for process in (victims := self.processes()):
            with suppress(psutil.Error):
                self._mapped |= {region.path for region in process.memory_maps()}
        for number in signals:
            if role == "keyboard":
                self.terminal.sendintr()
                time.sleep(0.15)
                continue
            for victim in (victims := self.processes(role)[: None if role == "all" else 1]):
                with suppress(psutil.NoSuchProcess):
                    victim.send_signal(number)
        return bool(victims)

    def settle(self):
        """Wait for the end, as a user would. Returns the summary, if there is a session."""
        self.until(lambda: not self.processes("recorder"))

        def has_exited():
            if self.verb == "tui" and self.processes("command"):
                self.terminal.send("q")
            return b"exit code" in self.screen

        self.until(has_exited)
        self.until(lambda: not self.processes())
        self.pause(0.1)
        with closing(self.terminal):
            assert termios.tcgetattr(self.terminal.child_fd) == self._modes
        self._assert_tidy()
        return wsiprof.load(self.out).summary if self.out.exists() else None

    def _assert_tidy(self):
        assert b"Traceback" not in self.screen, self.screen[-2000:]
        for on, off in _PAIRED_MODES:
            assert self.screen.rfind(on) <= self.screen.rfind(off), on
        assert not [
            path for path in self._mapped if path.startswith("/dev/shm") and Path(path).exists()
        ]
        for path in self.folder.glob("out/*.h5"):
            with h5py.File(path) as file:
                assert len(file["features"]) == file.attrs["tiles_planned"]
                assert file["features"][:].all()

    def close(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.terminal.close(force=True)
