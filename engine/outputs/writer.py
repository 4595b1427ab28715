"""Saving embeddings off the loop. Only a whole, finite and current file gets its final name."""

import tempfile
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from wsiprof.engine.outputs.doubles import set_aside_doubles
from wsiprof.engine.outputs.folder import EmbeddingsFolder, note_overflow
from wsiprof.engine.outputs.labels import run_attributes, slide_attributes
from wsiprof.engine.outputs.layout import OUTDATED, PARTIAL, ForeignFileError, SlideEmbeddings
from wsiprof.engine.outputs.layouts import layout_for
from wsiprof.engine.outputs.provenance import Provenance, has_changed
from wsiprof.engine.outputs.recipe import PRECISION, encoding_recipe, tiling_recipe
from wsiprof.engine.outputs.tile_scale import TileScales
from wsiprof.engine.slides.header import Features, Ints
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import EmbeddingsSaved, Emit, Event, Notice, RunClock, SlideFailed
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
    @property
    def stated(self) -> dict[str, Any]: ...


class _MisfitError(Exception):
    """A whole file may not join the folder. The message follows the slide's name."""


class _Spool:
    """One slide's rows in the order that they arrive, in a file with no name to leave behind."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by the writer)
        self.indices: list[Ints] = []
        self.not_finite = 0


class EmbeddingWriter:
    """Slides arrive one after another: `add` each batch, then `finish` the slide.

    Raises `InputError` at once if the folder holds unlike embeddings. `ids` are those of all the
    slides that were given, and `examples` are files that --resume has found. `settings` and
    `engine` are those of the run's model with this `number`. If the engine has no precision yet,
    `settle` must give it one before any slide.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        width: int,
        clock: RunClock,
        emit: Emit,
        ids: Collection[str],
        examples: Collection[str] = (),
        number: int = 0,
        passed_check: bool = False,
    ) -> None:
        self._settings, self._width, self._number = settings, width, number
        self._replaces = settings.force and not settings.resume
        self._ids, self._examples, self._passed_check = ids, examples, passed_check
        self._clock = clock
        self._emit = emit
        self._open(engine)
        self._scales = TileScales() if settings.coords else None
        self._thread = ThreadPoolExecutor(1, "embeddings")
        self._pending: deque[Future[list[Event]]] = deque()
        self._spool: _Spool | None = None
        self._is_broken = False

    def recorded_precisions(self) -> set[str]:
        return self._folder.precisions()

    def settle(self, precision: str, least_cosine: float | None) -> None:
        """`least_cosine` is of its features with those in fp32, or for FP8 in fp16."""
        if precision != self._engine.precision:
            earlier = self._folder
            self._open(msgspec.structs.replace(self._engine, precision=precision))
            earlier.close()
        self._attributes["fp16_cosine" if precision == "fp8" else "fp32_cosine"] = least_cosine

    def _open(self, engine: Engine) -> None:
        settings, ids = self._settings, self._ids
        assert settings.embeddings is not None
        encoding = encoding_recipe(settings, engine, self._width)
        recipe = {**tiling_recipe(settings), **encoding}
        if engine.precision is None:
            del recipe[PRECISION]
        arguments = ids if self._replaces else (), self._examples, self._passed_check
        try:
            folder = EmbeddingsFolder(settings.embeddings, layout_for(settings), recipe, *arguments)
        except OSError as error:
            raise self._no_room(error) from None
        if folder.unlike and len(ids) > 1 and (settings.max_tiles or settings.duration):
            folder.close()
            raise InputError(
                f"{settings.embeddings} has files that were made differently, and a run with"
                " --max-tiles or --duration may not replace them all; drop the limit, or choose"
                " another --embeddings folder"
            )
        self._folder, self._engine = folder, engine
        self._attributes = run_attributes(settings, engine, encoding)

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

    def _submit(self, work: Callable[..., list[Event]], *arguments: Any) -> None:
        self._pending.append(self._thread.submit(self._unless_broken, work, *arguments))
        self._settle(keep=_MAX_PENDING)

    def _unless_broken(self, work: Callable[..., list[Event]], *arguments: Any) -> list[Event]:
        """After a failed write the spool lacks rows, even if room has been made since."""
        if self._is_broken:
            return []
        self._is_broken = True
        events = work(*arguments)
        self._is_broken = False
        return events

    def _settle(self, keep: int) -> None:
        while self._pending and (len(self._pending) > keep or self._pending[0].done()):
            try:
                events = self._pending.popleft().result()
            except OSError as error:
                raise self._no_room(error) from None
            for event in events:
                self._emit(event)

    def _no_room(self, error: OSError) -> RunError:
        return RunError(
            f"cannot write embeddings in {self._settings.embeddings}: {first_line(error)};"
            " make room, then go on with --resume"
        )

    def _append(self, indices: Ints, features: Features) -> list[Event]:
        if features.shape != (len(indices), self._width):
            raise RunError(
                f"the model gave an output of shape {features.shape} for"
                f" {plural(len(indices), 'tile')}, where each had {self._width} values before"
            )
        if self._spool is None:
            self._spool = _Spool(self._folder.path)
        self._spool.indices.append(indices)
        # Which is false of NaN too.
        fits = np.abs(features) <= np.finfo(self._folder.layout.dtype).max
        self._spool.not_finite += int((~fits).any(axis=1).sum())
        self._spool.file.write(features.tobytes())
        return []

    def _finish(self, slide: TiledSlide) -> list[Event]:
        if not slide.facts.tiles:
            return self._save(slide, np.empty(0, np.int64), np.empty((0, self._width), np.float32))
        spool, self._spool = self._spool, None
        if spool is None:
            return []
        with spool.file:
            indices = np.concatenate(spool.indices)
            if not len(indices):
                return []
            if spool.not_finite:
                return self._overflowed(slide, spool.not_finite)
            spool.file.flush()
            shape = (len(indices), self._width)
            return self._save(slide, indices, np.memmap(spool.file, np.float32, "r", shape=shape))

    def _save(self, slide: TiledSlide, indices: Ints, rows: Features) -> list[Event]:
        facts, provenance, folder = slide.facts, slide.provenance, self._folder
        assert provenance is not None
        if has_changed(facts.path, provenance.inputs):
            return self._failed(slide, "changed or vanished while it was read; run it again")
        complete = len(indices) == (facts.tiles_available or facts.tiles)
        path, notices = folder.file(facts.id, "" if complete else PARTIAL), []
        if facts.slide_mpp and self._engine.tile_size:  # The facts have the main model's.
            extent = facts.slide_mpp * facts.downsample * facts.read_edge
            facts = msgspec.structs.replace(facts, tile_mpp=extent / self._engine.tile_size)
        attributes = self._attributes | slide_attributes(facts, provenance, complete)
        order, layout = np.argsort(indices), folder.layout
        coords = slide.coords[indices[order]]
        embeddings = SlideEmbeddings(
            facts, rows, order, coords, attributes, self._settings, slide.stated
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        others = layout.writing_others(path, embeddings) if complete else nullcontext()
        try:
            with others, written_whole(path) as partial:
                layout.write(partial, embeddings)
                if complete:
                    notices = self._admit(facts, path)
                    for outdated in layout.companions(path):
                        outdated.unlink(missing_ok=True)
        except _MisfitError as misfit:
            return self._failed(slide, str(misfit))
        if complete:
            folder.clear_superseded(facts.id)
            notices += set_aside_doubles(folder.path, folder.layout, facts.path, facts.id)
        now = self._clock.now()
        saved = EmbeddingsSaved(
            t=now, slide=slide.number, path=str(path), tiles=len(indices), model=self._number
        )
        return [*(Notice(t=now, message=message) for message in notices), saved]

    def _admit(self, slide: Slide, path: Path) -> list[str]:
        """At the last moment, since another run may save a file while this one is being written."""
        folder, notices = self._folder, []
        if not self._replaces and self._is_of_another_slide(path, slide):
            raise _MisfitError(f"has the id of another slide, which has just taken {path}")
        if slide.tiles and (scales := self._scales):
            if not scales.knows_any:
                scales.add_files(folder.sample_files())
            if contrast := scales.contrast(slide):
                if not scales.has_geometry(slide):
                    raise _MisfitError(f"{contrast}; give each scale its own --embeddings")
                notices.append(f"{slide.id} {contrast}, as both ask for one level and size")
            scales.add(slide, path)
        if (moved := folder.make_way()) > 1:
            notices.append(
                f"{moved:,} unlike files were moved to {folder.path / OUTDATED}, and each is"
                " removed once its slide is done again"
            )
        return notices

    def _is_of_another_slide(self, path: Path, slide: Slide) -> bool:
        try:
            return self._folder.layout.read_labels(path).fingerprint != slide.fingerprint
        except FileNotFoundError:
            return False
        except ForeignFileError:
            return True

    def _overflowed(self, slide: TiledSlide, tiles: int) -> list[Event]:
        precision = self._engine.precision or "fp32"
        note_overflow(self._folder.path, precision)
        advice = "if the model overflows, run again with --resume --precision fp32"
        if precision == "fp8":
            advice = "run it in another --precision, which needs a folder of its own"
        if precision == "fp32":
            advice = "check the model and its weights"
        problem = f"gives NaN or infinity for {plural(tiles, 'tile')} in {precision}"
        if self._number:
            problem += f" with {self._settings.model}"
        return self._failed(slide, f"{problem}, so it was not saved; {advice}")

    def _failed(self, slide: TiledSlide, problem: str) -> list[Event]:
        message = f"{Path(slide.facts.path).name} {problem}"
        return [SlideFailed(t=self._clock.now(), slide=slide.number, message=message)]
