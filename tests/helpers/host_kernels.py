"""The CUDA kernels, compiled for the host."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from wsiprof.engine import kernels
from wsiprof.engine.kernels.nvrtc import Kernel

#: Further flags for the compiler, with which the fuzzer turns its sanitizers on.
FLAGS = []


@cache
def host_library(source, **macros):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with tempfile.NamedTemporaryFile(suffix=".so") as built:
        flags = "-x", "c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off"
        flags += (f"-I{Path(kernels.__file__).parent}",)
        flags += tuple(f"-D{name}={value}" for name, value in macros.items())
        subprocess.run(["c++", *flags, *FLAGS, source, "-o", built.name], check=True)
        return ctypes.CDLL(built.name)


def host_kernel(source, name, **macros):
    """It is called as `nvrtc.Kernel` is."""
    function = getattr(host_library(source, **macros), name)

    def launch(_, *arguments, threads=None):
        function(*(ctypes.c_int64(a if isinstance(a, int) else a.data_ptr()) for a in arguments))

    return launch


def finder(device):
    """What finds a kernel that runs on this device."""
    return host_kernel if device == "cpu" else partial(Kernel, device=torch.device(device, 0))
