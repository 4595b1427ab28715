"""A model for `--model traced_model:build` that saves a kernel trace of the engine running it."""

import atexit
import os
import threading
import time

import numpy as np
import timm
import torch
from torch.profiler import ProfilerActivity, profile

TRACE_VARIABLE = "BENCHMARK_TRACE"
SPIN_VARIABLE = "BENCHMARK_SPIN"
_stopping = threading.Event()


def build() -> torch.nn.Module:
    model = timm.create_model("vit_small_patch16_224", num_classes=0)
    profiler = profile(activities=[ProfilerActivity.CUDA])
    profiler.start()
    atexit.register(_save, profiler)
    if os.environ.get(SPIN_VARIABLE):
        # Started by the first forward pass, or moving the model to the GPU would crawl too.
        spinner = threading.Thread(target=_spin, daemon=True)
        hook = model.register_forward_hook(lambda *_: (hook.remove(), spinner.start(), None)[-1])
    return model


def _spin() -> None:
    while not _stopping.is_set():
        pass


def _save(profiler: profile) -> None:
    """Save each kernel's start and end, in nanoseconds of the monotonic clock."""
    _stopping.set()
    profiler.stop()
    kernels = [
        (event.start_ns(), event.end_ns())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
        and not event.name().startswith(("Memcpy", "Memset"))
    ]
    np.save(os.environ[TRACE_VARIABLE], np.array(kernels) - time.time_ns() + time.monotonic_ns())
