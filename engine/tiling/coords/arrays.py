"""Coordinates in NumPy's files."""

import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from wsiprof.engine.slides.header import Ints
from wsiprof.engine.tiling.coords.coordinates import check_array, reading, whole_points
from wsiprof.errors import InputError

# hs2p's first releases used the second pair.
_AXES = (("x.npy", "y.npy"), ("x_lv0.npy", "y_lv0.npy"))


def read_npy(path: str) -> Ints:
    with reading(path, "a NumPy array"), Path(path).open("rb") as file:
        values = _read_array(path, file, axes=2)
    return whole_points(path, values)


def read_npz(path: str) -> tuple[Ints, bool]:
    """The points, and whether the archive is hs2p's."""
    with reading(path, "a NumPy archive"), zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        pair = next(filter(names.issuperset, _AXES), None)
        if pair is None:
            raise InputError(
                f"{path} holds no arrays named x and y; give hs2p's npz, or an x,y CSV or npy"
            )
        xs, ys = (_read_array(path, archive.open(name), axes=1) for name in pair)
    if len(xs) != len(ys):
        raise InputError(f"{path} has {len(xs):,} x and {len(ys):,} y; write it again")
    return whole_points(path, np.column_stack([xs, ys])), "tile_index.npy" in names


def _read_array(path: str, file: IO[bytes], axes: int) -> NDArray[Any]:
    # Later versions are only for records, and their headers may be gigabytes long.
    if npy.read_magic(file) != (1, 0):
        raise InputError(f"{path} is not a plain array of numbers; write it with numpy.save")
    shape, _, dtype = npy.read_array_header_1_0(file)
    check_array(path, shape, dtype, axes)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
