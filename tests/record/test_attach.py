"""`wsiprof attach` on real jobs that were started without it."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pexpect
import psutil
import pynvml
import pytest

import wsiprof
from wsiprof import events as ev
from wsiprof.analysis.rollup.rollup import Budget
from wsiprof.probes.job_family import Family, find_job
from wsiprof.probes.stacks import why_no_stacks
from wsiprof.record.attach.recording import AttachedRecording
from wsiprof.record.preflight import plan_attach
from wsiprof.sessions.follower import Follower
from wsiprof.store.reader import SessionReader
from wsiprof.tui.app import ProfilerApp

from driven_app import Viewer
from rolled import rolled_up
from support import (
    ROOT,
    WSIPROF,
    events_of,
    is_alive,
    oldest_python,
    run_cli,
    stained,
    wait_for,
    write_slide,
)
from watched_scripts import PRELUDE

pytestmark = pytest.mark.skipif(bool(why_no_stacks()), reason="ptrace is denied here")

# Under Yama, a process must let a stranger read it.
ALLOW = """
import ctypes, os
def allow(): ctypes.CDLL(None).prctl(0x59616D61, *map(ctypes.c_ulong, (-1, 0, 0, 0)))
allow(), os.register_at_fork(after_in_child=allow)
"""
# It notes any signal, and files say how it behaves.
JOB = """
import signal
torch.set_num_threads(1)
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCONT, signal.SIGUSR1):
    signal.signal(number, lambda *_: open("signalled", "w"))
