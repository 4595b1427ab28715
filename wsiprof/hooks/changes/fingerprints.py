"""Values that can be compared, for a dataset's items and for its state."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (list, tuple, set, deque)
_GENERATORS = ("Random", "RandomState", "Generator")
_MOST_OBJECTS, _MOST_ITEMS = 5000, 64


def of_item(value: Any) -> object:
    if isinstance(value, Mapping):
        return [of_item(each) for each in value.values()]
    if isinstance(value, (list, tuple)):
        return [of_item(each) for each in value]
    if hasattr(value, "element_size"):  # A tensor. numpy has no bfloat16.
        value = (value.double() if value.is_floating_point() else value).detach().numpy()
    if hasattr(value, "tobytes"):
        return value.tobytes()
    return repr(value) if isinstance(value, _SCALARS) else type(value)


def of_state(*roots: object) -> tuple[list[object], list[object]]:
    """Of the objects nearest to the roots: their random generators, and their other values."""
    generators: list[object] = []
    values: list[object] = []
    pending, seen = deque(roots), set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if issubclass(kind := type(value), _SCALARS):
            values.append(repr(value))
        elif id(value) not in seen and not issubclass(kind, (type, ModuleType, FunctionType)):
            seen.add(id(value))
            if kind.__name__ in _GENERATORS:
                generators.append(_generator_state(value))
            elif issubclass(kind, (dict, *_CONTAINERS)):
                values.append(len(value))  # type: ignore[arg-type]
                pending += islice(_members(value), _MOST_ITEMS)
            else:
                pending += getattr(value, "__dict__", {}).values()
    return generators, values


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _generator_state(generator: Any) -> object:
    is_torchs = type(generator).__module__.startswith("torch")
    return of_item(generator.get_state()) if is_torchs else pickle.dumps(generator)
