"""Faster ways to run the model on a full batch. Short batches, one a slide, run as they are."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from wsiprof.errors import InputError, first_line

Forward = Callable[[torch.Tensor], Any]

# A graph would hide that a smaller batch is launch-bound, and the remedy is a larger batch.
MIN_GRAPHED_BATCH = 64
# A graph keeps its own copy of the activations.
_MEMORY_MARGIN = 4


def compiled(model: Forward, inputs: torch.Tensor) -> Forward:
    """Compiled for this shape, now and not at the first batch."""
    try:
        forward = torch.compile(model, dynamic=False)
        forward(inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = first_line(getattr(error, "inner_exception", error))
        raise InputError(f"torch.compile failed: {reason}; drop --compile") from None
    return forward


def graphed(forward: Forward, inputs: torch.Tensor) -> Forward | None:
    """The same kernels as one CUDA graph, or None if that cannot be done or changes the result.

    It reads `inputs` where they lie, and its output is overwritten by its next call. The kernels
    are no faster, but launching them no longer takes a third of a core from the workers.
    """
    free, _ = torch.cuda.mem_get_info()
    if len(inputs) < MIN_GRAPHED_BATCH or _MEMORY_MARGIN * torch.cuda.memory_reserved() > free:
        return None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        # A model that waits for the GPU cannot be captured, and this finds that out harmlessly.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                expected = forward(inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = forward(inputs)
        graph.replay()
    except RuntimeError:
        torch.cuda.set_stream(stream)
        return None
    if not (isinstance(output, torch.Tensor) and torch.equal(output, expected)):
        return None

    def replay(batch: torch.Tensor) -> torch.Tensor:
        if batch.data_ptr() != inputs.data_ptr():
            inputs.copy_(batch)
        graph.replay()
        return output

    return replay