def now(fault): return os.path.exists(fault)
def burn(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until: pass
class Planted(Tiles):
    def __getitem__(self, index):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        if now("cache") and not hasattr(self, "cached"):
            self.cached = self.slide.set_cache(openslide.OpenSlideCache(1 << 30))
        image = read(self.slide, 0) if now("read-amplification") else torch.zeros(3, 64, 64)
        now("transform") and burn(0.03)
        while now("hang"): time.sleep(0.2)
        return image
class Slow(Encoder):
    def forward(self, images):
        burn(0.1 if now("model") else 0.001)
        return super().forward(images)
def stitch():
    while now("outside-loop"): burn(0.01)
model = Slow()
while True:
    for batch in DataLoader(Planted(sys.argv[1], 10**6), 4, num_workers=0 if now("inline") else 2):
        features = model(batch)
        now("post-process") and burn(0.05)
        if now("next"): break
    os.remove("next"), print(flush=True), stitch()
"""


class Job:
    def __init__(self, folder, shell):
        self.folder, self.shell = folder, shell

    def behave(self, *flags):
        """Start a new loader, with just these faults."""
        for old in self.folder.glob("[!j]*"):
            old.unlink()
        for flag in (*flags, "next"):
            (self.folder / flag).touch()
        self.shell.stdout.readline()
        if not {"inline", "outside-loop"} & {*flags}:
            wait_for(lambda: len(self.workers) == 2)

    def hang(self):
        """Then it takes no core from other tests."""
        self.behave()
        (self.folder / "hang").touch()

    @property
    def loop(self):
        return psutil.Process(self.shell.pid).children()[0]

    @property
    def workers(self):
        return self.loop.children()

    def attach(self, seconds=2.3, pid=None, out="s.json", before=()):
        command = [*before, *WSIPROF, "attach", str(pid or self.shell.pid), "--out", out]
        done = subprocess.run(
            [*command, "--duration", str(seconds)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return wsiprof.load(out).summary, done

    @contextmanager
    def attached(self):
        command = [*WSIPROF, "attach", str(self.shell.pid), "--out", "s.json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                wait_for(lambda: events_of("s.json", ev.Batch))
                yield process
            finally:
                process.terminate()
                process.communicate()


@contextmanager
def running(folder, slide, extra=""):
    (folder / "job's.py").write_text(PRELUDE + ALLOW + extra + JOB)
    command = shlex.join([sys.executable, "job's.py", str(slide)])
    options = {"cwd": folder, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", f"{command}; true"], **options) as shell:
        try:
            yield Job(folder, shell)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def cause_of(summary, otherwise=None):
    """On a shared machine, other people's work may truly be in the way."""
    causes = [summary["verdict"]["cause"], *summary["verdict"]["other_causes"]]
    return next((cause for cause in causes if cause != "cpu-contention"), otherwise)


@pytest.fixture(scope="module")
def large_blocks(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slides") / "large.tiff", stained(512, 512), 3072)


@pytest.fixture(scope="module")
def started(tmp_path_factory, large_blocks):
    with running(tmp_path_factory.mktemp("job"), large_blocks) as job:
        yield job


@pytest.fixture
def job(started):
    yield started
    started.hang()


@pytest.mark.alone
@pytest.mark.parametrize(
    "flags",
    [["model"], ["transform"], ["transform", "inline"], ["post-process"], ["outside-loop"]],
    ids=" ".join,
)
def test_a_planted_fault_is_named(job, flags):
    job.behave(*flags)
    summary, _ = job.attach(1.8)
    assert (cause_of(summary, "model"), summary["alerts"]) == (flags[0], [])
    if flags == ["outside-loop"]:
        assert "stitch (job's.py:" in summary["verdict"]["evidence"][0]
        return
    largest = {"model": "model", "transform": "waiting", "post-process": "rest"}[flags[0]]
    assert summary["sampled"]["loop"][largest] > 0.7
    if flags[0] == "transform":
        assert summary["sampled"]["workers"]["reading"] == 0


@pytest.mark.alone
def test_a_loop_that_waits_for_a_busy_gpu_is_bound_by_its_model(job, monkeypatch):
    """The time after the model stands for a loop that spins in `.cpu()`."""
    job.behave("post-process")
    users = [SimpleNamespace(pid=job.loop.pid, usedGpuMemory=8)]
    driver = {
        **dict.fromkeys(("Count", "HandleByIndex", "HandleByUUID"), 1),
        **{"UUID": "GPU-1", "Name": "H100", "ComputeRunningProcesses": users},
        "UtilizationRates": SimpleNamespace(gpu=96),
        "MemoryInfo": SimpleNamespace(total=80, used=8),
    }
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, value in driver.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda *_, value=value: value)
    AttachedRecording(
        *plan_attach(job.shell.pid, Path("s.json"), duration=2.5, force=False)
    ).record()
    session = wsiprof.load("s.json")
    verdict, sampled = session.summary["verdict"], session.summary["sampled"]
    assert (session.run["machine"]["gpu"]["name"], verdict["cause"]) == ("H100", "model")
    assert sampled["gpu_utilisation"] == pytest.approx(0.96) and sampled["loop"]["model"] > 0.9
    assert "--apply autocast=fp16 --" in verdict["steps"][0]["command"]


@pytest.mark.alone
def test_a_job_that_has_set_a_cache_is_not_told_to(job):
    job.behave("read-amplification", "cache")
    summary, done = job.attach(4)
    assert summary["verdict"]["cause"] != "read-amplification" and "set_cache" not in done.stdout


@pytest.mark.alone
async def test_a_session_has_shares_and_ratios_and_nothing_that_was_not_counted(job, large_blocks):
    job.behave("read-amplification")
    summary, done = job.attach(5, job.workers[0].pid)
    verdict, [slide] = summary["verdict"], wsiprof.load("s.json").run["slides"]
    assert (verdict["cause"], summary["labels"]) == ("read-amplification", ["sampled"])
    assert (slide["path"], slide["read_size"]) == (str(large_blocks), 64)
    assert summary["read_amplification"] == pytest.approx((3072 / 64) ** 2)
    assert summary["sampled"]["workers"]["transform"] < summary["sampled"]["workers"]["reading"]
    assert sum(summary["sampled"]["loop"].values()) == pytest.approx(1)
    assert summary["tiles"] is summary["tiles_per_second"] is None
    assert not any(summary["stages"].values()) and verdict["predicted_tiles_per_second"] is None
    assert verdict["predicted_speedup"] > 10
    rerun = ["wsiprof", "run", "--apply", "openslide_cache=1GiB", "--", *job.loop.cmdline()]
    assert verdict["steps"][0]["command"] == f"cd {job.folder} && {shlex.join(rerun)}"
    assert verdict["steps"][0]["command"] in done.stdout
    schema = json.loads((ROOT / "docs" / "session.schema.json").read_text())
    jsonschema.validate(json.loads(Path("s.json").read_text()), schema)
    job.hang()

    shown = [done.stdout]
    async with ProfilerApp(Follower(Path("s.json"))).run_test(size=(160, 48)) as pilot:
        shown += [await Viewer(pilot, [0]).press(key) for key in "12345678e"]
    assert "READ AMPLIFICATION" in shown[1] and "Workers, sampled" in shown[1]
    for flags in ([], ["--redact", "--force"]):
        assert not run_cli("export", "s.json", "--format", "html", "--out", "a", *flags).returncode
        shown.append(re.sub(r"<[^>]*>", " ", Path("a").read_text()))
    assert job.folder.name not in shown[-1] and "job's" not in shown[-1]
    assert not re.findall(r"\b(?:nan|None|[\d.]+ tiles)\b", " ".join(shown))
    assert (
        "use --format html" in run_cli("export", "s.json", "--format", "csv", "--out", "b").stderr
    )
    assert "only attached to" in run_cli("compare", "s.json", "s.json").stdout

    reader = SessionReader(Path("s.json"))
    recorded = SimpleNamespace(run=reader.head.run, events=[*reader.read_all()])
    long = wsiprof.load(rolled_up(recorded, Path("long.json"), Budget(1, 1, 1, 1, 1))).summary
    assert (long["verdict"]["cause"], long["tiles"]) == ("read-amplification", None)


@pytest.mark.alone
def test_a_standstill_and_a_stopped_worker_are_alerts_and_new_workers_are_followed(job):
    job.behave("model")
    with job.attached() as process:
        job.behave("model")
        worker = job.workers[0]
        wait_for(lambda: worker.pid in events_of("s.json", ev.WorkersStarted)[-1].pids)
        (job.folder / "hang").touch()
        assert b"STALL: the job stands still" in next(x for x in process.stderr if b"STALL" in x)
        wait_for(lambda: events_of("s.json", ev.StackDump))
        (job.folder / "hang").unlink()
        wait_for(lambda: events_of("s.json", ev.Standstill)[-1].over)
        worker.suspend()
        wait_for(lambda: events_of("s.json", ev.SystemSample)[-1].stopped_pids)
        worker.resume()
    summary = wsiprof.load("s.json").summary
    hang, frozen = summary["alerts"]
    assert (summary["status"], frozen["cause"]) == ("complete", "worker-frozen")
    assert any("__getitem__" in stack["frames"][0] for stack in hang["stacks"])


def test_the_job_is_found_from_any_of_its_processes_and_outlives_whatever_ends_us(job):
    job.hang()
    loop, workers = job.loop, job.workers
    assert Family(job.shell.pid).loops() == {loop.pid: sorted(each.pid for each in workers)}
    found = [find_job(pid) for pid in (job.shell.pid, loop.pid, workers[1].pid)]
    assert [each.pid for each in found] == [job.shell.pid, loop.pid, loop.pid]
    assert [each.command for each in found] == [job.shell.args, loop.cmdline(), loop.cmdline()]
    assert {(each.workers, each.folder) for each in found} == {(2, str(job.folder))}
    assert re.search(rf"\n *{loop.pid} +[\d:]+ +2 +\S+ 'job", run_cli("attach").stdout)

    words = [*WSIPROF[1:], "attach", "--tui", "--out", "s.json"]
    with pexpect.spawn(WSIPROF[0], words, encoding="utf-8", dimensions=(30, 100)) as viewer:
        viewer.expect("q quits")
        viewer.sendline(str(loop.pid))
        viewer.expect(f"process {loop.pid}")
        ours = psutil.Process(viewer.pid).children(recursive=True)
        assert "TracerPid:\t0\n" in Path(f"/proc/{loop.pid}/status").read_text()
        viewer.kill(signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, ours)))
    assert {each.status() for each in (loop, *workers)} <= {"sleeping", "disk-sleep", "running"}
    assert not (job.folder / "signalled").exists()
    assert wsiprof.load("s.json").summary["status"] == "interrupted"


