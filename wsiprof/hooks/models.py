"""The outermost model's forward pass.

A call of a module from outside any other is a pass. Calls that a module's own method makes, as
`forward_features` does, are one pass together.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

from . import jobs
from .batches import arrays_in, count_images
from .guard import Hook, hide_frame
from .loop import LOOP
from .model_facts import compiling_test, describe, has_weights, identify, is_transform, owner_of
from .model_names import MODELS
from .passes import Pass, PassQueue

HOOK = Hook("the model")
_wrappers: list[CodeType] = []
#: What `--apply` has to run each outermost module with.
runners: list[Callable[..., Any]] = []


class _Watcher:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._queue = PassQueue(torch)
        self.restart()
        os.register_at_fork(after_in_child=self.restart)
        LOOP.reporters.append(lambda: HOOK.call(self._report) or 0)
        atexit.register(HOOK.call, self._finish)

    def restart(self) -> None:
        self._open: Pass | None = None
        self._opened_by = self._thread = 0
        self._weights_seen = False
        self._wholes: dict[int, weakref.ref[Any]] = {}

    def begin(self, called: Any, inputs: Any, caller: FrameType) -> bool | None:
        """Whether more calls may belong to this pass, or None if the call is no part of one."""
        torch = self._torch
        if jobs.in_loader() or LOOP.in_named_pass or is_transform(torch, called):
            return None
        is_part = owner_of(torch, caller) is not None
        if is_part and self._open and self._opened_by != id(called):
            return True
        self._close()
        weighted = is_part or has_weights(torch, called)
        tensor = next((a for a in arrays_in(inputs) if isinstance(a, torch.Tensor)), None)
        # Beside a real model, a module with no weights is a loss or a normalisation.
        if (self._weights_seen and not weighted) or not self._is_real(tensor):
            return None
        self._weights_seen |= weighted
        jobs.end_loose_reads()
        model = self._whole(called, caller) if is_part else called
        number, device = (
            MODELS.number(model, lambda: identify(torch, model)),
            self._device(called, tensor),
        )
        rows = int(tensor.shape[0]) if tensor is not None and tensor.ndim else None
        facts = LOOP.claim(number, count_images(inputs), rows)
        MODELS.announce(number, device, lambda: describe(torch, model, tensor, device))
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._open = Pass(torch, stream, facts)
        self._opened_by, self._thread = id(called), threading.get_ident()
        return is_part

    def _whole(self, part: Any, method: FrameType) -> Any:
        """The module whose method called `part`.

        It is looked up once, since reading a frame's locals keeps their tensors alive.
        """
        known = self._wholes.get(id(part))
        if known is None or (whole := known()) is None:
            whole = method.f_locals.get(next(iter(method.f_code.co_varnames), ""))
            whole = whole if isinstance(whole, self._torch.nn.Module) else part
            self._wholes[id(part)] = weakref.ref(whole)
        return whole

    def end(self, goes_on: bool, failed: bool) -> None:
        if self._open:
            if failed:
                self._open.facts["tiles"] = 0
            self._open.mark_end()
        if not goes_on:
            self._close()

    def _is_real(self, tensor: Any) -> bool:
        """Tracing, exporting and capturing a graph all call a model without running it."""
        torch = self._torch
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        compiler = getattr(torch, "compiler", None)
        if torch.jit.is_tracing() or getattr(compiler, "is_compiling", bool)():
            return False
        # Asking a symbolic size for its value would fix it in the exported program.
        return tensor is None or not (
            tensor.is_meta
            or type(tensor).__module__.startswith("torch._subclasses")
            or any(type(size) is not int for size in tensor.shape)
        )

    def _device(self, model: Any, tensor: Any) -> Any:
        if (tensor is None or not tensor.is_cuda) and isinstance(model, self._torch.nn.Module):
            tensor = next(model.parameters(), tensor)  # It may move its input itself.
        return self._torch.device("cpu") if tensor is None else tensor.device

    def _close(self) -> None:
        if ended := self._open:
            self._open = None
            self._queue.add(ended)

    def _report(self) -> int:
        if self._thread == threading.get_ident():
            if LOOP.in_module:  # One that fetches its own input is the pipeline, not the model.
                self._open, LOOP.in_module = None, False
            self._close()
        return self._queue.report() + bool(self._open)

    def _finish(self) -> None:
        self._close()
        self._queue.report_at_exit()


def install(torch: Any) -> None:
    watcher = _Watcher(torch)
    is_compiling = compiling_test(torch)

    def timed(original: Callable[..., Any], is_method: bool) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            outermost, goes_on, failed = not LOOP.in_module, None, False
            try:
                if outermost:
                    model, inputs = (args[0], args[1:]) if is_method else (original, args)
                    goes_on = HOOK.call(watcher.begin, model, (inputs, kwargs), sys._getframe(1))
                    LOOP.in_module = goes_on is not None
                    if runners and is_method and LOOP.in_module:
                        return runners[0](original, args, kwargs, goes_on)
                return original(*args, **kwargs)
            except BaseException as error:
                failed = True
                hide_frame(error)
                raise
            finally:
                if goes_on is not None:
                    LOOP.in_module = False
                    HOOK.call(watcher.end, goes_on, failed)

        if hasattr(call, "_torchdynamo_wrapper_id"):  # Or torch could not unwrap it again.
            call._torchdynamo_wrapper_id = id(call)
        _wrappers[:] = [cast(FunctionType, call).__code__]
        return call

    torch.nn.Module.__call__ = timed(torch.nn.Module.__call__, is_method=True)
    if compile_ := getattr(torch, "compile", None):

        @functools.wraps(compile_)
        def compile_and_time(model: Any = None, *args: Any, **kwargs: Any) -> Any:
            """Modules that a compiled function calls are compiled into it, and not seen."""
            compiled = compile_(model, *args, **kwargs)
            is_function = model is not None and hasattr(compiled, "__code__")
            return timed(compiled, is_method=False) if is_function else compiled

        torch.compile = compile_and_time


def hide_from_dynamo(dynamo: ModuleType) -> None:
    """Have torch.compile start at the model's own code, as it would without the wrapper."""
    for code in _wrappers:
        dynamo.eval_frame.skip_code(code)
