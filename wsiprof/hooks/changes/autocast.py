"""Running the job's models under autocast, with their outputs in the types that they had."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import models
from ..batches import arrays_in
from ..loop import LOOP
from ..model_facts import autocast_type, has_weights
from ..model_names import MODELS
from . import request

HOOK = request.Change("autocast")
_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_PLAIN = (bool, int, float, str, type(None))
Run = Callable[..., Any]


def install(torch: Any) -> None:
    if precision := request.asked("autocast"):
        models.runners.append(_Autocast(torch, precision).run)


class _Tried(NamedTuple):
    """`on` is the kind of device, and whether a loader gave the batch. A warm-up proves little."""

    on: tuple[str, bool]
    passed: bool = False
    was_finite: bool = False


class _Autocast:
    def __init__(self, torch: Any, precision: str) -> None:
        self._torch, self._precision = torch, precision
        self._half = getattr(torch, _TYPES[precision])
        self._tried: weakref.WeakKeyDictionary[Any, _Tried] = weakref.WeakKeyDictionary()

    def run(self, call: Run, args: tuple[Any, ...], kwargs: dict[str, Any], is_part: bool) -> Any:
        """`args` begins with the model, or with a part of it that one of its methods calls."""
        way = HOOK.call(self._choose, args, kwargs)
        if way == "both":
            return self._try(call, args, kwargs, is_part)
        if way != "half":
            return call(*args, **kwargs)
        tried, failure = self._tried[args[0]], None
        try:
            outputs = self._in_half(tried.on[0], call, args, kwargs)
            if not tried.was_finite or self._is_finite(outputs):
                return outputs
        except Exception as error:
            failure = error
        outputs = call(*args, **kwargs)  # If this fails too, the fault is the job's own.
        if failure:
            HOOK.fail(failure)
            MODELS.set_precision("fp32")
        else:
            request.declined("autocast", "batches that overflowed were run again in fp32")
        return outputs

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        model, torch = args[0], self._torch
        if not has_weights(torch, model):
            return None
        tensor: Any = next(arrays_in((args[1:], kwargs)), None)
        if refusal := self._refusal(model, tensor):
            request.declined("autocast", refusal)
            return None
        on = next(model.parameters(), tensor).device.type, LOOP.fed
        if (tried := self._tried.get(model)) and tried.on[0] == on[0] and tried.on[1] >= on[1]:
            return "half" if tried.passed else None
        self._tried[model] = _Tried(on)
        return "both"

    def _refusal(self, model: Any, tensor: Any) -> str | None:
        """The trial runs the model twice, which must leave no mark."""
        torch, parts = self._torch, list(model.modules())
        weights = next(model.parameters(), tensor)
        if not isinstance(tensor, torch.Tensor):
            return "the model is given no tensor"
        if weights.dtype != torch.float32 or autocast_type(torch, weights.device.type):
            return "the model does not run in fp32"
        if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
            return "the model has hooks, which would be given other types"
        learns = weights.requires_grad and torch.is_grad_enabled()
        if any(
            p.training and (learns or getattr(p, "p", 0) or hasattr(p, "running_mean"))
            for p in parts
        ):
            return "the model is in training mode"
        return None

    def _try(self, call: Run, args: tuple[Any, ...], kwargs: dict[str, Any], is_part: bool) -> Any:
        """The first batch is run both ways."""
        copies = HOOK.call(self._map, self._torch.clone, (args[1:], kwargs))
        expected = call(*args, **kwargs)
        outputs = HOOK.call(self._compare, call, args[0], copies, expected, is_part)
        return outputs[0] if outputs else expected

    def _compare(
        self, call: Run, model: Any, given: Any, expected: Any, is_part: bool
    ) -> tuple[Any] | None:
        torch, flatten = self._torch, self._torch.utils._pytree.tree_flatten
        on = self._tried[model].on
        outputs = self._in_half(on[0], call, (model, *given[0]), given[1])
        pairs = list(zip(flatten(outputs)[0], flatten(expected)[0]))
        tensors = [pair for pair in pairs if isinstance(pair[0], torch.Tensor)]
        floats = [(a.detach(), b.detach()) for a, b in tensors if a.is_floating_point()]
        is_kept = all(isinstance(a, (torch.Tensor, *_PLAIN)) for a, _ in pairs)
        if not (floats and is_kept) or any(a.dtype != b.dtype for a, b in tensors):
            request.declined("autocast", "the model's outputs cannot be given their own types")
            return None
        if not all(torch.equal(a.isfinite(), b.isfinite()) for a, b in floats):
            request.declined("autocast", f"the model overflows in {self._precision}")
            return None
        self._tried[model] = _Tried(on, True, self._is_finite(outputs))
        MODELS.set_precision(self._precision)
        if is_part:  # The parts' errors add up, and the method's own result is never seen.
            note = "its error is not measured, as the script calls a method and not the model"
            request.applied("autocast", self._precision, note)
        else:
            cosine = min(self._least_cosine(*pair) for pair in floats)
            request.applied("autocast", self._precision, least_cosine=cosine)
        return (outputs,)

    def _is_finite(self, outputs: Any) -> bool:
        leaves = self._torch.utils._pytree.tree_flatten(outputs)[0]
        return all(each.isfinite().all() for each in leaves if isinstance(each, self._torch.Tensor))

    def _least_cosine(self, ours: Any, theirs: Any) -> float:
        """Of any tile's output."""
        ours, theirs = (
            self._torch.atleast_2d(each).flatten(1).nan_to_num(0, 0, 0) for each in (ours, theirs)
        )
        cosines = self._torch.nn.functional.cosine_similarity(ours, theirs, eps=1e-30)
        return min([1.0, *cosines[(ours != theirs).any(dim=1)].tolist()])

    def _in_half(self, device: str, call: Run, args: Any, kwargs: Any) -> Any:
        with self._torch.autocast(device, dtype=self._half):
            outputs = call(*args, **kwargs)
        return self._map(lambda each: each.float() if each.dtype == self._half else each, outputs)

    def _map(self, change: Run, value: Any) -> Any:
        """The same structure, with each of its tensors changed."""
        tensor = self._torch.Tensor
        return self._torch.utils._pytree.tree_map(
            lambda each: change(each) if isinstance(each, tensor) else each, value
        )