@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("setpriv"), reason="dropping a capability needs setpriv")
def test_with_ptrace_denied_it_gives_what_proc_knows_and_the_command_for_more(slide, tmp_path):
    unprivileged = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    if subprocess.run([*unprivileged, "true"], capture_output=True).returncode:
        unprivileged = []
    (folder := tmp_path / "job").mkdir()
    private = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"
    with running(folder, slide, private) as job:
        job.behave("transform")
        summary, done = job.attach(1.2, before=unprivileged)
    assert summary["sampled"]["loop"] == {
        "waiting": pytest.approx(0.75, abs=0.25),
        "model": None,
        "rest": None,
    }
    assert (cause_of(summary, "unknown"), summary["job"]) == ("unknown", None)
    assert summary["sampled"]["workers"]["reading"] is None and summary["cores_used"] > 0.5
    assert f"wsiprof attach {job.shell.pid}" in done.stderr
    assert summary["limits"]["stacks"].startswith("ptrace is denied")


def test_a_job_on_python_3_9_has_its_functions_named():
    code = ALLOW + "def segment():\n    print(flush=True), input()\nsegment()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([oldest_python(), "-c", code], **pipes) as job:
        job.stdout.readline()
        assert not run_cli("attach", job.pid, "--duration", 2, "--out", "s.json").returncode
    [part] = wsiprof.load("s.json").summary["job"]
    assert part["functions"][0]["function"] == "segment"


