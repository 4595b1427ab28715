"""Coordinates in HDF5, as CLAM, TRIDENT and wsiprof write them."""

import math
import os
import signal
from typing import Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.imported.coordinates import (
    MAX_TILES,
    Coordinates,
    Count,
    Geometry,
    Length,
    Positive,
    SlideClaims,
    check_array,
    parse_fields,
    reading,
    whole_points,
)
from wsiprof.errors import InputError

# CLAM and TRIDENT store each row as a chunk, and HDF5 spends kilobytes on each chunk of a read.
_ROWS_PER_READ = 4096
_TRIAL_CPU_SECONDS = 1
_TRIAL_SECONDS = 120


class _Attributes(msgspec.Struct):
    patch_size: Length | None = None
    patch_level: Count | None = None
    patch_size_level0: Positive | None = None
    level0_magnification: Positive | None = None
    target_magnification: Positive | None = None
    level0_width: Length | None = None
    level0_height: Length | None = None
    downsampled_level_dim: tuple[Length, Length] | None = None
    level_dim: tuple[Length, Length] | None = None
    name: str | int | None = None
    slide_fingerprint: str | None = None


def read_hdf5(path: str) -> Coordinates:
    # Locks fail on some network file systems, and nothing is written.
    with reading(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        stored = isinstance(file.get("coords", getlink=True), h5py.HardLink)
        if not stored or not isinstance(dataset := file["coords"], h5py.Dataset):
            raise InputError(f"{path} has no dataset named coords; give CLAM's or TRIDENT's file")
        values = _read_rows(path, dataset)
        _try_attributes(path, file, dataset)
        found = _attributes(path, file) | _attributes(path, dataset)
    attributes = parse_fields(path, found, _Attributes)
    geometry = _geometry(path, attributes)
    lacking = None if geometry else "the attributes patch_size and patch_level"
    return Coordinates(path, whole_points(path, values), geometry, _claims(attributes), lacking)


def _read_rows(path: str, dataset: h5py.Dataset) -> NDArray[Any]:
    check_array(path, dataset.shape or (), dataset.dtype)
    if dataset.external or dataset.is_virtual or math.prod(dataset.chunks or ()) > 2 * MAX_TILES:
        raise InputError(f"{path} keeps coords in other files or huge chunks; write them plainly")
    if len(dataset) and not dataset.id.get_storage_size():
        raise InputError(f"the coords in {path} were never filled in; write the file again")
    values = np.empty(dataset.shape, dataset.dtype)
    step = max(_ROWS_PER_READ, (dataset.chunks or (0,))[0])
    for start in range(0, len(values), step):
        values[start : start + step] = dataset[start : start + step]
    return values


def _try_attributes(path: str, *nodes: h5py.HLObject) -> None:
    """HDF5 spins for ever on damaged text, which would stall a cohort, so a child reads it first.

    The child touches nothing but the file, so forking is safe even beside CUDA.
    """
    if not (child := os.fork()):
        try:
            for number in (signal.SIGPROF, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, _TRIAL_CPU_SECONDS)
            signal.alarm(_TRIAL_SECONDS)
            for node in nodes:
                _attributes(path, node)
        finally:
            os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise InputError(f"the attributes in {path} are damaged; copy or write the file again")


def _attributes(path: str, node: h5py.HLObject) -> dict[str, Any]:
    found = {}
    for name in _Attributes.__struct_fields__:
        if name in node.attrs:
            # HDF5 crashes on reading text whose type was damaged into that of a sequence.
            dtype = node.attrs.get_id(name).dtype
            if dtype.kind not in "iuf" and not h5py.check_string_dtype(dtype):
                raise InputError(f"{path} has neither numbers nor text in {name}; write it again")
            value = np.asarray(node.attrs[name]).squeeze().tolist()
            found[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    # TRIDENT stores None as text.
    return {name: value for name, value in found.items() if value != "None"}


def _geometry(path: str, found: _Attributes) -> Geometry | None:
    size, size_level0 = found.patch_size, found.patch_size_level0
    source, target = found.level0_magnification, found.target_magnification
    if size and found.patch_level is not None and not target:
        return Geometry(found.patch_level, size, size)
    if size and source and target:
        size_level0 = size_level0 or size * source / target
    if size and size_level0:
        return Geometry(None, max(1, round(size_level0)), size)
    if not (size or size_level0 or target) and found.patch_level is None:
        return None
    missing = "patch_size" if not size else "patch_size_level0" if target else "patch_level"
    raise InputError(
        f"the coords in {path} lack the attribute {missing}, so the tiles' size is unknown;"
        " write the file again with it"
    )


def _claims(found: _Attributes) -> SlideClaims:
    width, height = found.level0_width, found.level0_height
    downsample = None
    if found.patch_size and found.patch_size_level0 and not found.target_magnification:
        downsample = found.patch_size_level0 / found.patch_size
    return SlideClaims(
        names=() if found.name is None else (str(found.name),),
        size=(width, height) if width and height else None,
        # CLAM gives both the same value, but some of its forks give level_dim that of level 0.
        level_size=found.downsampled_level_dim or found.level_dim,
        downsample=downsample,
        fingerprint=found.slide_fingerprint,
    )
