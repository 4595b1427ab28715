"""Keeping a folder's embeddings alike, also where several runs write to it at once."""

import random
import time
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from wsiprof.engine.outputs import files, paths
from wsiprof.engine.outputs.recipe import (
    PRECISION,
    Recipe,
    describe_difference,
    differing,
    how_to_continue,
)
from wsiprof.errors import InputError
from wsiprof.inputs.slide_stamps import file_stamp
from wsiprof.system.presence import NOTES, Presence, remove_if_empty, said_by_living, write_note

# Every run keeps the folder alike, so some files stand for all of them.
_SAMPLED_FILES = 200
_BY_RANGE = ("fp16", "bf16", "fp32")
_ANNOUNCEMENTS = 4


class EmbeddingsFolder:
    """Raises `InputError` unless files of this `recipe` may go into the folder.

    The files of the ids in `replaced` are to be written anew, so they need not be alike.
    `examples` are files that must be checked, whichever others are.
    """

    def __init__(
        self,
        path: str,
        recipe: Recipe,
        replaced: Iterable[str] = (),
        examples: Iterable[str] = (),
    ) -> None:
        self.path, self._recipe = Path(path), recipe
        self._is_new = not self.path.exists()
        self._unlike: dict[Path, list[int] | None] = {}
        # First, so that of two runs at least one sees the other, or else the files that it left.
        self._presence = self._announce()
        try:
            self._check_files({paths.file_path(path, id) for id in replaced}, examples)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._presence.close()
        remove_if_empty(self._presence.path.parent)

    def discard(self) -> None:
        """For a run that was refused, which must leave no trace."""
        if self._is_new:
            with suppress(OSError):
                self.path.rmdir()

    def make_way(self) -> None:
        """Before the first whole file is saved, since a run that stops would leave a mixture."""
        for path, stamp in self._unlike.items():
            with suppress(FileNotFoundError):  # Other lanes and ranks are doing the same.
                if file_stamp(path) == stamp:
                    paths.set_aside(path)
        self._unlike = {}

    def clear_superseded(self, slide_id: str) -> None:
        """Once the slide has a whole file."""
        for subfolder in (paths.PARTIAL, paths.OUTDATED):
            with suppress(OSError):
                paths.file_path(self.path, slide_id, subfolder).unlink()
                (self.path / subfolder).rmdir()

    def _announce(self) -> Presence:
        runs = self.path / NOTES / "runs"
        for tries_left in reversed(range(_ANNOUNCEMENTS)):
            presence = Presence(runs / uuid.uuid4().hex, self._recipe)
            if (rival := self._rival(presence.path)) is None:
                return presence
            # Two that began together each see the other, and the first to try again goes on.
            presence.close()
            time.sleep(random.uniform(0, 0.3) if tries_left else 0)
        assert rival is not None
        difference = describe_difference(rival, self._recipe, differing(rival, self._recipe))
        raise InputError(
            f"another run or lane is writing unlike embeddings to {self.path} ({difference}); give"
            " both the same settings, or choose another --embeddings folder"
        )

    def _rival(self, ours: Path) -> Recipe | None:
        for path in ours.parent.glob("[!.]*"):
            recipe: Recipe | None = said_by_living(path, ours)
            if recipe is None:
                with suppress(OSError):
                    path.unlink()
            elif self._differences(recipe):
                return recipe
        return None

    def _check_files(self, replaced: Collection[Path], examples: Iterable[str]) -> None:
        present = paths.files_in(self.path)
        kept = [path for path in present if path not in replaced]
        for path in [*map(Path, examples), *kept[:: len(kept) // _SAMPLED_FILES + 1]]:
            self._refuse_if_unlike(path)
        for path in [path for path in present if path in replaced]:
            stamp = file_stamp(path)
            try:
                self._refuse_if_unlike(path)
            except InputError:
                self._unlike[path] = stamp

    def _refuse_if_unlike(self, path: Path) -> None:
        try:
            saved = files.read_labels(path).recipe
        except FileNotFoundError:
            return
        except files.ForeignFileError as error:
            if error.has_features:
                raise
            return
        refuse_unlike(path, saved, self._recipe, self._differences(saved))

    def _differences(self, saved: Recipe) -> list[str]:
        """Once a slide has overflowed, the precisions of a wider range may join the folder's."""
        names = differing(saved, self._recipe)
        if names == [PRECISION]:
            lower = min(saved[PRECISION], self._recipe[PRECISION], key=_BY_RANGE.index)
            raised = lower == saved[PRECISION]
            if _overflow_note(self.path, lower).exists() or (
                raised and self._holds_overflow(lower)
            ):
                return []
        return names

    def _holds_overflow(self, precision: str) -> bool:
        """Version 0.1 saved such a slide, and left no note."""
        for path in paths.files_in(self.path):
            with suppress(InputError, OSError):
                if not files.read_labels(path).vouched and not files.is_finite(path):
                    note_overflow(self.path, precision)
                    return True
        return False


def refuse_unlike(path: Path, saved: Recipe, wanted: Recipe, names: list[str]) -> None:
    """`names` are those in which the two recipes differ."""
    if names:
        raise InputError(
            f"{path} was made differently ({describe_difference(saved, wanted, names)}); continue"
            f" the folder {how_to_continue(saved, names)}, replace every file in it with --force"
            " and no --resume, or choose another --embeddings folder"
        )


def note_overflow(folder: str | Path, precision: str) -> None:
    if precision != _BY_RANGE[-1]:
        write_note(_overflow_note(folder, precision), b"")


def _overflow_note(folder: str | Path, precision: str) -> Path:
    return Path(folder, NOTES, f"overflowed-in-{precision}")
