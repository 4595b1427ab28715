"""What a stack says that its thread is doing, going by the libraries in it."""

import re
from functools import lru_cache
from pathlib import PurePath
from typing import Literal, NamedTuple

from wsiprof.events.command import Place
from wsiprof.probes.own_frames import WAITS
from wsiprof.probes.py_spy_traces import Stack
from wsiprof.record.attach.code import Code

Work = Literal["reading", "transform", "collate", "idle"]
TORCH_DATA = "/torch/utils/data/"
_LOADER = re.compile(r"/torch/utils/data/dataloader\.py$|/engine/api/read_tiles\.py$")
_FETCH = "/torch/utils/data/_utils/fetch.py"
_MODULE = "/torch/nn/modules/module.py"
_MODEL_METHODS = re.compile(
    r"/(timm|transformers)/models/.* forward\w*$|/torch/_dynamo/eval_frame\.py "
    r"|/onnxruntime/capi/\w+\.py run\w*$"
)
_TRANSFORMS = re.compile(r"/torchvision/transforms/|/kornia/")
_READERS = re.compile(
    r"/(openslide|tiffslide|cucim|tifffile|zarr|pyvips|h5py)/|/(PIL)/ImageFile\.py$"
    r"|/(engine)/(?:readers/|slides/|api/served_regions)"
)
_READER_NAMES = {"PIL": "Pillow", "engine": "blocks"}
_OUR_WORKER = "/engine/loading/"
_CACHED = 8192


class Sign(NamedTuple):
    """`depth` is the number of frames above the one that shows it."""

    of: Literal["imports", "loader", "model"]
    depth: int


def bare_name(place: Place) -> str:
    """From Python 3.11 on, a function's name has its class's in front."""
    return place[0].rpartition(".")[2]


def after_fork(stack: Stack) -> Stack:
    """A forked process has its parent's frames above its own."""
    starts = (n for n, place in enumerate(stack) if place[1].endswith("/popen_fork.py"))
    depth = max(
        (n for n in starts if n + 1 < len(stack) and bare_name(stack[n + 1]) == "_bootstrap"),
        default=-1,
    )
    return stack[depth + 1 :]


@lru_cache(_CACHED)
def sign_in(stack: Stack) -> Sign | None:
    """The outermost, since a dataset may run a model and a model may import."""
    for depth, place in enumerate(stack):
        if place[1].startswith("<frozen importlib"):
            return Sign("imports", depth)
        if _LOADER.search(place[1]) or place[1].endswith(_FETCH):
            return Sign("loader", depth)
        if place[1].endswith(_MODULE) and bare_name(place).endswith("_call_impl"):
            called = (file for _, file, _ in stack[depth:] if not file.endswith(_MODULE))
            return None if _TRANSFORMS.search(next(called, "")) else Sign("model", depth)
        if _MODEL_METHODS.search(f"{place[1]} {bare_name(place)}"):
            return Sign("model", depth)
    return None


def model_name(stack: Stack) -> str | None:
    """Its class, where the stack has that, or else the file of its code."""
    sign = sign_in(stack)
    inside = stack[sign.depth :] if sign and sign.of == "model" else ()
    place = next((each for each in inside if bare_name(each).startswith(("forward", "run"))), None)
    return place and (place[0].split(".")[-2:-1] or [PurePath(place[1]).stem])[0]


def reader_in(stack: Stack, code: Code) -> str | None:
    """The library that it is reading with."""
    if match := next(filter(None, (_READERS.search(file) for _, file, _ in stack)), None):
        name = next(filter(None, match.groups()))
        return _READER_NAMES.get(name, name)
    # cuCIM has no Python of its own, so only the line that calls it shows.
    return "native" if stack and ".read_region(" in code.line(stack[-1]) else None


def is_waiting(stack: Stack) -> bool:
    return not stack or bool(WAITS.search(stack[-1][1]))


def work_in(stack: Stack, code: Code) -> Work:
    """Of a worker, or of a loop that reads for itself."""
    if reader_in(stack, code):
        return "reading"
    if fetch := next((place for place in stack if place[1].endswith(_FETCH)), None):
        return "collate" if "collate_fn" in code.line(fetch) else "transform"
    is_between_jobs = any(TORCH_DATA in file or _OUR_WORKER in file for _, file, _ in stack)
    return "idle" if is_between_jobs or is_waiting(stack) else "transform"
