"""Keeping tiles alike where files of coordinates, and not the settings, give their size."""

from collections.abc import Mapping
from pathlib import Path

from wsiprof.engine.outputs.labels import Labels
from wsiprof.events.facts import Slide

# Scanners' spacings at one magnification differ by up to a fifth, and magnifications by two.
_MOST_RATIO = 1.4


class TileScales:
    """A slide fits in if its tiles have a neighbour's spacing, or a neighbour's level and size.

    The latter is what `--level` gives too, and what CLAM does with slides of two magnifications.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[int, int], float | None], Path] = {}

    @property
    def knows_any(self) -> bool:
        return bool(self._known)

    def add_files(self, files: Mapping[Path, Labels]) -> None:
        self._known |= {(each.geometry, each.mpp): path for path, each in files.items()}

    def add(self, slide: Slide, path: Path) -> None:
        self._known.setdefault(((slide.level, slide.read_edge), slide.tile_mpp), path)

    def contrast(self, slide: Slide) -> str | None:
        """Says how the spacing differs, unless some neighbour has it or none can be compared."""
        others = {mpp: path for (_, mpp), path in self._known.items() if mpp}
        if not (ours := slide.tile_mpp) or not others:
            return None
        if any(max(mpp / ours, ours / mpp) <= _MOST_RATIO for mpp in others):
            return None
        theirs, path = next(iter(others.items()))
        return f"has coordinates for tiles of {ours:.3g} µm/px, and {path} has {theirs:.3g}"

    def has_geometry(self, slide: Slide) -> bool:
        return any(geometry == (slide.level, slide.read_edge) for geometry, _ in self._known)
