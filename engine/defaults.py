"""Settings that are chosen from the machine when the user gives none."""

from wsiprof.cgroup import usable_cores

MAX_DEFAULT_WORKERS = 16
# One thread prepares a batch of blocks while the other's is being decoded.
GPU_DECODE_THREADS = 2
GPU_BATCH_SIZE = 256
CPU_BATCH_SIZE = 16
SAMPLED_BATCHES = 16


def default_workers(model_device: str, sharing: int = 1) -> int:
    """Reader processes for a model on "cuda" or "cpu", or for "none". Engines share the cores."""
    cores = usable_cores() // sharing
    # A GPU's loop needs one core. A model on the CPU needs nearly all of them, and few tiles.
    share = {"none": cores, "cuda": cores - 1, "cpu": cores // 4}[model_device]
    return max(1, min(MAX_DEFAULT_WORKERS, share))


def default_batch_size(model_device: str) -> int:
    return CPU_BATCH_SIZE if model_device == "cpu" else GPU_BATCH_SIZE
