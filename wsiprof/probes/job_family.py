"""Which processes of a running job run its loops, and which read for them.

It goes by /proc alone, so it holds where stacks cannot be read.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from wsiprof.errors import InputError

_PYTHON = re.compile(r"python|pt_(main_thread|data_worker|elastic)")
_LOADERS_WORKER = "pt_data_worker"  # Torch names its workers so, from version 2.3.
MODEL_LIBRARIES = re.compile(rb"libtorch|onnxruntime|libtensorflow|jaxlib|libnvinfer")
SLIDE_LIBRARIES = re.compile(rb"libopenslide|libcucim")
_STARTED_AS_COPY = re.compile(r"-c from multiprocessing\.|-m wsiprof\.engine\.")
_HELPERS = re.compile(
    r"resource_tracker import|compile_worker|^\S+ (-P )?(-m |\S*/)wsiprof( |\.record)"
)
_FORK_SERVER = "multiprocessing.forkserver"
_RESCAN_SECONDS = 5.0
_LIST = "leave out the pid to list the likely jobs"


@dataclass(frozen=True)
class _Python:
    """`parent` is the nearest Python above it. A `copy` was forked or spawned to work for that."""

    pid: int
    name: str
    parent: int | None
    copy: bool


@dataclass(frozen=True)
class Job:
    """`pid` is the process that its others descend from, and `command` would start it again."""

    pid: int
    command: list[str]
    folder: str | None
    seconds: float
    workers: int


@dataclass(frozen=True)
class Invocation:
    """How a Python was started, and when, in seconds since the epoch."""

    command: list[str]
    folder: str
    variables: dict[str, str]
    started: float


def invocation_of(pid: int) -> Invocation | None:
    """Of the Python that it works for, if it is a copy. None if it has ended, or is hidden."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while _is_copy(process) and (parent := process.parent()):
            process = parent
        if command := process.cmdline():
            return Invocation(command, process.cwd(), process.environ(), process.create_time())
    return None


def has_mapped(pid: int, libraries: re.Pattern[bytes]) -> bool:
    with suppress(OSError):
        return bool(libraries.search(Path(f"/proc/{pid}/maps").read_bytes()))
    return False


def _is_python(process: psutil.Process) -> bool:
    names = [process.name(), *process.cmdline()[:1]]
    with suppress(psutil.AccessDenied):
        names.append(process.exe())
    return any(_PYTHON.match(PurePath(name).name) for name in names)


def _is_copy(process: psutil.Process) -> bool:
    parent, words = process.parent(), process.cmdline()
    if parent is None or not _is_python(parent):
        return False
    is_worker = process.name() == _LOADERS_WORKER or _STARTED_AS_COPY.search(" ".join(words))
    return bool(is_worker) or words == parent.cmdline()


def _is_helper(process: psutil.Process) -> bool:
    words, parent = process.cmdline(), process.parent()
    if _FORK_SERVER in " ".join(words):  # Its workers have its command line.
        return parent is None or parent.cmdline() != words
    return bool(_HELPERS.search(" ".join(words)))


