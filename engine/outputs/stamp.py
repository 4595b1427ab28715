"""STAMP's `ID.h5`, whose `feats` are in half precision and whose `coords` are in micrometres."""

import h5py
import numpy as np

from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.engine.outputs.layout import SlideEmbeddings
from wsiprof.per_model import encoder_name

# The first release with these attributes. STAMP refuses a file that claims a later one than itself.
_VERSION = "2.1.0"


class StampLayout(Hdf5Layout):
    dtype = np.float16
    dataset = "feats"
    stands_in = True

    def _describe(self, file: h5py.File, embeddings: SlideEmbeddings) -> None:
        slide, settings = embeddings.slide, embeddings.settings
        assert slide.slide_mpp and settings.patch_size
        edge = slide.read_edge * slide.slide_mpp
        if settings.target_mpp and not settings.coords:  # STAMP states what it was asked for.
            edge = round(settings.patch_size * settings.target_mpp, 6)
        file.create_dataset("coords", data=(embeddings.coords * slide.slide_mpp).astype(np.float32))
        # STAMP would take a `tile_size` for micrometres.
        file.attrs["model_tile_size"] = file.attrs.pop("tile_size")
        file.attrs.update(
            unit="um",
            tile_size_um=edge,
            tile_size_px=settings.patch_size,
            extractor=encoder_name(settings),
            stamp_version=_VERSION,
            code_hash="wsiprof",
            feat_type="tile",
            read_level=slide.level,
            read_size=slide.read_edge,
        )
