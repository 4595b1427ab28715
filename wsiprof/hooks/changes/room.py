"""This process's share of the job's cores, memory and /dev/shm."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from .. import channel
from . import request


class Room(NamedTuple):
    cores: int
    memory: int
    shm: int


def measure() -> Room:
    loops = max(_loops_alive(), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    cores = min(len(os.sched_getaffinity(0)), max(1, request.CORES // loops))
    within_limit = request.MEMORY // loops - kib_field("/proc/self/status", "VmRSS")
    free = kib_field("/proc/meminfo", "MemAvailable") // loops
    shm = 0
    with suppress(OSError):
        status = os.statvfs("/dev/shm")
        shm = status.f_bavail * status.f_frsize // loops
    return Room(cores, max(0, min(free, within_limit)), shm)


def kib_field(path: str, name: str) -> int:
    """In bytes."""
    with open(path, "rb") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(name.encode()))


def claim_share() -> None:
    """Tell the command's other processes that this one runs loaders too."""
    with suppress(OSError):
        open(os.path.join(_folder(), str(os.getpid())), "a").close()


def _loops_alive() -> int:
    with suppress(OSError):
        pids = filter(str.isdigit, os.listdir(_folder()))
        return sum(os.path.exists(f"/proc/{pid}") for pid in pids)
    return 0


def _folder() -> str:
    return os.path.dirname(os.environ[channel.CHANNEL_VARIABLE])