class Family:
    """A process and its descendants."""

    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self._known_loops: set[int] = set()
        self._with_models: set[int] = set()
        self._pids: list[int] = []
        self._due = 0.0
        self._loops: dict[int, list[int]] = {}

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return self._root.is_running() and self._root.status() != psutil.STATUS_ZOMBIE
        return False

    def note_loop(self, pid: int) -> None:
        """Its stacks have shown that it runs one, whatever it looks like."""
        if pid not in self._known_loops:
            self._known_loops.add(pid)
            self._due = 0

    def loops(self) -> dict[int, list[int]]:
        """Each loop's process, with its workers."""
        # A scan reads every process of the machine, so it waits for one to come or go.
        if (pids := psutil.pids()) != self._pids or time.monotonic() > self._due:
            self._pids, self._due = pids, time.monotonic() + _RESCAN_SECONDS
            self._loops = self._sort(self.pythons())
        return self._loops

    def pythons(self) -> dict[int, _Python]:
        """Each comes after its parent."""
        found: dict[int, _Python] = {}
        nearest: dict[int, int | None] = {}
        members = []
        with suppress(psutil.Error):
            members = [self._root, *self._root.children(recursive=True)]
        for process in members:
            with suppress(psutil.Error):
                parent = nearest[process.pid] = nearest.get(process.ppid())
                is_running = process.pid != os.getpid() and process.cmdline()
                if is_running and _is_python(process) and not _is_helper(process):
                    copy = parent is not None and _is_copy(process)
                    found[process.pid] = _Python(process.pid, process.name(), parent, copy)
                    nearest[process.pid] = process.pid
        return found

    def _sort(self, pythons: dict[int, _Python]) -> dict[int, list[int]]:
        self._known_loops &= pythons.keys()
        self._known_loops |= {
            p.parent for p in pythons.values() if p.name == _LOADERS_WORKER and p.parent
        }
        self._with_models = {
            pid
            for pid, each in pythons.items()
            if not each.copy and (pid in self._with_models or has_mapped(pid, MODEL_LIBRARIES))
        }
        with_copies = {each.parent for each in pythons.values() if each.copy and each.parent}
        likely = self._known_loops | self._with_models | with_copies
        likely = likely or {pid for pid, each in pythons.items() if each.parent is None}
        launchers = {pythons[pid].parent for pid in likely} - self._known_loops
        loops = {}
        for pid in sorted(likely - launchers):
            below = [p for p in pythons.values() if p.parent == pid and p.pid not in likely]
            named = [each for each in below if each.name == _LOADERS_WORKER]
            loops[pid] = sorted(each.pid for each in named or below)
        return loops


def find_job(pid: int) -> Job:
    """The job that this shell, launcher, loop or worker is part of. Raises `InputError`."""
    if pid < 1:
        raise InputError(f"{pid} is no process's id; {_LIST}")
    try:
        process = psutil.Process(pid)
        while _is_copy(process) and (parent := process.parent()):
            process = parent
        family = Family(process.pid)
        if not (pythons := family.pythons()):
            raise InputError(f"process {pid} runs no Python, nor do its children; {_LIST}")
        loops = family.loops()
        first = min(loops, default=next(iter(pythons)))
        while first in pythons and (above := pythons[first].parent):
            first = above
        started = _starter(process, psutil.Process(first))
        seconds, workers = time.time() - started.create_time(), sum(map(len, loops.values()))
        return Job(process.pid, started.cmdline(), _first_folder(started), seconds, workers)
    except (psutil.NoSuchProcess, OverflowError):
        raise InputError(f"there is no process {pid} here; {_LIST}") from None
    except psutil.AccessDenied:
        raise InputError(
            f"process {pid} is hidden from you; attach as its user, or with sudo"
        ) from None


def _starter(root: psutil.Process, python: psutil.Process) -> psutil.Process:
    """The process whose command would start the job again, given the job's outermost Python."""
    is_script = root.cmdline()[1:] and not root.cmdline()[-1].startswith("-")
    if is_script and not _is_python(root):
        return root
    with suppress(psutil.AccessDenied):  # A rank cannot run without its launcher.
        while "LOCAL_RANK" in python.environ() and (above := python.parent()) and _is_python(above):
            python = above
    return python


def _first_folder(process: psutil.Process) -> str | None:
    """It may have moved since it started, and the shell's note of where that was may be stale."""
    with suppress(psutil.AccessDenied):
        folders = filter(None, (process.cwd(), process.environ().get("PWD")))
        words = [word for word in process.cmdline() if word.endswith((".py", ".sh"))]
        return max(
            folders,
            key=lambda f: sum(os.path.lexists(Path(f, word)) for word in words),
            default=None,
        )
    return None


def likely_jobs() -> list[Job]:
    """This user's Pythons that have loaded a model's or a slide's library. Root has everyone's."""
    found: dict[int, psutil.Process] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_own = os.geteuid() in (0, process.uids().real) and process.pid != os.getpid()
            if is_own and _is_python(process) and not (_is_copy(process) or _is_helper(process)):
                pid = process.pid
                if has_mapped(pid, MODEL_LIBRARIES) or has_mapped(pid, SLIDE_LIBRARIES):
                    found[pid] = process
    jobs = []
    for pid, process in found.items():
        with suppress(psutil.Error, InputError):
            if process.ppid() not in found:  # Or its launcher stands for it.
                jobs.append(find_job(pid))
    return sorted(jobs, key=lambda job: (not job.workers, job.seconds))
