"""Choosing the torch device, and setting it up so that its numbers mean what they say."""

import os

import torch

from wsiprof.errors import InputError
from wsiprof.events.facts import Gpu
from wsiprof.system.cgroup import usable_cores


def why_no_cuda() -> str | None:
    if torch.cuda.is_available():
        return None
    return "torch sees no CUDA GPU" if torch.version.cuda else "this torch was built without CUDA"


def choose_device(name: str | None, local_rank: int | None = None) -> torch.device:
    """The ranks of one machine take its GPUs in turn, unless a number is given."""
    if name == "cpu" or (name is None and why_no_cuda()):
        return torch.device("cpu")
    if reason := why_no_cuda():
        raise InputError(f"cannot use --device {name}: {reason}; use --device cpu")
    count = torch.cuda.device_count()
    index = int((name or "").partition(":")[2] or (local_rank or 0) % count)
    if index >= count:
        raise InputError(f"there is no {name}; use --device cuda:N with N from 0 to {count - 1}")
    return torch.device("cuda", index)


def configure(device: torch.device, sharing: int = 1) -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if "OMP_NUM_THREADS" not in os.environ:
        # Torch counts the host's cores and knows nothing of quotas.
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores()) // sharing))
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe_gpu(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        name=properties.name,
        uuid=str(properties.uuid),
        memory_bytes=properties.total_memory,
        cuda=torch.version.cuda,
        cudnn=torch.backends.cudnn.version(),
    )
