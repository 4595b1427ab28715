"""Saving embeddings as CLAM and TRIDENT read them, off the loop, whole or not at all."""

import json
import os
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsiprof import __version__
from wsiprof.config import Settings
from wsiprof.engine.prepare import PreparedSlide
from wsiprof.engine.resume import input_marks, model_marks, tiling_marks
from wsiprof.engine.runner import Features
from wsiprof.engine.slides import Ints
from wsiprof.errors import RunError, first_line
from wsiprof.events import EmbeddingsSaved, Emit, Event, Notice, RunClock
from wsiprof.events.facts import Engine
from wsiprof.orders import embeddings_name
from wsiprof.slide_files import SlideEntry
from wsiprof.whole_file import written_whole

# Past this many unwritten batches the loop waits, and the wait is charged to the write stage.
_MAX_PENDING = 256
_ROWS_PER_WRITE = 2048


class _Spool:
    """One slide's rows in the order that they arrive, in a file with no name to leave behind."""

    def __init__(self, folder: str, width: int) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by the writer)
        self.width = width
        self.indices: list[Ints] = []
        self.not_finite = 0


class EmbeddingWriter:
    """Slides arrive one after another: `add` each batch, then `finish` the slide."""

    def __init__(
        self,
        settings: Settings,
        slides: list[SlideEntry],
        engine: Engine,
        clock: RunClock,
        emit: Emit,
    ) -> None:
        assert settings.embeddings is not None
        self._folder = settings.embeddings
        self._settings = settings
        self._slides = slides
        self._engine = engine
        self._clock = clock
        self._emit = emit
        self._thread = ThreadPoolExecutor(1, "embeddings")
        self._pending: deque[Future[list[Event] | None]] = deque()
        self._spool: _Spool | None = None

    def add(self, indices: Ints, features: Features) -> None:
        self._submit(self._append, indices, features)

    def finish(self, slide: PreparedSlide) -> None:
        self._submit(self._save, slide)

    def close(self) -> None:
        """Wait for finished slides to be saved. An unfinished one leaves nothing."""
        try:
            self._settle(keep=0)
        finally:
            self._thread.shutdown(cancel_futures=True)
            if self._spool:
                with suppress(OSError):  # Closing flushes, and the disk may be full.
                    self._spool.file.close()

    def _submit(self, work: Callable[..., list[Event] | None], *arguments: Any) -> None:
        self._pending.append(self._thread.submit(work, *arguments))
        self._settle(keep=_MAX_PENDING)

    def _settle(self, keep: int) -> None:
        while self._pending and (len(self._pending) > keep or self._pending[0].done()):
            try:
                events = self._pending.popleft().result()
            except OSError as error:
                self._pending.clear()
                raise RunError(
                    f"cannot write embeddings in {self._folder}: {first_line(error)}; make room,"
                    " then go on with --resume"
                ) from None
            for event in events or ():
                self._emit(event)

    def _append(self, indices: Ints, features: Features) -> None:
        if self._spool is None:
            self._spool = _Spool(self._folder, features.shape[1])
        self._spool.indices.append(indices)
        self._spool.not_finite += int((~np.isfinite(features)).any(axis=1).sum())
        self._spool.file.write(features.tobytes())

    def _save(self, slide: PreparedSlide) -> list[Event]:
        spool, self._spool = self._spool, None
        if spool is None:
            return []
        path = Path(self._folder, embeddings_name(slide.facts.id))
        with spool.file:
            indices = np.concatenate(spool.indices)
            if not len(indices):
                return []
            with written_whole(path) as partial:
                self._write_file(partial, spool, indices, slide)
        now = self._clock.now()
        events: list[Event] = [
            EmbeddingsSaved(t=now, slide=slide.number, path=str(path), tiles=len(indices))
        ]
        if spool.not_finite:
            message = (
                f"{spool.not_finite:,} embeddings in {path.name} hold NaN or infinity;"
                " if the model overflows, use --precision bf16 or fp32"
            )
            events.append(Notice(t=now, message=message))
        return events

    def _write_file(self, path: Path, spool: _Spool, indices: Ints, slide: PreparedSlide) -> None:
        spool.file.flush()
        shape = (len(indices), spool.width)
        rows = np.memmap(spool.file, np.float32, "r", shape=shape)
        order = np.argsort(indices)
        with path.open("w+b") as raw:
            with h5py.File(raw, "w") as file:
                features = file.create_dataset("features", shape, np.float32)
                for start in range(0, len(order), _ROWS_PER_WRITE):
                    chunk = order[start : start + _ROWS_PER_WRITE]
                    features[start : start + len(chunk)] = rows[chunk]
                coords = file.create_dataset("coords", data=slide.coords[indices[order]])
                self._label(file, coords, slide)
            raw.flush()
            os.fsync(raw.fileno())

    def _label(self, file: h5py.File, coords: h5py.Dataset, slide: PreparedSlide) -> None:
        facts, settings = slide.facts, self._settings
        coords.attrs.update(
            patch_level=facts.level,
            patch_size=facts.read_size,
            patch_size_level0=round(facts.read_size * facts.downsample),
            level0_width=facts.width,
            level0_height=facts.height,
        )
        file.attrs.update(
            wsiprof_version=__version__,
            **model_marks(self._engine),
            tiling=json.dumps(tiling_marks(settings)),
            inputs=json.dumps(input_marks(self._slides[slide.number], settings, facts.tiles_from)),
            complete=len(coords) == (facts.tiles_available or facts.tiles),
            tiles_planned=facts.tiles,
            slide_fingerprint=facts.fingerprint,
            coords_sha256=facts.coords_sha256,
        )
