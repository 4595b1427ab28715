"""How the tasks of one launch keep off each other's slides, with no lock and no server.

A claim is a file that only one task can create, named for the slide's id and numbered from 0. A
task takes a slide over from a killed one by creating the next number. Whatever cannot be read or
written here counts as unclaimed, so the worst outcome is that a slide is done twice.

Most launchers may give a later launch the same id, so a claim of a task that has ended holds only
while what it says can still be true.
"""

import hashlib
import itertools
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from wsiprof.errors import InputError
from wsiprof.inputs.slide_files import original_of
from wsiprof.inputs.slide_names import SlideEntry, id_key
from wsiprof.inputs.slide_stamps import slide_contents
from wsiprof.system.presence import (
    NOTES,
    Presence,
    is_silent,
    remove_if_empty,
    said_by_living,
    write_note,
)

_FORGOTTEN_SECONDS = 30 * 24 * 3600

#: `taken` means just now, and `ours` earlier. The other two are another task's.
Standing = Literal["taken", "ours", "busy", "finished"]


class _Claim(msgspec.Struct):
    launch: str
    rank: int
    attempt: str
    path: str
    contents: str | None
    settings: str


@dataclass(frozen=True)
class Claims:
    """One task's view. `attempt` tells it from an earlier one that was requeued under its rank.

    `home` is the folder that the tasks share: that of the embeddings, or else of the sessions.
    `settings` is a digest of those that decide what is done to a slide. A launch `is_unique` if
    no other can have its id.
    """

    home: str
    launch: str
    rank: int
    ranks: int
    attempt: str
    settings: str = ""
    is_unique: bool = False

    @property
    def folder(self) -> Path:
        return Path(self.home, NOTES, "claims", self.launch)

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """This task's claims hold only inside this block. The last task out clears them all."""
        self._forget_old_launches()
        ended = self.folder / f"ended-{self.rank}"
        ended.unlink(missing_ok=True)
        presence = Presence(self._presence(self.rank), self.attempt)
        try:
            if not self.is_unique:
                self._forget_failures()
            yield
        finally:
            presence.close()
            with suppress(OSError):
                write_note(ended, b"")
                if all((self.folder / f"ended-{rank}").exists() for rank in range(self.ranks)):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    remove_if_empty(self.folder.parent)

    def take(self, slide: SlideEntry) -> Standing:
        """Raises `InputError` if another task has the same id for a different slide."""
        while True:
            latest, free = self._latest(slide)
            if latest and (standing := self._standing(slide, latest)):
                return standing
            path, contents = str(original_of(slide.path)), slide_contents(slide.path)
            claim = _Claim(self.launch, self.rank, self.attempt, path, contents, self.settings)
            try:
                with free.open("xb") as file:
                    file.write(msgspec.json.encode(claim))
            except FileExistsError:
                time.sleep(0.01)  # Another task was quicker.
                continue
            except OSError:
                with suppress(OSError):  # An empty claim would keep this task off the slide too.
                    free.unlink()
            return "taken"

    def finish(self, slide: SlideEntry, output: Path | None = None) -> None:
        """With an `output`, the slide counts as finished only while that file is there."""
        with suppress(OSError):
            note = os.fsencode(os.path.relpath(output, self.home)) if output else b"."
            write_note(self._outcome(slide, self.attempt, "finished"), note)

    def fail(self, slide: SlideEntry) -> None:
        """Other tasks then leave the slide, since this task's exit code tells of it."""
        with suppress(OSError):
            self._outcome(slide, self.attempt, "failed").touch()

    def holder(self, slide: SlideEntry) -> int | None:
        """The rank that claimed this id last, if any did with these settings."""
        latest, _ = self._latest(slide)
        claim = _read(latest) if latest else None
        return claim.rank if claim and claim.settings == self.settings else None

    def has_seen_a_peer(self) -> bool:
        others = (rank for rank in range(self.ranks) if rank != self.rank)
        names = (name for rank in others for name in (f"task-{rank}", f"ended-{rank}"))
        return any((self.folder / name).exists() for name in names)

    def _standing(self, slide: SlideEntry, path: Path) -> Standing | None:
        """None if the claim at `path` no longer holds."""
        ours = self._presence(self.rank)
        if (claim := _read(path)) is None:  # It is being written, or its writer was killed.
            return None if is_silent(path, ours) else "busy"
        if claim.attempt == self.attempt:
            return "ours"
        if claim.rank == self.rank:  # This task's exit code replaces that of its earlier attempt.
            return None
        # Asked first, or a task might finish the slide and end between the two questions.
        lives = said_by_living(self._presence(claim.rank), ours) == claim.attempt
        is_settled = self._is_settled(slide, claim.attempt)
        if lives or (is_settled and not _is_there(self._outcome(slide, claim.attempt, "failed"))):
            _refuse_namesake(slide, claim)
        if lives:
            return "finished" if is_settled else "busy"
        is_current = claim.settings == self.settings and claim.contents == slide_contents(
            slide.path
        )
        return "finished" if is_settled and is_current else None

    def _is_settled(self, slide: SlideEntry, attempt: str) -> bool:
        with suppress(OSError):
            output = self._outcome(slide, attempt, "finished").read_bytes()
            return Path(self.home, os.fsdecode(output)).exists()
        return _is_there(self._outcome(slide, attempt, "failed"))

    def _latest(self, slide: SlideEntry) -> tuple[Path | None, Path]:
        """The last claim on this id, and the name for the next."""
        names = (self.folder / f"{_key(slide)}.{number}" for number in itertools.count())
        latest = None
        while _is_there(name := next(names)):
            latest = name
        return latest, name

    def _outcome(self, slide: SlideEntry, attempt: str, word: str) -> Path:
        return self.folder / f"{_key(slide)}.{attempt}.{word}"

    def _presence(self, rank: int) -> Path:
        return self.folder / f"task-{rank}"

    def _forget_failures(self) -> None:
        """Of tasks that have ended already, as those may be an earlier launch's."""
        ours = self._presence(self.rank)
        living = {said_by_living(task, ours) for task in self.folder.glob("task-*")}
        for failure in self.folder.glob("*.failed"):
            if failure.name.split(".")[1] not in living:
                failure.unlink(missing_ok=True)

    def _forget_old_launches(self) -> None:
        """Those of which a task was killed, or never ran."""
        with suppress(OSError):
            for launch in self.folder.parent.iterdir():
                if time.time() - launch.stat().st_mtime > _FORGOTTEN_SECONDS:
                    shutil.rmtree(launch, ignore_errors=True)


