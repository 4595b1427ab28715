"""Building a file of kernels and launching them, with no compiler on the machine."""

import ctypes
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from numpy.typing import NDArray

from wsiprof.system.atomic import written_whole

_THREADS = 256


class KernelError(Exception):
    """Kernels cannot be built or launched here. The message says why."""


class Kernel:
    """`name` is a function in the `source` file, which is built with these `macros`."""

    def __init__(self, source: Path, name: str, device: torch.device, **macros: int) -> None:
        self._function, self._device = ctypes.c_void_p(), device
        module = _module(source, device, **macros)
        _call("cuModuleGetFunction", ctypes.byref(self._function), module, name.encode())

    def __call__(self, count: int, *arguments: int | torch.Tensor, threads: int = _THREADS) -> None:
        """Starts at least `count` threads on torch's current stream. Each argument has 64 bits."""
        values = [ctypes.c_int64(a if isinstance(a, int) else a.data_ptr()) for a in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        shape = (-(-count // threads), 1, 1, threads, 1, 1)
        if count:
            _call("cuLaunchKernel", self._function, *shape, 0, stream, pointers, None)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """From pinned memory, or the copy might wait for every kernel that is queued before it."""
    tensor = torch.from_numpy(array).contiguous()
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def build(source: Path, capability: Sequence[int], **macros: int) -> bytes:
    """Machine code for one kind of card, which is kept for later runs."""
    included = {*Path(__file__).parent.glob("*.h"), *source.parent.glob("*.h")}
    headers = {path.name: path.read_bytes() for path in sorted(included)}
    text = "".join(f"#define {name} {value}\n" for name, value in macros.items()).encode()
    text, target = text + source.read_bytes(), "sm_{}{}".format(*capability)
    digest = hashlib.sha256(repr((text, headers, target, torch.version.cuda)).encode())
    kept = (
        platformdirs.user_cache_path("wsiprof") / f"{source.stem}-{digest.hexdigest()[:24]}.cubin"
    )
    with suppress(OSError):
        return kept.read_bytes()
    code = _compile(source.name, text, headers, target)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(kept) as partial:
            partial.write_bytes(code)
    return code


def _compile(name: str, text: bytes, headers: dict[str, bytes], target: str) -> bytes:
    nvrtc = _library(f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}")
    program, texts = ctypes.c_void_p(), ctypes.c_char_p * len(headers)
    included = len(headers), texts(*headers.values()), texts(*map(str.encode, headers))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name.encode(), *included)

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{part}")(
            program, buffer := ctypes.create_string_buffer(size.value)
        )
        return buffer.raw

    try:
        options = (ctypes.c_char_p * 2)(f"--gpu-architecture={target}".encode(), b"--std=c++17")
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise KernelError(fetch("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def _module(source: Path, device: torch.device, **macros: int) -> ctypes.c_void_p:
    code, module = (
        build(source, torch.cuda.get_device_capability(device), **macros),
        ctypes.c_void_p(),
    )
    torch.cuda.synchronize(device)  # Which gives this thread torch's context.
    _call("cuModuleLoadData", ctypes.byref(module), code)
    return module


def _call(function: str, *arguments: Any) -> None:
    driver = _library("libcuda.so.1")
    if status := getattr(driver, function)(*arguments):
        driver.cuGetErrorString(status, ctypes.byref(words := ctypes.c_char_p()))
        raise KernelError(f"CUDA error: {(words.value or b'unknown').decode()}")


@cache
def _library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise KernelError(str(error)) from None
