"""Models for `--model planted_models:NAME` that misbehave as users' code can."""

import os
import threading

import timm
import torch


def spin() -> None:
    while True:
        pass


def beside_busy_threads() -> torch.nn.Module:
    model = timm.create_model(os.environ.get("PLANTED_MODEL", "resnet18"), num_classes=0)

    def start(*_: object) -> None:
        hook.remove()
        for _ in range(int(os.environ.get("PLANTED_THREADS", 1))):
            threading.Thread(target=spin, name="spinner", daemon=True).start()

    # Started by the first forward pass, or building the model would crawl too.
    hook = model.register_forward_hook(start)
    return model
