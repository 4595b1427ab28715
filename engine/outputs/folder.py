"""Keeping a folder's embeddings alike, also where several runs write to it at once."""

import json
import random
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from wsiprof.engine.outputs.hdf5 import is_finite
from wsiprof.engine.outputs.labels import Labels
from wsiprof.engine.outputs.layout import (
    OUTDATED,
    PARTIAL,
    ForeignFileError,
    OutputLayout,
    set_aside,
)
from wsiprof.engine.outputs.recipe import (
    PRECISION,
    Recipe,
    describe_difference,
    differing,
    refuse_unlike,
)
from wsiprof.errors import InputError
from wsiprof.inputs.slide_stamps import file_stamp
from wsiprof.system.presence import NOTES, Presence, remove_if_empty, said_by_living, write_note

# Every run keeps the folder alike, so some files stand for all of them.
_SAMPLED_FILES = 200
_BY_RANGE = ("fp16", "autocast-fp16", "bf16", "autocast-bf16", "fp32")
_ANNOUNCEMENTS = 4
_CHECKED = "checked"


class EmbeddingsFolder:
    """Raises `InputError` unless files of this `recipe` may go into the folder.

    The files of the ids in `replaced` are to be written anew, so they need not be alike.
    `examples` are files that must be checked, whichever others are. A tool's own files are alike if
    they `passed_check` in this run, or in one with the same recipe.
    """

    def __init__(
        self,
        path: str,
        layout: OutputLayout,
        recipe: Recipe,
        replaced: Iterable[str] = (),
        examples: Iterable[str] = (),
        passed_check: bool = False,
    ) -> None:
        self.path, self.layout, self._recipe = Path(path), layout, recipe
        self._is_new = not self.path.exists()
        self._replaced = {self.file(id) for id in replaced}
        #: The stamps of the files that must make way.
        self.unlike: dict[Path, list[int] | None] = {}
        # First, so that of two runs at least one sees the other, or else the files that it left.
        self._presence = self._announce()
        try:
            if passed_check:
                write_note(self.path / NOTES / _CHECKED, json.dumps(recipe).encode())
            self._check_files(examples)
        except BaseException:
            self.close()
            raise

    def file(self, slide_id: str, subfolder: str = "") -> Path:
        return self.layout.path(self.path / subfolder, slide_id)

    def close(self) -> None:
        self._presence.close()
        remove_if_empty(self._presence.path.parent)

    def discard(self) -> None:
        """For a run that was refused, which must leave no trace."""
        if self._is_new:
            with suppress(OSError):
                self.path.rmdir()

    def sample_files(self, examples: Iterable[str] = ()) -> dict[Path, Labels]:
        """Some of the files that are to stay, as they are now."""
        kept = [path for path in self.layout.files_in(self.path) if path not in self._replaced]
        sampled = [*map(Path, examples), *kept[:: len(kept) // _SAMPLED_FILES + 1]]
        return {path: labels for path in sampled if (labels := self._labels(path))}

    def make_way(self) -> int:
        """Before the first whole file is saved, since a run that stops would leave a mixture."""
        unlike, self.unlike, moved = self.unlike, {}, 0
        for path, stamp in unlike.items():
            with suppress(FileNotFoundError):  # Other lanes and ranks are doing the same.
                if file_stamp(path) == stamp:
                    set_aside(self.layout, path, self.path)
                    moved += 1
        return moved

    def clear_superseded(self, slide_id: str) -> None:
        """Once the slide has a whole file."""
        for subfolder in (PARTIAL, OUTDATED):
            path = self.file(slide_id, subfolder)
            for each in (path, *self.layout.companions(path)):
                with suppress(OSError):
                    each.unlink()
                    for emptied in each.relative_to(self.path).parents[:-1]:
                        (self.path / emptied).rmdir()

    def precisions(self) -> set[str]:
        """Those of the files that are to stay, and of the other runs that are writing here."""
        recipes = [*(labels.recipe for labels in self.sample_files().values())]
        recipes += self._living(self._presence.path)
        return {recipe[PRECISION] for recipe in recipes if PRECISION in recipe}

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
        return next(filter(self._differences, self._living(ours)), None)

    def _living(self, ours: Path) -> Iterator[Recipe]:
        for path in ours.parent.glob("[!.]*"):
            if (recipe := said_by_living(path, ours)) is not None:
                yield recipe
            else:
                with suppress(OSError):
                    path.unlink()

    def _check_files(self, examples: Iterable[str]) -> None:
        files = self.sample_files(examples)
        foreign = (path for path, labels in files.items() if labels.needs_check)
        if (path := next(foreign, None)) and not self._has_passed_check():
            raise InputError(
                f"{path} is the tool's own, and has not been checked against this run; give some"
                " of the slides that it has finished too, with --resume, or choose another"
                " --embeddings folder"
            )
        recipes = {path: labels.recipe for path, labels in files.items() if not labels.foreign}
        refuse_unlike(recipes, self._recipe, self._differences, forced=bool(self._replaced))
        for path in self._replaced:
            if not any(map(Path.exists, (path, *self.layout.companions(path)))):
                continue
            stamp = file_stamp(path)
            with suppress(ForeignFileError):
                labels = self._labels(path)
                if not labels or not (labels.foreign or differing(labels.recipe, self._recipe)):
                    continue
            self.unlike[path] = stamp

    def _has_passed_check(self) -> bool:
        with suppress(OSError, ValueError):
            return not differing(
                json.loads((self.path / NOTES / _CHECKED).read_bytes()), self._recipe
            )
        return False

    def _labels(self, path: Path) -> Labels | None:
        """None for a file that has gone, or that holds no features."""
        try:
            return self.layout.read_labels(path)
        except FileNotFoundError:
            return None
        except ForeignFileError as error:
            if error.has_features:
                raise
            return None

    def _differences(self, saved: Recipe) -> list[str]:
        """Once a slide has overflowed, the precisions of a wider range may join the folder's."""
        names = differing(saved, self._recipe)
        if names == [PRECISION] and "fp8" not in (saved[PRECISION], self._recipe[PRECISION]):
            lower = min(saved[PRECISION], self._recipe[PRECISION], key=_BY_RANGE.index)
            if _overflow_note(self.path, lower).exists():
                return []
            if lower == saved[PRECISION] and self._holds_overflow:
                note_overflow(self.path, lower)
                return []
        return names

    @cached_property
    def _holds_overflow(self) -> bool:
        """Version 0.1 saved such a slide, and left no note."""
        for path in self.layout.files_in(self.path):
            with suppress(InputError, OSError, ValueError):
                labels = self.layout.read_labels(path)
                if not (labels.vouched or labels.foreign or is_finite(path)):
                    return True
        return False


def note_overflow(folder: Path, precision: str) -> None:
    if precision != _BY_RANGE[-1]:
        write_note(_overflow_note(folder, precision), b"")


def _overflow_note(folder: Path, precision: str) -> Path:
    return folder / NOTES / f"overflowed-in-{precision}"
