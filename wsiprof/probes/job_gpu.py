"""The GPU that a running job uses."""

import re
from collections import Counter
from typing import Any

from wsiprof.events.facts import Gpu
from wsiprof.probes.job_usage import open_files
from wsiprof.probes.nvml import Nvml

_DEVICE_FILE = re.compile(r"/dev/nvidia(\d+)")


def gpu_of(nvml: Nvml, pid: int) -> Gpu | None:
    users = [(handle, _users(nvml, handle)) for handle in nvml.handles()]
    handle = next((handle for handle, pids in users if pid in pids), None)
    # In a container NVML may give the host's pids. CUDA opens the card that it uses most often.
    if handle is None and not any(_is_ours(each) for _, pids in users for each in pids):
        opened = Counter(int(m[1]) for m in map(_DEVICE_FILE.fullmatch, open_files(pid)) if m)
        counts = [
            (opened[nvml.call("GPU list", "nvmlDeviceGetMinorNumber", handle)], handle)
            for handle, pids in users
            if pids
        ]
        handle = max((c for c in counts if c[0]), key=lambda c: c[0], default=(0, None))[1]
    if handle is None or not (uuid := nvml.call("GPU list", "nvmlDeviceGetUUID", handle)):
        return None
    memory = nvml.call("GPU memory", "nvmlDeviceGetMemoryInfo", handle)
    name = nvml.call("GPU name", "nvmlDeviceGetName", handle) or "a GPU"
    return Gpu(
        name=name, uuid=uuid.removeprefix("GPU-"), memory_bytes=memory.total if memory else 0
    )


def _users(nvml: Nvml, handle: Any) -> list[int]:
    running = nvml.call("GPU processes", "nvmlDeviceGetComputeRunningProcesses", handle)
    return [process.pid for process in running or ()]


def _is_ours(pid: int) -> bool:
    """Whether NVML's pid is the same process to us."""
    return any(map(_DEVICE_FILE.fullmatch, open_files(pid)))
