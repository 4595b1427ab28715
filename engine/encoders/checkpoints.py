"""Reading a weights file without running its code, and fitting all of it to a model."""

import argparse
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from wsiprof.errors import InputError, first_line

State = dict[str, torch.Tensor]

# In order of preference: of a self-distilled pair, the teacher is the one that is published.
_WRAPPERS = ("state_dict", "model", "teacher", "model_state_dict", "model_state")
_PREFIXES = ("module.", "_orig_mod.", "model.", "teacher.", "backbone.", "encoder.", "trunk.")
# What only training or classifying needs.
_HEAD = re.compile(r"(\w+_)?(head|fc|classifier|pooler|aux\w*|mask_token)(_\w+)?(\.|$)", re.I)
_NUMBER = re.compile(r"\d+")
_LAYER = re.compile(r"(.*\.)?\d+\.")
_TOKENS = re.compile(r"(^|\.)(reg|register|storage|dist)_tokens?$")
# Parallel and compiled training may wrap only some parts of a model.
_RUNNERS = re.compile(r"^(module\.|_orig_mod\.)+")


class Misfit(Exception):
    """A checkpoint is not this model's. The message follows the checkpoint's name."""


def read_state(path: str) -> State:
    """The tensors in a safetensors or torch file, out of their wrappers."""
    try:
        state = _unwrap(_read(path))
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        reason = f"it needs {needed[1]}, and pickled code is never run" if needed else None
        raise _unreadable(path, reason or "it is not a file of tensors") from None
    except Exception as error:
        raise _unreadable(path, f"{type(error).__name__}: {first_line(error)[:80]}") from None
    if not state:
        raise _unreadable(path, "it holds no state dict")
    return state


def _unwrap(content: Any) -> State:
    if not isinstance(content, Mapping):
        return {}
    inner = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
    own = {str(k): v for k, v in content.items() if isinstance(v, torch.Tensor)}
    return max(_unwrap(inner), own, key=len)


def _read(path: str) -> Any:
    # By content, since the files in the hub's cache have no extension.
    with Path(path).open("rb") as file:
        if file.read(9)[8:] == b"{":
            return safetensors.torch.load_file(path)
        file.seek(0)
        # Training checkpoints keep their arguments in a Namespace, which runs nothing.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(file, map_location="cpu", weights_only=True)


def _unreadable(path: str, reason: str) -> InputError:
    return InputError(
        f"cannot load --weights {path} ({reason}); give this model's state dict, as .safetensors"
        " or .pt"
    )


def strip_prefixes(state: State, wanted: Collection[str]) -> State:
    """The part of `state` that has the most of the `wanted` names, once wrappers' names are off."""
    candidates = [state, {_RUNNERS.sub("", name): tensor for name, tensor in state.items()}]
    for prefix in _PREFIXES:
        inner = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        if inner:
            candidates.append(strip_prefixes(inner, wanted))
    return max(candidates, key=lambda candidate: sum(name in candidate for name in wanted))


def is_head(name: str) -> bool:
    return _HEAD.match(name) is not None


def fit(module: torch.nn.Module, state: State, cut: tuple[str, ...] = ()) -> None:
    """Fill every tensor of `module`. Only heads, and the parts named in `cut`, may be left over."""
    check_spare(_outside(module, fill(module, state), cut))


def fit_loosely(module: torch.nn.Module, state: State) -> list[str]:
    """As `fill`, but tensors that are further layers of the model's own kinds are an error."""
    spare = _outside(module, fill(module, state))
    kinds = {_NUMBER.sub("N", name) for name in module.state_dict()}
    check_spare([name for name in spare if _NUMBER.sub("N", name) in kinds])
    return spare


def needed(module: torch.nn.Module, spare: list[str], whole: bool) -> list[str]:
    """Those `spare` tensors without which the model computes something else than it was trained to.

    They are further tokens, or lie inside a layer that runs, as a layer scale does. A model that
    is not `whole` may have had its other parts cut off on purpose.
    """
    own = module.state_dict()
    layers = {match[0] for name in own if (match := _LAYER.match(name))}
    parts = {name for name, _ in module.named_children()} if whole else set()
    # Older files also hold tables that the model now works out for itself.
    derived = {name for name, _ in module.named_buffers()}

    def is_needed(name: str) -> bool:
        layer = _LAYER.match(name)
        if layer and layer[0] in layers:
            return not is_head(name[layer.end() :])
        return bool(_TOKENS.search(name)) or name.partition(".")[0] in parts

    return [name for name in spare if name not in derived and is_needed(name)]


def _outside(module: torch.nn.Module, names: list[str], cut: tuple[str, ...] = ()) -> list[str]:
    """The names that belong neither to the model's classifier nor to a part in `cut`."""
    classifier = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    parts = (*cut, *([classifier] if isinstance(classifier, str) else classifier))
    return [name for name in names if not name.startswith(tuple(f"{p}." for p in parts))]


def fill(module: torch.nn.Module, state: State) -> list[str]:
    """Fill every tensor of `module`, and name those of `state` that are left over, heads apart."""
    own = {k: v for k, v in module.state_dict().items() if isinstance(v, torch.Tensor)}
    state = strip_prefixes(state, own)
    # A model without memory takes the file's tensors as its own, which saves a copy of them.
    empty = any(tensor.is_meta for tensor in own.values())
    for name, tensor in own.items():
        # Older files store a scalar as one element, which torch accepts.
        if name in state and (state[name].shape or (1,)) != (tensor.shape or (1,)):
            found, needed = tuple(state[name].shape), tuple(tensor.shape)
            raise Misfit(f"has {name} of shape {found}, where the model's is {needed}")
    if empty:
        state = {k: v.to(own[k].dtype) if k in own else v for k, v in state.items()}
    result = module.load_state_dict(state, strict=False, assign=empty)
    check_missing(result.missing_keys)
    return [name for name in result.unexpected_keys if not is_head(name)]


def check_missing(names: list[str]) -> None:
    if names:
        raise Misfit(f"lacks {len(names)} of the model's tensors, such as {names[0]}")


def check_spare(names: list[str]) -> None:
    """A deeper model's file has all of a shallower one's tensors, and would load into it."""
    if names:
        raise Misfit(f"has tensors that the model has no place for, such as {names[0]}")
