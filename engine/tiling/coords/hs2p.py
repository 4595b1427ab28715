"""Coordinates as hs2p and slide2vec write them: an npz, and a description in JSON beside it."""

import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from wsiprof.engine.tiling.coords.arrays import read_npz
from wsiprof.engine.tiling.coords.coordinates import (
    Coordinates,
    Count,
    Geometry,
    Length,
    Positive,
    SlideClaims,
    parse_fields,
    reading,
)
from wsiprof.errors import InputError
from wsiprof.inputs.coords_and_masks import HS2P_META
from wsiprof.inputs.slide_names import slide_id
from wsiprof.inputs.tables import open_text
from wsiprof.units import MIB

MAX_META_BYTES = MIB
_SECTIONS = ("provenance", "slide", "tiling", "artifact")
_OLDER_NAMES = {"target_tile_size_px": "requested_tile_size_px", "num_tiles": "n_tiles"}


class _Meta(msgspec.Struct):
    read_level: Count
    read_tile_size_px: Length
    requested_tile_size_px: Length
    n_tiles: Count | None = None
    tile_size_lv0: Positive | None = None
    sample_id: str | int | None = None
    image_path: str | None = None
    dimensions: tuple[Length, Length] | None = None
    level_downsamples: tuple[Positive, ...] = ()
    spacing_at_level_0: Positive | None = None
    coordinate_space: str = "level0_px"


def read_archive(path: str) -> Coordinates:
    meta_path = str(Path(path).with_suffix(HS2P_META))
    if os.path.lexists(meta_path):
        return read_described(meta_path, path)
    points, is_hs2p = read_npz(path)
    expected = is_hs2p or path.lower().endswith(".coordinates.npz")
    lacking = f"{Path(meta_path).name} beside it" if expected else None
    return Coordinates(path, points, lacking=lacking)


def read_described(meta_path: str, archive: str | None = None) -> Coordinates:
    meta = _read_meta(meta_path)
    archive = archive or str(Path(meta_path).with_suffix("").with_suffix(".npz"))
    if os.path.lexists(archive):
        path, points = archive, read_npz(archive)[0]
    elif meta.n_tiles:
        raise InputError(
            f"{meta_path} describes {meta.n_tiles:,} tiles, but {Path(archive).name} is not beside"
            " it; copy both"
        )
    else:
        path, points = meta_path, np.empty((0, 2), np.int64)
    if meta.n_tiles not in (None, len(points)):
        raise InputError(
            f"{path} has {len(points):,} tiles, but {Path(meta_path).name} describes"
            f" {meta.n_tiles:,}; copy both from one run"
        )
    geometry = Geometry(meta.read_level, meta.read_tile_size_px, meta.requested_tile_size_px)
    return Coordinates(path, points, geometry, _claims(meta))


def _read_meta(path: str) -> _Meta:
    text = open_text(path, MAX_META_BYTES).read()
    with reading(path, "JSON"):
        document = json.loads(text)
    if not isinstance(document, dict):
        raise InputError(f"{path} is not hs2p's description of tiles; give its .coordinates.npz")
    # Older files are flat.
    values: dict[str, Any] = {}
    for section in (document, *map(document.get, _SECTIONS)):
        for key, value in section.items() if isinstance(section, dict) else ():
            if value is not None:
                values[_OLDER_NAMES.get(key) or key] = value
    fields = msgspec.structs.fields(_Meta)
    if missing := [field.name for field in fields if field.required and field.name not in values]:
        raise InputError(
            f"{path} lacks {' and '.join(missing)}, so the tiles' size is unknown;"
            " give the file as hs2p wrote it"
        )
    meta = parse_fields(path, values, _Meta)
    if meta.coordinate_space != "level0_px":
        raise InputError(
            f"{path} has coordinates in {meta.coordinate_space[:40]!r}; give them in level0_px"
        )
    return meta


def _claims(meta: _Meta) -> SlideClaims:
    names = [] if meta.sample_id is None else [str(meta.sample_id)]
    if meta.image_path:
        names.append(slide_id(PureWindowsPath(meta.image_path).name))
    downsample = meta.tile_size_lv0 and meta.tile_size_lv0 / meta.read_tile_size_px
    if meta.read_level < len(meta.level_downsamples):
        downsample = meta.level_downsamples[meta.read_level]
    return SlideClaims(
        names=tuple(names), size=meta.dimensions, downsample=downsample, mpp=meta.spacing_at_level_0
    )
