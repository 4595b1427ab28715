"""What the sample pipelines share. They stand for users' scripts, and know nothing of wsiprof."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openslide
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("slide")
    arguments.add_argument("--model", default="resnet18", help="a timm name, or tiny")
    arguments.add_argument("--tiles", type=int, default=256)
    arguments.add_argument("--size", type=int, default=224)
    arguments.add_argument("--batch-size", type=int, default=16)
    arguments.add_argument("--workers", type=int, default=1)
    arguments.add_argument("--save", type=Path, help="keep the embeddings in this .npy file")
    arguments.add_argument("--on-request", action="store_true", help="a pass for each line read")
    return arguments


def build_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if name == "tiny":
        layers = (torch.nn.Conv2d(3, 8, 1, stride=32), torch.nn.Flatten())
        return torch.nn.Sequential(*layers).eval().to(DEVICE)
    import timm  # Slow, and the tiny model needs none of it.

    return timm.create_model(name, num_classes=0).eval().to(DEVICE)


def grid(path: str, size: int, count: int) -> np.ndarray:
    """Level-0 origins, row by row, of a square of tiles in the middle of the slide."""
    with openslide.OpenSlide(path) as slide:
        across, down = np.array(slide.dimensions) // size
    side = min(across, int(np.ceil(count**0.5)))
    rows, columns = np.divmod(np.arange(count), side)
    corner = (across - side) // 2, max(0, down - rows[-1]) // 2
    return np.stack([columns + corner[0], (rows + corner[1]) % down], axis=1) * size


def run(args: argparse.Namespace, extract: Callable[[], np.ndarray]) -> None:
    """Print each pass's tiles and seconds."""
    for _ in sys.stdin if args.on_request else range(1):
        began = time.perf_counter()
        features = extract()
        print(len(features), time.perf_counter() - began, flush=True)
    if args.save:
        np.save(args.save, features)


def kernel_times(profiler: torch.profiler.profile) -> np.ndarray:
    """Each kernel's start and end, in nanoseconds of the monotonic clock."""
    kernels = [
        (event.start_ns(), event.end_ns())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
        and not event.name().startswith(("Memcpy", "Memset"))
    ]
    return np.array(kernels) - time.time_ns() + time.monotonic_ns()
