"""Coordinates in HDF5, as CLAM, TRIDENT and wsiprof write them."""

import math
import os
import signal
from collections.abc import Callable
from itertools import product
from typing import Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Ints
from wsiprof.engine.tiling.coords.coordinates import (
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
from wsiprof.inputs.tables import is_pixels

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
    # STAMP's.
    unit: str | None = None
    tile_size_um: Positive | None = None


class _OlderClam(msgspec.Struct):
    patch_level: Count
    wsi_name: str | int
    downsample: tuple[Positive, Positive]
    level_dim: tuple[Length, Length]
    downsampled_level_dim: tuple[Length, Length]


def read_hdf5(path: str) -> Coordinates:
    # Locks fail on some network file systems, and nothing is written.
    with reading(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        if (dataset := _stored(file, "coords")) is None:
            raise InputError(f"{path} has no dataset named coords; give CLAM's or TRIDENT's file")
        _check_storage(path, dataset)
        values = read_rows(dataset)
        # CLAM's older script keeps the tiles' pixels, and describes the tiles there.
        images = None if "patch_size" in dataset.attrs else _stored(file, "imgs")
        nodes, fields = ([file, dataset], _Attributes) if images is None else ([images], _OlderClam)
        _try_first(path, lambda: (_attributes(path, nodes, fields), _plain_attributes(dataset)))
        found, stated = _attributes(path, nodes, fields), _plain_attributes(dataset)
        image_shape = None if images is None else images.shape or ()
        has_feats = _stored(file, "feats") is not None
    if image_shape is not None:
        return _from_older_clam(path, whole_points(path, values), image_shape, found)
    attributes = parse_fields(path, found, _Attributes)
    geometry = _geometry(path, attributes)
    _check_pixels(path, attributes, has_feats and not geometry)
    lacking = None if geometry else "the attributes patch_size and patch_level"
    source, target = attributes.level0_magnification, attributes.target_magnification
    magnifications = (source, target) if source and target else None
    points, claims = whole_points(path, values), _claims(attributes)
    return Coordinates(path, points, geometry, claims, lacking, stated, magnifications)


def _stored(file: h5py.File, name: str) -> h5py.Dataset | None:
    """Links to other files are not followed."""
    is_here = isinstance(file.get(name, getlink=True), h5py.HardLink)
    return file[name] if is_here and isinstance(file[name], h5py.Dataset) else None


def _check_pixels(path: str, found: _Attributes, has_bare_feats: bool) -> None:
    """STAMP's oldest files state no unit, and count in pixels of 256/224 µm."""
    if found.tile_size_um or not is_pixels(found.unit or "px"):
        unit = "micrometres" if found.unit in (None, "um") else repr(found.unit)[:40]
        problem = f"has its coords in {unit}"
    elif has_bare_feats and not found.unit:
        problem = "is laid out as STAMP's files are, whose coords are not in pixels"
    else:
        return
    raise InputError(
        f"{path} {problem}; convert them to whole pixels of level 0 in an x,y CSV or npy, or drop"
        " --coords (STAMP's usual tiles are --mpp 1.143 --tile-size 224)"
    )


def _from_older_clam(
    path: str, points: Ints, image_shape: tuple[int, ...], values: dict[str, Any]
) -> Coordinates:
    """create_patches.py divides positions by the level's whole downsample and by any shrink."""
    unknown = InputError(
        f"{path} holds imgs, but not as CLAM's create_patches.py writes them, so the unit of its"
        " coords is unknown; give pixels of level 0 in an x,y CSV or npy"
    )
    if len(image_shape) != 4 or values.keys() != set(_OlderClam.__struct_fields__):
        raise unknown
    found = parse_fields(path, values, _OlderClam)
    shrink = round(found.level_dim[0] / found.downsampled_level_dim[0])
    factors = np.floor(found.downsample) * shrink
    if not (image_shape[1] and factors.all()):
        raise unknown
    geometry = Geometry(found.patch_level, image_shape[1] * shrink, image_shape[1])
    claims = SlideClaims(
        names=(str(found.wsi_name),), level_size=found.level_dim, downsample=found.downsample[0]
    )
    return Coordinates(path, whole_points(path, points * factors), geometry, claims)


def _check_storage(path: str, dataset: h5py.Dataset) -> None:
    check_array(path, dataset.shape or (), dataset.dtype)
    if dataset.external or dataset.is_virtual or math.prod(dataset.chunks or ()) > 2 * MAX_TILES:
        raise InputError(f"{path} keeps coords in other files or huge chunks; write them plainly")
    if len(dataset) and not dataset.id.get_storage_size():
        raise InputError(f"the coords in {path} were never filled in; write the file again")


def read_rows(dataset: h5py.Dataset) -> NDArray[Any]:
    values = np.empty(dataset.shape, dataset.dtype)
    step = max(_ROWS_PER_READ, (dataset.chunks or (0,))[0])
    for start in range(0, len(values), step):
        values[start : start + step] = dataset[start : start + step]
    return values


def _try_first(path: str, read_attributes: Callable[[], object]) -> None:
    """HDF5 spins for ever on damaged text, which would stall a cohort, so a child reads it first.

    The child touches nothing but the file, so forking is safe even beside CUDA.
    """
    if not (child := os.fork()):
        try:
            for number in (signal.SIGPROF, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, _TRIAL_CPU_SECONDS)
            signal.alarm(_TRIAL_SECONDS)
            read_attributes()
        finally:
            os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise InputError(f"the attributes in {path} are damaged; copy or write the file again")


def _attributes(
    path: str, nodes: list[h5py.HLObject], fields: type[msgspec.Struct]
) -> dict[str, Any]:
    """Those of a later node prevail."""
    found = {}
    for node, name in product(nodes, fields.__struct_fields__):
        if name in node.attrs:
            if not _is_plain(node, name):
                raise InputError(f"{path} has neither numbers nor text in {name}; write it again")
            found[name] = _value(node, name)
    # TRIDENT stores None as text.
    return {name: value for name, value in found.items() if value != "None"}


def _plain_attributes(node: h5py.HLObject) -> dict[str, Any]:
    return {name: _value(node, name) for name in node.attrs if _is_plain(node, name)}


def _is_plain(node: h5py.HLObject, name: str) -> bool:
    """HDF5 crashes on reading text whose type was damaged into that of a sequence."""
    stored = node.attrs.get_id(name)
    is_known = stored.dtype.kind in "biuf" or h5py.check_string_dtype(stored.dtype)
    return bool(is_known) and stored.shape is not None


def _value(node: h5py.HLObject, name: str) -> Any:
    value = np.asarray(node.attrs[name]).squeeze().tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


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
