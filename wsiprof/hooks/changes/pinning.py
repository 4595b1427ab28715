"""Getting a loader's pinned buffers ready while its workers make their first batches.

Pinning fresh memory takes about a second for each GiB, and the GPU's driver does nothing else
meanwhile. Torch would do it when the batches are due, but it keeps the buffers that are freed.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

_ready: dict[int, int] = {}


def prepare_buffers(torch: Any, iterator: Any, count: int, size: int) -> None:
    # Torch rounds their sizes up to a power of two.
    if _ready.get(kind := (size - 1).bit_length(), 0) >= count:
        return
    _ready[kind] = count
    arguments = torch, torch.cuda.current_device(), iterator._data_queue, count, size
    threading.Thread(target=_allocate, args=arguments, name="wsiprof-pinning").start()


def _allocate(torch: Any, device: int, arrived: Any, count: int, size: int) -> None:
    buffers: list[Any] = []
    with suppress(RuntimeError):  # The loader will meet the same shortage, and say so.
        torch.cuda.set_device(device)
        while len(buffers) < count and not arrived.unfinished_tasks:
            buffers.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