class Relief:
    """Finds the slides of other tasks' shares that nobody is doing."""

    def __init__(self, claims: Claims, slides: Iterable[SlideEntry]) -> None:
        self._claims = claims
        self._untried = deque(slides)
        # Slides that a living task had when they were last tried. It may since have been killed.
        self._busy: list[SlideEntry] = []

    def leaves(self, slide: SlideEntry) -> bool:
        """Whether another task has the slide. If none has, it is now this one's."""
        standing = self._claims.take(slide)
        if standing == "busy":
            self._busy.append(slide)
        return standing in ("busy", "finished")

    def next_slide(self) -> SlideEntry | None:
        if (slide := self._first_free()) is None:
            self._untried, self._busy = deque(self._busy), []
            slide = self._first_free()
        return slide

    def _first_free(self) -> SlideEntry | None:
        while self._untried:
            slide = self._untried.popleft()
            try:
                standing = self._claims.take(slide)
            except InputError:
                return slide  # It will fail when it is taken again to be tiled.
            if standing == "taken":
                return slide
            if standing == "busy":
                self._busy.append(slide)
        return None


def _key(slide: SlideEntry) -> str:
    return hashlib.sha256(id_key(slide.id).encode(errors="replace")).hexdigest()[:24]


def _is_there(path: Path) -> bool:
    try:
        path.stat()
    except OSError:
        return False
    return True


def _read(path: Path) -> _Claim | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Claim)
    except (OSError, msgspec.DecodeError):
        return None


def _refuse_namesake(slide: SlideEntry, claim: _Claim) -> None:
    """Tasks may each have a copy of one slide on their own machine's disk."""
    path = str(original_of(slide.path))
    if path != claim.path and (not claim.contents or slide_contents(slide.path) != claim.contents):
        raise InputError(
            f"{path} has the id {slide.id!r}, which rank {claim.rank} has taken for {claim.path};"
            " rename one, or give each its own sample_id in a --manifest"
        )
