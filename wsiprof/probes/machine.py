"""The machine and the software that a run is on."""

import os
import platform
import shutil
import socket
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from wsiprof.events.facts import Machine
from wsiprof.system import cgroup

LIBRARIES = (
    *("torch", "timm", "numpy", "openslide-python", "openslide-bin"),
    *("tifffile", "imagecodecs", "simplejpeg", "pillow", "h5py", "nvidia-ml-py", "py-spy"),
)
_PACKAGE = Path(__file__).parent.parent


def describe_machine(proc: Path = cgroup.PROC_SELF) -> Machine:
    """With the limits of the process that has this folder in /proc."""
    return Machine(
        host=socket.gethostname(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=_cpu_model(),
        host_cores=os.cpu_count(),
        usable_cores=cgroup.usable_cores(proc),
        cpu_quota=cgroup.cpu_quota(proc),
        memory_bytes=psutil.virtual_memory().total,
        libraries={"python": platform.python_version()} | {n: _version(n) for n in LIBRARIES},
        physical_cores=_physical_cores(proc),
        own_cgroup=cgroup.is_own(proc),
        shm_free_bytes=_shm_free_bytes(),
    )


def own_commit() -> str | None:
    """The commit of a checkout, or the one stamped into a build."""
    with suppress(OSError, subprocess.SubprocessError):
        if (_PACKAGE / "COMMIT").exists():
            return (_PACKAGE / "COMMIT").read_text().strip() or None
        if (_PACKAGE.parent / ".git").exists():
            describe = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
            done = subprocess.run(describe, cwd=_PACKAGE, capture_output=True, text=True, timeout=5)
            return done.stdout.strip() or None
    return None


def _cpu_model() -> str | None:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None


def _physical_cores(proc: Path) -> int | None:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    with suppress(OSError):
        return len({Path(siblings.format(cpu)).read_text() for cpu in cgroup.allowed_cores(proc)})
    return None


def _shm_free_bytes() -> int | None:
    with suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
