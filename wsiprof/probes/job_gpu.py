"""The GPU that a running job uses."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from wsiprof.events.facts import Gpu
from wsiprof.probes.job_usage import open_files
from wsiprof.probes.nvml import Nvml

_DEVICE_FILE = re.compile(r"/dev/nvidia(\d+)")


def gpu_of(nvml: Nvml, pid: int) -> Gpu | None:
    """The one on which it has the most memory, since a rank often leaves a context on the first."""
    users = [(handle, _users(nvml, handle)) for handle in nvml.handles()]
    choices = [(memory[pid] + 1, handle) for handle, memory in users if pid in memory]
    # In a container NVML may give the host's pids. CUDA opens the card that it uses most often.
    if not any(Path(f"/proc/{each}").exists() for _, pids in users for each in pids):
        opened = Counter(int(m[1]) for m in map(_DEVICE_FILE.fullmatch, open_files(pid)) if m)
        choices += [
            (opened[nvml.call("GPU list", "nvmlDeviceGetMinorNumber", handle)], handle)
            for handle, pids in users
            if pids
        ]
    handle = max((c for c in choices if c[0]), key=lambda c: c[0], default=(0, None))[1]
    if handle is None or not (uuid := nvml.call("GPU list", "nvmlDeviceGetUUID", handle)):
        return None
    memory = nvml.call("GPU memory", "nvmlDeviceGetMemoryInfo", handle)
    name = nvml.call("GPU name", "nvmlDeviceGetName", handle) or "a GPU"
    return Gpu(
        name=name, uuid=uuid.removeprefix("GPU-"), memory_bytes=memory.total if memory else 0
    )


def _users(nvml: Nvml, handle: Any) -> dict[int, int]:
    running = nvml.call("GPU processes", "nvmlDeviceGetComputeRunningProcesses", handle)
    return {process.pid: process.usedGpuMemory or 0 for process in running or ()}


def has_hidden_gpu(nvml: Nvml, pid: int) -> bool:
    """Whether it has opened a GPU, though NVML shows us none."""
    return not nvml.handles() and any(map(_DEVICE_FILE.fullmatch, open_files(pid)))
