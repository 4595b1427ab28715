"""Which reader a file of coordinates needs."""

from pathlib import Path

from wsiprof.engine.tiling.coords.arrays import read_npy
from wsiprof.engine.tiling.coords.coordinates import Coordinates, reading
from wsiprof.engine.tiling.coords.hs2p import read_archive, read_described
from wsiprof.engine.tiling.coords.xy_table import read_xy_table
from wsiprof.inputs.slide_names import SlideEntry


def read_coordinates(path: str, slide: SlideEntry) -> Coordinates:
    with reading(path, "coordinates"), Path(path).open("rb") as file:
        start = file.read(8)
    suffix = Path(path).suffix.lower()
    if start.startswith(b"\x89HDF") or suffix in (".h5", ".hdf5"):
        # h5py is slow to import, and only these files need it.
        from wsiprof.engine.tiling.coords.hdf5 import read_hdf5

        return read_hdf5(path)
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        return Coordinates(path, read_npy(path))
    if suffix == ".npz":
        return read_archive(path)
    if suffix == ".json":
        return read_described(path)
    return Coordinates(path, read_xy_table(path, slide))
