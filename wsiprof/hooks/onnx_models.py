"""ONNX Runtime's sessions as models. A run waits for its result, so the host's clock times it."""

from __future__ import annotations

import os
from typing import Any

from . import channel, jobs
from .batches import arrays_in, count_images
from .guard import Hook
from .loop import LOOP
from .model_facts import library_versions
from .model_names import MODELS

HOOK = Hook("ONNX Runtime")
_PRECISIONS = {"float32": "fp32", "float16": "fp16"}
_BYTES_A_PARAMETER = 4


def install(onnxruntime: Any) -> None:
    for name in ("run", "run_with_iobinding", "run_with_ort_values"):
        HOOK.patch(onnxruntime.InferenceSession, name, _begin, _end)


def _identify(session: Any) -> tuple[str, int | None]:
    """It does not say how many parameters it has, so they are estimated from its size."""
    if path := session._model_path:
        size = os.path.getsize(path) if os.path.exists(path) else 0
        return os.path.basename(os.fsdecode(path)), size // _BYTES_A_PARAMETER or None
    return "ONNX model", len(session._model_bytes or b"") // _BYTES_A_PARAMETER or None


def _describe(session: Any, array: Any) -> dict[str, Any]:
    on_gpu = session.get_providers()[0].startswith(("CUDA", "Tensorrt"))
    return {
        "device": "cuda" if on_gpu else "cpu",
        "precision": _PRECISIONS.get(str(getattr(array, "dtype", None))),
        "libraries": library_versions(),
    }


def _begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    if jobs.in_loader() or LOOP.in_pass:
        return None
    jobs.end_loose_reads()
    session, given = args[0], (*args[1:], *kwargs.values())
    inputs = [each for each in given if isinstance(each, dict)]
    arrays = [array for array in arrays_in(inputs) if not callable(array.shape)]
    rows = int(arrays[0].shape[0]) if arrays and len(arrays[0].shape) else None
    number = MODELS.number(session, lambda: _identify(session))
    facts = LOOP.claim(number, count_images(arrays[:1]) if arrays else None, rows)
    MODELS.announce(number, None, lambda: _describe(session, next(iter(arrays), None)))
    return facts | {"start": channel.now()}


def _end(facts: dict[str, Any], _: object, error: BaseException | None) -> None:
    channel.send("pass", t=channel.now(), **(facts | {"tiles": 0} if error else facts))
