"""CLAM's `h5_files/ID.h5` and `pt_files/ID.pt`. Its training reads only the second."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.engine.outputs.labels import Labels
from wsiprof.engine.outputs.layout import ForeignFileError, SlideEmbeddings
from wsiprof.system.atomic import written_whole

H5_FILES, _PT_FILES = "h5_files", "pt_files"


class ClamLayout(Hdf5Layout):
    """As in CLAM, the tensor comes last, so an HDF5 file that lacks it is not finished."""

    stands_in = True

    def path(self, folder: Path, slide_id: str) -> Path:
        return super().path(folder / H5_FILES, slide_id)

    def files_in(self, folder: Path) -> list[Path]:
        tensors = (folder / _PT_FILES).glob("[!.]*.pt")
        named = {self.path(folder, tensor.stem) for tensor in tensors}
        return sorted(named.union(super().files_in(folder / H5_FILES)))

    def companions(self, path: Path) -> list[Path]:
        return [path.parent.with_name(_PT_FILES) / f"{path.stem}.pt"]

    def read_labels(self, path: Path) -> Labels:
        (tensor,) = self.companions(path)
        if tensor.exists() and not path.exists():
            reason = f"it cannot be checked without {H5_FILES}/{path.name}, which has its coords"
            raise ForeignFileError(tensor, reason, has_features=True)
        return super().read_labels(path)

    @contextmanager
    def writing_others(self, path: Path, embeddings: SlideEmbeddings) -> Iterator[None]:
        import torch  # The recorder reads these files too, and must not wait for torch.

        (tensor,) = self.companions(path)
        tensor.parent.mkdir(exist_ok=True)
        with written_whole(tensor) as partial:
            with partial.open("wb") as file:
                features = torch.from_numpy(np.asarray(embeddings.rows[embeddings.order]))
                try:
                    torch.save(features, file)
                except RuntimeError as error:  # Which is how it words a full disk.
                    raise error.__context__ or OSError(str(error)) from None
                file.flush()
                os.fsync(file.fileno())
            yield

    def _coords(self, embeddings: SlideEmbeddings) -> Any:
        return embeddings.coords.astype(np.int32)
