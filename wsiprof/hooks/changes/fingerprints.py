"""Values that can be compared, for a dataset's items and for its state."""

from __future__ import annotations

import gc
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (dict, list, set, deque)
_GENERATORS = ("Random", "RandomState", "Generator")
_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 50_000, 256, 1 << 30


def of_item(value: Any) -> object:
    if isinstance(value, Mapping):
        return [of_item(each) for each in value.values()]
    if isinstance(value, (list, tuple)):
        return [of_item(each) for each in value]
    if hasattr(value, "element_size"):  # A tensor. numpy has no bfloat16.
        value = (value.double() if value.is_floating_point() else value).detach().numpy()
    if hasattr(value, "tobytes"):
        return value.tobytes()
    return repr(value) if isinstance(value, _SCALARS) else type(value).__name__


def checksum(item: Any) -> int:
    return zlib.crc32(repr(of_item(item)).encode())


class State:
    """Of all that the roots can reach in the job's own code: its globals, classes and closures.

    `generators` are the random ones. With `deep`, `values` covers what arrays hold too.
    """

    def __init__(self, *roots: object, deep: bool) -> None:
        self.generators: list[object] = []
        self.values: list[object] = []
        self.has_socket = False
        self._room = _MOST_BYTES if deep else 0
        pending, seen = deque(roots), dict[int, object]()
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if issubclass(type(value), _SCALARS):
                self.values.append(hash(repr(value) if type(value) is float else value))
            elif id(value) not in seen and not _is_a_librarys(value):
                seen[id(value)] = value
                pending += self._look_into(value)
        self.is_whole = not pending and self._room >= 0

    def _look_into(self, value: Any) -> list[Any]:
        """Returns what it refers to."""
        kind = type(value)
        if kind.__name__ in _GENERATORS:
            is_torchs = kind.__module__.startswith("torch")
            self.generators.append(of_item(value.get_state()) if is_torchs else pickle.dumps(value))
        elif kind.__name__ in ("socket", "SSLSocket"):
            self.has_socket = True
        elif kind.__name__ in ("ndarray", "Tensor"):
            self._add_array(value)
        elif issubclass(kind, _CONTAINERS):
            if issubclass(kind, dict):  # Each worker can open slides of its own, and keep them.
                value = [v for v in dict.values(value) if v is not None and not _is_handle(v)]
            self.values.append(hash(tuple(map(id, value))))
            return [*islice(value, _MOST_ITEMS)]
        elif kind.__name__ not in ("Parameter", "memmap") and not _is_handle(value):
            getattr(value, "__dict__", None)  # Python makes it only once it is asked for.
            return gc.get_referents(value)[:_MOST_ITEMS]
        return []

    def _add_array(self, array: Any) -> None:
        if hasattr(array, "is_cuda"):
            if array.device.type != "cpu" or array.is_sparse:
                return
            array = array.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()
        self._room -= array.nbytes
        if self._room >= 0:
            self.values.append(zlib.crc32(array.tobytes()))


def _is_handle(value: Any) -> bool:
    """Of a slide, or of a file of arrays."""
    library = type(value).__module__.partition(".")[0]
    return library in ("openslide", "tiffslide", "cucim", "tifffile", "zarr", "h5py", "pyvips")


def _is_a_librarys(value: Any) -> bool:
    """Code that is installed, which leads on to everything else in the process."""
    kind = type(value)
    if issubclass(kind, (type, FunctionType)):
        home = getattr(sys.modules.get(value.__module__), "__file__", None)
        is_installed = home is None or "-packages/" in home or "/lib/python3" in home
        return is_installed and value.__module__ != "__main__"
    is_builtins = kind is dict and value is sys.modules["builtins"].__dict__
    return (
        is_builtins
        or issubclass(kind, (ModuleType, CodeType, FrameType))
        or kind.__module__ == "logging"
    )
