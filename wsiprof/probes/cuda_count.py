"""How many GPUs CUDA will show an engine. NVML ignores CUDA_VISIBLE_DEVICES, and torch is slow."""

import ctypes
import subprocess
from contextlib import suppress

from wsiprof.system import children


def visible_gpus() -> int:
    """Asked in a process of its own, since the driver stays loaded in whoever asks."""
    with children.spawn(__name__, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        return int(process.communicate()[0] or 0)


if __name__ == "__main__":
    count = ctypes.c_int(0)
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    print(count.value)
