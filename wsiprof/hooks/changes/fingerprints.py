"""Values that can be compared, for a dataset's items and for its state."""

from __future__ import annotations

import gc
import marshal
import os
import pickle
import random
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple, set, deque)
_GENERATORS = ("Random", "RandomState", "Generator")
_TABLES = ("DataFrame", "Series", "Index", "RangeIndex")
# Weights, files and caches are no state of the dataset's.
_PASSED_OVER = ("Parameter", "memmap", "_lru_cache_wrapper")
_HANDLES = ("openslide", "tiffslide", "cucim", "tifffile", "zarr", "h5py", "pyvips")
_MOST_OBJECTS, _MOST_BYTES, _MOST_DEPTH, _LONG = 50_000, 64 << 20, 6, 256
# The last version that does not tell equal values apart by how many references they have.
_MARSHAL_VERSION = 2


def checksum(item: Any, so_far: int = 0, depth: int = 0) -> int:
    if hasattr(item, "element_size"):  # A tensor.
        return zlib.crc32(_bytes_of(item), so_far)
    if hasattr(item, "tobytes"):
        return zlib.crc32(item.tobytes(), so_far)
    if isinstance(item, _SCALARS):
        return zlib.crc32(repr(item).encode(errors="replace"), so_far)
    parts = item if isinstance(item, (list, tuple, Mapping)) else getattr(item, "__dict__", ())
    for part in parts.values() if isinstance(parts, Mapping) else parts:
        so_far = checksum(part, so_far, depth + 1) if depth < _MOST_DEPTH else so_far
    return so_far


def _bytes_of(tensor: Any) -> Any:
    """By way of bytes, since numpy has no bfloat16."""
    return tensor.detach().flatten().contiguous().view(sys.modules["torch"].uint8).numpy()


def generator_states(own: Sequence[Any] = ()) -> list[bytes]:
    """Of these random generators, and of the ones that a whole process shares."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    states = [pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))]
    for generator in (torch.default_generator, *own):
        if not isinstance(generator, torch.Generator):
            states.append(pickle.dumps(generator))
        elif generator.device.type == "cpu":
            states.append(_bytes_of(generator.get_state()).tobytes())
    return states


class State:
    """Of all that the roots can reach in the job's own code: its globals, classes and closures.

    `generators` are the states of the random ones. Open slides are no part of `values`, since
    each worker can open its own.
    """

    def __init__(self, *roots: object) -> None:
        self._roots, self._generators = roots, list[Any]()
        self.values: list[object] = []
        self._handles: dict[int, Any] = {}
        self.has_socket = False
        self._room = _MOST_BYTES
        pending, seen = deque[Any](roots), dict[int, object]()
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if not self._is_kept(value):
                continue
            if issubclass(type(value), _SCALARS):
                self.values.append(hash(repr(value) if type(value) is float else value))
            elif issubclass(type(value), os.PathLike):
                self.values.append(os.fspath(value))
            elif id(value) not in seen and not _is_a_librarys(value):
                seen[id(value)] = value
                pending += self._look_into(value)
        self.is_whole = not pending and self._room >= 0
        self.generators = generator_states(self._generators)

    @property
    def has_drawn(self) -> bool:
        return generator_states(self._generators) != self.generators

    def has_changed(self, handles: bool) -> bool:
        """With `handles`, other open slides count as a change too."""
        try:
            now = State(*self._roots)
        except Exception:  # As when another thread changes it while it is being read.
            return True
        return now.values != self.values or (handles and not self.has_handles_of(now))

    def has_handles_of(self, later: State) -> bool:
        # A new one may have the address of one that is gone.
        are_alive = all(each is None or each() is not None for each in self._handles.values())
        return are_alive and [*self._handles] == [*later._handles]

    def _is_kept(self, value: Any) -> bool:
        """A name that had None and gains a handle has not changed, so both are left out."""
        if _is_handle(value):
            self._handles[id(value)] = weakref.ref(value) if type(value).__weakrefoffset__ else None
            return False
        return value is not None

    def _look_into(self, value: Any) -> list[Any]:
        """Returns what it refers to."""
        kind = type(value)
        if kind.__name__ in _GENERATORS:
            self._generators.append(value)
        elif kind.__name__ in ("socket", "SSLSocket"):
            self.has_socket = True
        elif kind.__name__ in ("ndarray", "Tensor"):
            self._add_array(value)
        elif kind.__name__ in _TABLES and kind.__module__.startswith("pandas"):
            with suppress(TypeError):  # It holds lists.
                self._add_array(sys.modules["pandas"].util.hash_pandas_object(value).to_numpy())
        elif issubclass(kind, _CONTAINERS):
            return self._members(value)
        elif kind is FunctionType:
            used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
            return [*used, value.__closure__, value.__defaults__, value.__dict__]
        elif kind.__name__ not in _PASSED_OVER:
            getattr(value, "__dict__", None)  # Python makes it only once it is asked for.
            return gc.get_referents(value)
        return []

    def _members(self, container: Any) -> list[Any]:
        if len(container) > _LONG:
            with suppress(ValueError):  # Unless it holds more than plain values.
                self.values.append(zlib.crc32(marshal.dumps(container, _MARSHAL_VERSION)))
                return []
        if issubclass(type(container), dict):
            members = [*filter(self._is_kept, dict.values(container))]
        else:
            members = [each if self._is_kept(each) else None for each in container]
        self.values.append(hash(tuple(map(id, members))))
        return members

    def _add_array(self, array: Any) -> None:
        if self._room < 0:
            return
        if hasattr(array, "is_cuda"):
            if array.device.type != "cpu" or array.is_sparse:
                return
            array = _bytes_of(array)
        self._room -= array.nbytes
        if self._room >= 0:
            self.values.append(zlib.crc32(array.tobytes()))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_handle(value: Any) -> bool:
    """Of a slide, or of a file of arrays."""
    return str(type(value).__module__).partition(".")[0] in _HANDLES


def is_installed(path: str) -> bool:
    return "-packages/" in path or "/lib/python3" in path


def _is_a_librarys(value: Any) -> bool:
    """Code that is installed, which leads on to everything else in the process."""
    kind = type(value)
    if issubclass(kind, (type, FunctionType)):
        home = getattr(sys.modules.get(value.__module__), "__file__", None)
        return (home is None or is_installed(home)) and value.__module__ != "__main__"
    return issubclass(kind, (ModuleType, CodeType, FrameType)) or kind.__module__ == "logging"
