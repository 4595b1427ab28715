"""Finding the images in whatever a loader yields or a model is given."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

_MAX_DEPTH = 3
_MAX_ITEMS = 16
_MAX_CHANNELS = 4


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if hasattr(type(value), "shape"):
        yield value
    elif depth < _MAX_DEPTH and isinstance(value, (list, tuple, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
        for _, item in zip(range(_MAX_ITEMS), items):
            yield from arrays_in(item, depth + 1)


def _is_image(value: Any) -> bool:
    if hasattr(type(value), "shape"):
        return len(value.shape) == 3 and min(value.shape[0], value.shape[2]) <= _MAX_CHANNELS
    return hasattr(type(value), "getbands")  # Pillow's.


def count_images(value: Any) -> int | None:
    for array in arrays_in(value):
        if len(array.shape) >= 4:
            return int(math.prod(array.shape[:-3]))
    return _count_unstacked(value, 0)


def _count_unstacked(value: Any, depth: int) -> int | None:
    """Images in a list, or each in a tuple of its own, as a loader that does not collate gives."""
    if _is_image(value):
        return 1
    if depth >= _MAX_DEPTH or not isinstance(value, (list, tuple, Mapping)):
        return None
    counts = [
        _count_unstacked(item, depth + 1)
        for item in (value.values() if isinstance(value, Mapping) else value)
    ]
    found = [count for count in counts if count]
    is_batch = isinstance(value, list) and len(found) == len(counts)
    return (sum(found) if is_batch else found[0]) if found else None


def count_bytes(value: Any) -> int:
    return sum(int(getattr(array, "nbytes", 0)) for array in arrays_in(value))
