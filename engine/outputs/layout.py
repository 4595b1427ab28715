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

#: Subfolders, so that nothing which reads the folder's own files meets one of these.
PARTIAL, OUTDATED = "partial", "outdated"
#: A slide's features may be larger than memory.
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class SlideEmbeddings:
    """`rows[order]` are the features of the tiles at `coords`. `attributes` make the `Labels`."""

    slide: Slide
    rows: Features
    order: Ints
    coords: Ints
    attributes: dict[str, Any]


class ForeignFileError(InputError):
    """Another program wrote the file, or it is damaged. It may hold no features at all."""

    def __init__(self, path: Path, reason: str, has_features: bool) -> None:
        super().__init__(
            f"cannot add to {path}: {reason}; move it away, or choose another --embeddings folder"
        )
        self.has_features = has_features


class OutputLayout(Protocol):
    """A module with these functions, and a row in `layouts.py`."""

    def path(self, folder: Path, slide_id: str) -> Path:
        """The file whose presence says that the slide is done."""

    def files_in(self, folder: Path) -> list[Path]:
        """Every such file, in a fixed order."""

    def write(self, path: Path, embeddings: SlideEmbeddings) -> None:
        """To a scratch `path`, which the caller renames once it is safely on disk."""

    def read_labels(self, path: Path) -> Labels:
        """Raises `ForeignFileError`, or `FileNotFoundError` for one that has just been moved."""

    def read_attributes(self, path: Path) -> dict[str, Any]:
        """Whatever the file says of itself, even if another program wrote it."""

    def opened(self, path: Path) -> AbstractContextManager[tuple[Any, Any]]:
        """The features and the coordinates, as arrays that may be read lazily, or a ValueError."""


def is_finite(layout: OutputLayout, path: Path) -> bool:
    with layout.opened(path) as (features, _):
        starts = range(0, len(features), ROWS_AT_ONCE)
        return all(np.isfinite(features[at : at + ROWS_AT_ONCE]).all() for at in starts)


def set_aside(path: Path, folder: Path, subfolder: str = OUTDATED) -> None:
    target = folder / subfolder / path.relative_to(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)
