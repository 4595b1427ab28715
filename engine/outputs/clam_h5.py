"""An HDF5 file for each slide, with `features` and `coords`, as CLAM and TRIDENT read them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsiprof.engine.outputs.labels import Labels, labels_from
from wsiprof.engine.outputs.layout import ROWS_AT_ONCE, ForeignFileError, SlideEmbeddings
from wsiprof.errors import first_line

SUFFIX = ".h5"
_NAMES_OF_FEATURES = {"features", "feats", "patch_embeddings"}


def path(folder: Path, slide_id: str) -> Path:
    return folder / f"{slide_id}{SUFFIX}"


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"[!.]*{SUFFIX}"))


def write(path: Path, embeddings: SlideEmbeddings) -> None:
    slide, rows, order = embeddings.slide, embeddings.rows, embeddings.order
    with path.open("w+b") as raw:
        with h5py.File(raw, "w") as file:
            features = file.create_dataset("features", rows.shape, np.float32)
            for start in range(0, len(order), ROWS_AT_ONCE):
                chunk = order[start : start + ROWS_AT_ONCE]
                features[start : start + len(chunk)] = rows[chunk]
            file.create_dataset("coords", data=embeddings.coords).attrs.update(
                patch_level=slide.level,
                patch_size=slide.read_edge,
                patch_size_level0=round(slide.read_edge * slide.downsample),
                level0_width=slide.width,
                level0_height=slide.height,
            )
            file.attrs.update({k: v for k, v in embeddings.attributes.items() if v is not None})
        raw.flush()
        os.fsync(raw.fileno())


def read_labels(path: Path) -> Labels:
    has_features = True
    try:
        with _open(path) as file:
            has_features = not _NAMES_OF_FEATURES.isdisjoint(file)
            if "wsiprof_version" not in file.attrs:
                raise ValueError("another program wrote it")
            coords = file["coords"].attrs
            geometry = int(coords["patch_level"]), int(coords["patch_size"])
            return labels_from(_attributes(file), file["features"].shape, geometry)
    except FileNotFoundError:
        raise
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise ForeignFileError(path, first_line(error), has_features) from None


def read_attributes(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        return _attributes(file)


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Any]]:
    with _open(path) as file:
        features, coords = file.get("features"), file.get("coords")
        fit = all(isinstance(part, h5py.Dataset) and part.ndim == 2 for part in (features, coords))
        if not fit or coords.shape != (len(features), 2) or not features.shape[1]:
            raise ValueError(f"{path} lacks features (N, D) or coords (N, 2)")
        yield features, coords


def _attributes(file: h5py.File) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}


def _open(path: Path) -> h5py.File:
    # Some cluster file systems have no locks, and these files are never changed in place.
    return h5py.File(path, "r", locking=False)
