"""Telling a model from other modules, and describing it."""

from __future__ import annotations

import inspect
import sys
from types import CodeType, FrameType
from typing import Any

_TRANSFORMS = ("torchvision.transforms", "kornia.", "timm.data.")
_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
_LIBRARIES = ("torch", "timm", "numpy", "openslide", "tiffslide", "cucim", "onnxruntime")
_owners: dict[CodeType, type | None] = {}


def compiling_test(torch: Any) -> Any:
    """torch.compile reads this function as true, and so never sees the rest of a wrapper."""
    compiler = getattr(torch, "compiler", None)
    return getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling


def is_transform(torch: Any, module: Any) -> bool:
    if type(module) is torch.nn.Sequential:
        return all(is_transform(torch, child) for child in module)
    return type(module).__module__.startswith(_TRANSFORMS)


def has_weights(torch: Any, model: Any) -> bool:
    """Compiled functions and scripted modules hide theirs, and are taken to have some."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return True
    return next(model.parameters(), None) is not None


def owner_of(torch: Any, frame: FrameType) -> type | None:
    """The module class whose method this frame runs.

    It is found by its code, since reading a frame's locals would keep their tensors alive.
    """
    code = frame.f_code
    if code not in _owners:
        classes = [each for each in list(frame.f_globals.values()) if type(each) is type]
        modules = [each for each in classes if issubclass(each, torch.nn.Module)]
        _owners[code] = next((each for each in modules if _defines(each, code)), None)
    return _owners[code]


def _defines(owner: type, code: CodeType) -> bool:
    method = vars(owner).get(code.co_name)
    return inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None) is code


def identify(torch: Any, model: Any) -> tuple[str, int | None]:
    """Its name, and its number of parameters unless it hides them."""
    named = getattr(model, "_orig_mod", model)  # torch.compile keeps the model there.
    name = getattr(named, "original_name", None) or getattr(named, "__name__", type(named).__name__)
    count = sum(weights.numel() for weights in _parameters(torch, model))
    return str(name), count or (None if has_weights(torch, model) else 0)


def _parameters(torch: Any, model: Any) -> list[Any]:
    """A lazy module's have no size until it has run."""
    found = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return [weights for weights in found if not torch.nn.parameter.is_lazy(weights)]


def library_versions() -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    known = {name: str(version) for name, version in versions.items() if version}
    return {"python": sys.version.split()[0], **known}


def autocast_type(torch: Any, device: str) -> Any:
    """The type that autocast is set to on this kind of device, if it is on."""
    if device not in ("cpu", "cuda"):
        return None
    if hasattr(torch, "get_autocast_dtype"):  # From torch 2.4.
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def describe(torch: Any, model: Any, tensor: Any, device: Any) -> dict[str, Any]:
    dtype = tensor.dtype if tensor is not None else None
    if isinstance(model, torch.nn.Module):
        dtype = next((parameter.dtype for parameter in model.parameters()), dtype)
    dtype = autocast_type(torch, device.type) or dtype
    gpu = None
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        gpu = {"name": card.name, "memory_bytes": card.total_memory, "cuda": torch.version.cuda}
        gpu["uuid"] = str(getattr(card, "uuid", "unknown"))
    sizes = [(weights.numel(), weights.ndim == 2) for weights in _parameters(torch, model)]
    dense = sum(size for size, is_matrix in sizes if is_matrix)
    return {
        "device": str(device),
        "precision": _PRECISIONS.get(str(dtype)),
        "tile_size": int(tensor.shape[-1]) if tensor is not None and tensor.ndim >= 3 else None,
        "threads": torch.get_num_threads(),
        "dense_share": dense / max(1, sum(size for size, _ in sizes)) if sizes else None,
        "tf32": _uses_tf32(torch) if gpu else None,
        "gpu": gpu,
        "libraries": library_versions(),
    }


def _uses_tf32(torch: Any) -> bool:
    """For products of matrices. Newer torch raises if it is asked the old way after the new."""
    matmul = torch.backends.cuda.matmul
    return getattr(matmul, "fp32_precision", None) == "tf32" or bool(matmul.allow_tf32)
