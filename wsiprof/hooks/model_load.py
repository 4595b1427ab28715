"""The time that goes to building a model, reading its weights and moving it to its device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from . import channel, jobs
from .guard import Hook
from .loop import LOOP, call_site
from .model_facts import compiling_test

HOOK = Hook("loading the model")
# Between two such calls a constructor fills its weights, which no hook sees.
_MAX_GAP_NS = 500_000_000
_REPORT_EVERY_NS = 20_000_000
_MAX_SITES = 100_000


class _Loading:
    def __init__(self) -> None:
        self._spans = dict.fromkeys(("model_load", "model_reload"), (0, 0))
        self._passes = 0
        self._passes_at: dict[int, int] = {}

    def begin(self, *_: object) -> tuple[str, int] | None:
        """Loading again from the same line, after a model has run, grows with a cohort."""
        if jobs.in_loader() or len(self._passes_at) > _MAX_SITES:
            return None
        is_first = self._passes_at.setdefault(call_site(), LOOP.passes) == LOOP.passes
        return "model_load" if is_first else "model_reload", channel.now()

    def end(self, token: tuple[str, int], *_: object) -> None:
        (name, began), ended = token, channel.now()
        start, last = self._spans[name]
        # Some scripts move their model to its device before every pass.
        follows = began - last < _MAX_GAP_NS and self._passes == LOOP.passes
        start, self._passes = min(began, start) if follows else began, LOOP.passes
        if ended - start >= _REPORT_EVERY_NS:
            channel.send("part", t=ended, start=start, name=name)
            start = ended
        self._spans[name] = start, ended

    def end_if_weights(self, token: tuple[str, int], result: Any, _: object) -> None:
        """Features are saved in the same kinds of file."""
        if _holds_weights(result):
            self.end(token)


_loading = _Loading()


def _holds_weights(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, Mapping):
        return hasattr(type(value), "state_dict")
    if any(isinstance(name, str) and name.endswith("weight") for name in value):
        return True
    return depth < 2 and any(_holds_weights(each, depth + 1) for each in value.values())


def _time(owner: Any, *names: str, end: Callable[..., None] = _loading.end) -> None:
    for name in names:
        HOOK.patch(owner, name, _loading.begin, end)


def install_torch(torch: Any) -> None:
    for name in ("register_parameter", "load_state_dict", "to", "cuda", "half"):
        HOOK.patch(torch.nn.Module, name, _loading.begin, _loading.end, compiling_test(torch))
    _time(torch, "load", end=_loading.end_if_weights)
    _time(torch.jit, "load")
    _time(torch.hub, "load", "load_state_dict_from_url")


def install_timm(timm: Any) -> None:
    _time(timm, "create_model")
    timm.models.create_model = timm.create_model


def install_transformers(modeling: Any) -> None:
    model = modeling.PreTrainedModel
    timed = HOOK.wrap(model.from_pretrained.__func__, _loading.begin, _loading.end)
    model.from_pretrained = classmethod(timed)


def install_safetensors(safetensors: Any) -> None:
    _time(safetensors, "load_file", end=_loading.end_if_weights)


def install_onnxruntime(onnxruntime: Any) -> None:
    _time(onnxruntime.InferenceSession, "__init__")
