"""Real faults, induced on a recording's own processes and files. The tests use them too.

A disturbance is a context manager that takes the session's path, for `harness.record`.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import wsiprof
from wsiprof.events import Batch, Event, WorkersStarted

HERE = Path(__file__).resolve().parent
_PATIENCE_SECONDS = 120

_BUSY_LOOP = "import os, sys; os.sched_setaffinity(0, {int(sys.argv[1])})\nwhile True: pass"

# Pages that were read twice count as the working set, so reading them back is a memory stall.
_EVICT = """
import mmap, os, sys, time
POPULATE_READ, PAGEOUT = 22, 21
fd = os.open(sys.argv[1], os.O_RDONLY)
os.fsync(fd)
pages = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
for _ in range(2):
    os.pread(fd, len(pages), 0)
while True:
    pages.madvise(POPULATE_READ)
    pages.madvise(PAGEOUT)
    time.sleep(float(sys.argv[2]))
"""

_GPU_LOAD = """
import sys, time, torch
matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
print(flush=True)
sys.stdin.readline()
while True:
    began = time.monotonic()
    for _ in range(20):
        matrix @ matrix
    torch.cuda.synchronize()
    time.sleep((time.monotonic() - began) * (1 / float(sys.argv[1]) - 1))
"""


def wait_for_event(out: Path, kind: type[Event]) -> Event:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(wsiprof.InputError):
            if found := [e for e in wsiprof.load(out).events() if isinstance(e, kind)]:
                return found[-1]
        time.sleep(0.1)
    raise TimeoutError(f"{out} has no {kind.__name__}")


@contextmanager
def _running(code: str, *arguments: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _slowed(slide: Path, folder: Path, **settings: object) -> dict[str, str]:
    library = folder / "slow_storage.so"
    if not library.exists():
        source = HERE / "slow_storage.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    chosen = {f"SLOW_{name.upper()}": str(value) for name, value in settings.items()}
    return {"LD_PRELOAD": str(library), "SLOW_FILE": str(slide), **chosen}


def slow_storage(slide: Path, us_per_kib: int, folder: Path) -> dict[str, str]:
    """The environment in which reading this slide is slow. Needs a C compiler."""
    return _slowed(slide, folder, us_per_kib=us_per_kib)


def distant_storage(slide: Path, us_per_read: int, folder: Path) -> dict[str, str]:
    return _slowed(slide, folder, us_per_read=us_per_read)


def narrow_storage(slide: Path, mb_per_s: int, folder: Path) -> dict[str, str]:
    """All the readers together get this much."""
    (link := folder / "slow_link").write_bytes(bytes(8))
    return _slowed(slide, folder, mb_per_s=mb_per_s, link=link.resolve())


def busy_threads(count: int, model: str = "resnet18") -> dict[str, str]:
    """The environment for `--model planted_models:beside_busy_threads`."""
    path = os.pathsep.join([str(HERE), *sys.path])
    return {"PYTHONPATH": path, "PLANTED_THREADS": str(count), "PLANTED_MODEL": model}


@contextmanager
def busy_loops(per_core: int, out: Path) -> Iterator[None]:
    wait_for_event(out, WorkersStarted)
    cores: Sequence[int] = sorted(os.sched_getaffinity(0)) * per_core
    with ExitStack() as stack:
        for core in cores:
            stack.enter_context(_running(_BUSY_LOOP, core))
        yield


@contextmanager
def page_out(path: Path, pause: float, out: Path) -> Iterator[None]:
    """`path` must be on a disk: pages of tmpfs cannot be dropped."""
    wait_for_event(out, WorkersStarted)
    with _running(_EVICT, path, pause):
        yield


@contextmanager
def freeze_worker(seconds: float, out: Path) -> Iterator[None]:
    wait_for_event(out, Batch)
    pid = wait_for_event(out, WorkersStarted).pids[0]
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)
    yield


@contextmanager
def kill_worker(times: int, out: Path) -> Iterator[None]:
    wait_for_event(out, Batch)
    for _ in range(times):
        started = wait_for_event(out, WorkersStarted)
        os.kill(started.pids[-1], signal.SIGKILL)
        while wait_for_event(out, WorkersStarted) == started:
            time.sleep(0.1)
    yield


@contextmanager
def share_gpu(duty: float, out: Path) -> Iterator[None]:
    """Another process on the GPU, from the start. With a `duty` of 0 it only holds memory."""
    with _running(_GPU_LOAD, duty, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        if duty:
            process.stdin.close()
        yield
