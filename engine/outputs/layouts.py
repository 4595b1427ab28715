"""The output layouts that there are."""

from pathlib import Path

from wsiprof.engine.outputs import clam_h5
from wsiprof.engine.outputs.layout import OutputLayout
from wsiprof.settings import Settings

#: By the suffix of their files.
LAYOUTS: dict[str, OutputLayout] = {clam_h5.SUFFIX: clam_h5}


def layout_for(settings: Settings) -> OutputLayout:
    """The one that a run saves in."""
    return clam_h5


def layout_of(path: Path) -> OutputLayout:
    """The one that a saved file is in."""
    if path.suffix not in LAYOUTS:
        raise ValueError(f"{path.name} is not a file of embeddings")
    return LAYOUTS[path.suffix]
