"""What an output layout must do. The rest of this package works with any that does."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsiprof.engine.outputs.labels import Labels
from wsiprof.engine.slides.header import Features, Ints
from wsiprof.errors import InputError
from wsiprof.events.facts import Slide
from wsiprof.settings import Settings

#: Subfolders, so that nothing which reads the folder's own files meets one of these.
PARTIAL, OUTDATED = "partial", "outdated"
#: For the files of a tool that are done again. Unlike those two, it is never cleared.
REPLACED = "replaced"
#: A slide's features may be larger than memory.
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class SlideEmbeddings:
    """`rows[order]` are the features of the tiles at `coords`. `attributes` make the `Labels`.

    `settings` are the model's own, and `stated` has the attributes of any given coordinates.
    """

    slide: Slide
    rows: Features
    order: Ints
    coords: Ints
    attributes: dict[str, Any]
    settings: Settings
    stated: dict[str, Any]


class ForeignFileError(InputError):
    """Another program wrote the file, or it is damaged. It may hold no features at all."""

    def __init__(self, path: Path, reason: str, has_features: bool) -> None:
        super().__init__(
            f"cannot add to {path}: {reason}; move it away, or choose another --embeddings folder"
        )
        self.has_features = has_features


class OutputLayout(Protocol):
    """Each has a row in `layouts.py`. Its features are stored as `dtype`."""

    dtype: type[np.floating[Any]]

    def path(self, folder: Path, slide_id: str) -> Path:
        """The file whose presence says that the slide is done."""

    def files_in(self, folder: Path) -> list[Path]:
        """Every such file, in a fixed order."""

    def write(self, path: Path, embeddings: SlideEmbeddings) -> None:
        """To a scratch `path`, which the caller renames once it is safely on disk."""

    def read_labels(self, path: Path) -> Labels:
        """Raises `ForeignFileError`, or `FileNotFoundError` for one that has just been moved."""

    def companions(self, path: Path) -> list[Path]:
        """Files that hold the same features, and are moved and replaced with `path`."""

    def writing_others(
        self, path: Path, embeddings: SlideEmbeddings
    ) -> AbstractContextManager[None]:
        """Writes whatever goes with a whole slide, and names it if the block ends well."""


def set_aside(layout: OutputLayout, path: Path, folder: Path, subfolder: str = OUTDATED) -> None:
    for each in filter(Path.exists, (*layout.companions(path), path)):
        target = folder / subfolder / each.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        each.replace(target)
