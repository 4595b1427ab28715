"""The output layouts that there are."""

from pathlib import Path

from wsiprof.engine.outputs.clam import ClamLayout
from wsiprof.engine.outputs.hdf5 import Hdf5Layout
from wsiprof.engine.outputs.layout import OutputLayout
from wsiprof.engine.outputs.stamp import StampLayout
from wsiprof.engine.outputs.trident import TridentLayout
from wsiprof.per_model import per_model
from wsiprof.settings import Settings

#: By the value of --like.
LAYOUTS: dict[str | None, OutputLayout] = {
    None: Hdf5Layout(),
    "clam": ClamLayout(),
    "trident": TridentLayout(),
    "stamp": StampLayout(),
}


def layout_for(settings: Settings) -> OutputLayout:
    return LAYOUTS[settings.like]


def features_folder(settings: Settings) -> Path:
    """Where one model's HDF5 files lie, which for CLAM is within its --embeddings folder."""
    return layout_for(settings).path(Path(settings.embeddings or ""), "any").parent


def folders_of(settings: Settings) -> list[Path]:
    """One for each of the run's models, if it saves."""
    return [Path(each.embeddings) for each in per_model(settings) if each.embeddings]
