"""Saving embeddings off the loop. Only a whole, finite and current file gets its final name."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsiprof.engine.outputs import files, paths
from wsiprof.engine.outputs.folder import EmbeddingsFolder, note_overflow
from wsiprof.engine.outputs.provenance import Provenance, has_changed
from wsiprof.engine.outputs.recipe import encoding_recipe, tiling_recipe
from wsiprof.engine.slides.header import Features, Ints
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import EmbeddingsSaved, Emit, Event, RunClock, SlideFailed
from wsiprof.events.facts import Engine, Slide
from wsiprof.settings import Settings
from wsiprof.system.atomic import written_whole
from wsiprof.units import plural

# Past this many unwritten batches the loop waits, and the wait is charged to the write stage.
_MAX_PENDING = 256


class TiledSlide(Protocol):
    """What a slide's file needs besides its features."""

    @property
    def number(self) -> int: ...
    @property
    def facts(self) -> Slide: ...
    @property
    def coords(self) -> Ints: ...
    @property
    def provenance(self) -> Provenance | None: ...


class _Spool:
    """One slide's rows in the order that they arrive, in a file with no name to leave behind."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by the writer)
        self.indices: list[Ints] = []
        self.not_finite = 0


class EmbeddingWriter:
    """Slides arrive one after another: `add` each batch, then `finish` the slide.

    Raises `InputError` at once if the folder holds unlike embeddings. `ids` are those of all the
    slides that were given, and `examples` are files that --resume has found.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        width: int,
        clock: RunClock,
        emit: Emit,
        ids: Iterable[str],
        examples: Iterable[str] = (),
    ) -> None:
        assert settings.embeddings is not None and engine.precision is not None
        self._folder_name = settings.embeddings
        self._precision, self._width = engine.precision, width
        self._replaces = settings.force and not settings.resume
        self._clock = clock
        self._emit = emit
        encoding = encoding_recipe(settings, engine, width)
        self._attributes = files.run_attributes(settings, engine, encoding)
        recipe, replaced = {**tiling_recipe(settings), **encoding}, ids if self._replaces else ()
        try:
            self._folder = EmbeddingsFolder(settings.embeddings, recipe, replaced, examples)
        except OSError as error:
            raise self._no_room(error) from None
        self._thread = ThreadPoolExecutor(1, "embeddings")
        self._pending: deque[Future[Event | None]] = deque()
        self._spool: _Spool | None = None
        self._is_broken = False

    def __enter__(self) -> "EmbeddingWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Wait for finished slides to be saved. An unfinished one leaves nothing."""
        try:
            self._settle(keep=0)
        finally:
            self._thread.shutdown(cancel_futures=True)
            if self._spool:
                with suppress(OSError):  # Closing flushes, and the disk may be full.
                    self._spool.file.close()
            self._folder.close()
            if isinstance(error, InputError):
                self._folder.discard()

    def add(self, indices: Ints, features: Features) -> None:
        self._submit(self._append, indices, features)

    def finish(self, slide: TiledSlide) -> None:
        """A slide with no tiles may be finished at any time, and gets an empty file."""
        self._submit(self._finish, slide)

    def _submit(self, work: Callable[..., Event | None], *arguments: Any) -> None:
        self._pending.append(self._thread.submit(self._unless_broken, work, *arguments))
        self._settle(keep=_MAX_PENDING)

    def _unless_broken(self, work: Callable[..., Event | None], *arguments: Any) -> Event | None:
        """After a failed write the spool lacks rows, even if room has been made since."""
        if self._is_broken:
            return None
        self._is_broken = True
        event = work(*arguments)
        self._is_broken = False
        return event

    def _settle(self, keep: int) -> None:
        while self._pending and (len(self._pending) > keep or self._pending[0].done()):
            try:
                event = self._pending.popleft().result()
            except OSError as error:
                raise self._no_room(error) from None
            if event:
                self._emit(event)

    def _no_room(self, error: OSError) -> RunError:
        return RunError(
            f"cannot write embeddings in {self._folder_name}: {first_line(error)}; make room, then"
            " go on with --resume"
        )

    def _append(self, indices: Ints, features: Features) -> None:
        if features.shape != (len(indices), self._width):
            raise RunError(
                f"the model gave an output of shape {features.shape} for"
                f" {plural(len(indices), 'tile')}, where each had {self._width} values before"
            )
        if self._spool is None:
            self._spool = _Spool(self._folder.path)
        self._spool.indices.append(indices)
        self._spool.not_finite += int((~np.isfinite(features)).any(axis=1).sum())
        self._spool.file.write(features.tobytes())

    def _finish(self, slide: TiledSlide) -> Event | None:
        if not slide.facts.tiles:
            return self._save(slide, np.empty(0, np.int64), np.empty((0, self._width), np.float32))
        spool, self._spool = self._spool, None
        if spool is None:
            return None
        with spool.file:
            indices = np.concatenate(spool.indices)
            if not len(indices):
                return None
            if spool.not_finite:
                return self._overflowed(slide, spool.not_finite)
            spool.file.flush()
            shape = (len(indices), self._width)
            return self._save(slide, indices, np.memmap(spool.file, np.float32, "r", shape=shape))

    def _save(self, slide: TiledSlide, indices: Ints, rows: Features) -> Event:
        facts, provenance, folder = slide.facts, slide.provenance, self._folder
        assert provenance is not None
        if has_changed(facts.path, provenance.inputs):
            return self._failed(slide, "changed or vanished while it was read; run it again")
        complete = len(indices) == (facts.tiles_available or facts.tiles)
        path = paths.file_path(folder.path, facts.id, "" if complete else paths.PARTIAL)
        if complete and not self._replaces and _is_of_another_slide(path, slide):
            return self._failed(slide, f"has the id of another slide, which has just taken {path}")
        path.parent.mkdir(exist_ok=True)
        attributes = self._attributes | files.slide_attributes(facts, provenance, complete)
        order = np.argsort(indices)
        with written_whole(path) as partial:
            files.write_file(partial, rows, order, slide.coords[indices[order]], facts, attributes)
            if complete:
                folder.make_way()
        if complete:
            folder.clear_superseded(facts.id)
        return EmbeddingsSaved(
            t=self._clock.now(), slide=slide.number, path=str(path), tiles=len(indices)
        )

    def _overflowed(self, slide: TiledSlide, tiles: int) -> Event:
        note_overflow(self._folder.path, self._precision)
        advice = "if the model overflows, run again with --resume --precision fp32"
        if self._precision == "fp32":
            advice = "check the model and its weights"
        problem = f"gives NaN or infinity for {plural(tiles, 'tile')} in {self._precision}"
        return self._failed(slide, f"{problem}, so it was not saved; {advice}")

    def _failed(self, slide: TiledSlide, problem: str) -> Event:
        message = f"{Path(slide.facts.path).name} {problem}"
        return SlideFailed(t=self._clock.now(), slide=slide.number, message=message)


def _is_of_another_slide(path: Path, slide: TiledSlide) -> bool:
    """Two runs at once may each have a slide of one id."""
    try:
        return files.read_labels(path).fingerprint != slide.facts.fingerprint
    except FileNotFoundError:
        return False
    except files.ForeignFileError:
        return True
