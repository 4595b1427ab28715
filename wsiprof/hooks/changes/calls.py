"""Notes the calls by which a dataset's item could come out otherwise in a worker."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# Any other may round by how torch divides a tensor among its threads, and a worker has one.
_EXACT = re.compile(
    r"_*[ir]?(get|getitem|setitem|len|iter|bool|int|float|index|format|repr|array|item|tolist|numpy"
    r"|size|dim|ndimension|numel|element_size|is_\w+|type|to|cpu|detach|clone|copy|contiguous"
    r"|(as_)?tensor|as_subclass|from_numpy|frombuffer|(new_)?(zeros|ones|empty|full)(_like)?|arange"
    r"|view|reshape|permute|transpose|movedim|(un)?squeeze|flatten|expand|repeat|unfold|narrow|flip"
    r"|rot90|stack|cat|unbind|split|chunk|pad|half|double|long|byte|bfloat16|fill|where"
    r"|add|sub|mul|div|truediv|neg|abs|clamp|clip|round|floor|ceil|a?min|a?max|any|all"
    r"|eq|ne|lt|le|gt|ge|and|or|invert|rand\w*|uniform|requires_grad)_*"
)
_WRITES = ("write", "writelines", "writerow", "writerows", "pwrite", "tofile", "commit")
_H5PY_WRITES = ("__setitem__", "write_direct", "resize", "create_dataset", "create_group")


class Calls:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.may_round = self.wrote = False

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as stack:
            if mode := getattr(self._torch.overrides, "TorchFunctionMode", None):
                stack.enter_context(self._torch_mode(mode))
            else:  # Before torch 1.13 they cannot be seen, so the worst is assumed.
                self.may_round = True
            stack.callback(sys.setprofile, None)
            sys.setprofile(self._note)
            yield

    def _torch_mode(self, mode: Any) -> Any:
        calls = self

        class Noting(mode):  # type: ignore[misc]
            def __torch_function__(
                self, call: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                calls.may_round |= not _EXACT.fullmatch(getattr(call, "__name__", ""))
                return call(*args, **(kwargs or {}))

        return Noting()

    def _note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and getattr(called, "__name__", "") in _WRITES:
            target = getattr(called, "__self__", None)
            is_printing = any(target is each for each in (sys.stdout, sys.stderr))
            is_printing |= "/logging/" in frame.f_code.co_filename  # Which flushes each record.
            self.wrote |= not (is_printing or isinstance(target, (io.BytesIO, io.StringIO)))
        elif event == "call" and frame.f_code.co_name in _H5PY_WRITES:
            self.wrote |= "/h5py/" in frame.f_code.co_filename
