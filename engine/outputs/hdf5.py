"""An HDF5 file for each slide, with `features` and `coords`. The tools' layouts build on it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsiprof.engine.outputs.labels import Labels, foreign_labels, labels_from
from wsiprof.engine.outputs.layout import ROWS_AT_ONCE, ForeignFileError, SlideEmbeddings
from wsiprof.errors import first_line

SUFFIX = ".h5"
_NAMES_OF_FEATURES = ("features", "feats", "patch_embeddings")


class Hdf5Layout:
    """A layout that `stands_in` for a tool takes that tool's own files for embeddings too."""

    dtype: type[np.floating[Any]] = np.float32
    dataset = "features"
    stands_in = False

    def path(self, folder: Path, slide_id: str) -> Path:
        return folder / f"{slide_id}{SUFFIX}"

    def files_in(self, folder: Path) -> list[Path]:
        return sorted(folder.glob(f"[!.]*{SUFFIX}"))

    def companions(self, path: Path) -> list[Path]:
        return []

    def writing_others(
        self, path: Path, embeddings: SlideEmbeddings
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def write(self, path: Path, embeddings: SlideEmbeddings) -> None:
        rows, order = embeddings.rows, embeddings.order
        with new_file(path) as file:
            features = file.create_dataset(self.dataset, rows.shape, self.dtype)
            for start in range(0, len(order), ROWS_AT_ONCE):
                chunk = order[start : start + ROWS_AT_ONCE]
                features[start : start + len(chunk)] = rows[chunk].astype(self.dtype, copy=False)
            file.attrs.update({k: v for k, v in embeddings.attributes.items() if v is not None})
            self._describe(file, embeddings)

    def read_labels(self, path: Path) -> Labels:
        has_features = True
        try:
            with open_file(path) as file:
                has_features = any(name in file for name in _NAMES_OF_FEATURES)
                if "wsiprof_version" in file.attrs:
                    features, _ = _arrays(file)
                    stated = _attributes(file) | (
                        {} if self._is_whole(path) else {"complete": False}
                    )
                    return labels_from(stated, features.shape, _geometry(file))
                if not (self.stands_in and self.dataset in file):
                    raise ValueError(self._why_foreign())
                tiles = len(file[self.dataset])
                agree = len(file.get("coords", ())) == tiles
                is_whole = agree and self._is_whole(path) and not self._is_being_written(path)
                return foreign_labels(is_whole, agree and tiles > 0)
        except FileNotFoundError:
            raise
        except (OSError, KeyError, ValueError, TypeError) as error:
            if self.stands_in and (self._is_being_written(path) or not self._is_whole(path)):
                return foreign_labels(False, False)  # The tool was killed while it wrote the file.
            raise ForeignFileError(path, first_line(error), has_features) from None

    def _describe(self, file: h5py.File, embeddings: SlideEmbeddings) -> None:
        """Adds the coordinates, and the attributes that are the layout's own."""
        slide = embeddings.slide
        file.create_dataset("coords", data=self._coords(embeddings)).attrs.update(
            patch_level=slide.level,
            patch_size=slide.read_edge,
            patch_size_level0=round(slide.read_edge * slide.downsample),
            level0_width=slide.width,
            level0_height=slide.height,
        )

    def _coords(self, embeddings: SlideEmbeddings) -> Any:
        return embeddings.coords

    def _is_whole(self, path: Path) -> bool:
        return all(map(Path.exists, self.companions(path)))

    def _is_being_written(self, path: Path) -> bool:
        return False

    def _why_foreign(self) -> str:
        if self.stands_in:
            return f"it has no dataset named {self.dataset}"
        return "another program wrote it (to finish CLAM's, TRIDENT's or STAMP's, add --like)"


def read_attributes(path: Path) -> dict[str, Any]:
    """Whatever the file says of itself, even if another program wrote it."""
    with open_file(path) as file:
        return _attributes(file)


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features and the coordinates of any layout, to be read lazily, or a ValueError."""
    with open_file(path) as file:
        features, coords = _arrays(file)
        if coords.shape != (len(features), 2) or not features.shape[1]:
            raise ValueError(f"{path} lacks features (N, D) or coords (N, 2)")
        yield features, coords


def is_finite(path: Path) -> bool:
    with open_file(path) as file:
        features = next(file[name] for name in _NAMES_OF_FEATURES if name in file)
        starts = range(0, len(features), ROWS_AT_ONCE)
        return all(np.isfinite(features[at : at + ROWS_AT_ONCE]).all() for at in starts)


@contextmanager
def new_file(path: Path) -> Iterator[h5py.File]:
    """It is on disk once the block has ended."""
    with path.open("w+b") as raw:
        with h5py.File(raw, "w") as file:
            yield file
        raw.flush()
        os.fsync(raw.fileno())


def open_file(path: Path) -> h5py.File:
    # Some cluster file systems have no locks, and these files are never changed in place.
    return h5py.File(path, "r", locking=False)


def _arrays(file: h5py.File) -> tuple[Any, Any]:
    features = next((file[name] for name in _NAMES_OF_FEATURES if name in file), None)
    parts = features, file.get("coords")
    if not all(isinstance(part, h5py.Dataset) and part.ndim == 2 for part in parts):
        raise ValueError(f"{file.filename} lacks features (N, D) or coords (N, 2)")
    return parts


def _geometry(file: h5py.File) -> tuple[int, int]:
    """TRIDENT's `patch_size` means something else, so that layout and STAMP's have their own."""
    if "read_size" in file.attrs:
        return int(file.attrs["read_level"]), int(file.attrs["read_size"])
    coords = file["coords"].attrs
    return int(coords["patch_level"]), int(coords["patch_size"])


def _attributes(file: h5py.File) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}