RANKS = """
import multiprocessing as mp, sys, time
def rank():
    with mp.get_context(sys.argv[1]).Pool(2): time.sleep(99)
if __name__ == "__main__":
    ranks = [mp.get_context("spawn").Process(target=rank) for _ in "ab"]
    [each.start() for each in ranks], time.sleep(99)
"""


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_a_launchers_ranks_are_lanes_and_attach_ends_with_the_job(start):
    Path("job.py").write_text(RANKS)
    with subprocess.Popen([sys.executable, "job.py", start], start_new_session=True) as launcher:
        try:
            family = Family(launcher.pid)
            wait_for(lambda: [*map(len, family.loops().values())] == [2, 2])
            assert find_job(max(family.loops().values())[0]).pid == launcher.pid
            command = [*WSIPROF, "attach", str(launcher.pid), "--out", "s.json"]
            attached = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            lanes = wait_for(lambda: events_of("s.json", ev.LaneStarted)[1:])
            assert (lanes[0].lane, lanes[0].pid) == (1, max(family.loops()))
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)
    assert attached.wait() == 0
    assert "the job ended" in wsiprof.load("s.json").summary["notices"]


def test_a_ranks_command_is_its_launchers_in_the_folder_where_that_began(tmp_path):
    Path("job.py").write_text("""
import os, subprocess, sys
os.chdir("/")
subprocess.run([sys.executable, "-c", "print(flush=True), input()"], env={"LOCAL_RANK": "0"})
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "job.py"], env={"PWD": tmp_path}, **pipes) as launcher:
        launcher.stdout.readline()
        [rank] = psutil.Process(launcher.pid).children()
        job = find_job(rank.pid)
    assert (job.pid, job.command, job.folder) == (rank.pid, launcher.args, str(tmp_path))


def test_bad_input_gets_one_line_and_no_session():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for arguments, words in (
            ([other.pid], "runs no Python"),
            ([2**22 + 1], "there is no process"),
            ([os.getpid(), "--duration", "0"], "--duration must be"),
        ):
            done = run_cli("attach", *arguments)
            assert (done.returncode, done.stderr.count("\n")) == (2, 1) and words in done.stderr
    assert not [*Path().glob("*.json")]
