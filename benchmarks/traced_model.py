"""A model for `--model traced_model:build` that saves a kernel trace of the engine running it."""

import atexit
import os
import threading

import numpy as np
import timm
import torch
from torch.profiler import ProfilerActivity, profile

from pipelines.common import kernel_times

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
    _stopping.set()
    profiler.stop()
    np.save(os.environ[TRACE_VARIABLE], kernel_times(profiler))
