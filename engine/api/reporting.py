"""Tells `wsiprof run` what `read_tiles` is doing. Anywhere else it does nothing."""

import time
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Ints, SlideHeader
from wsiprof.events import Event, WorkerBatch, WorkersStarted
from wsiprof.hooks.shared.decode_model import MAP_CELLS, OPENSLIDE_DEFAULT_CACHE
from wsiprof.named_stages import loaded_hook


def unwatched() -> AbstractContextManager[None]:
    hook = loaded_hook("read_tiles")
    return hook.unwatched() if hook else nullcontext()


class Report:
    def __init__(self, header: SlideHeader, source: Source, plan: ReadPlan, origins: Ints) -> None:
        self._hook = loaded_hook("read_tiles")
        self._header, self._source, self._plan, self._origins = header, source, plan, origins
        self._pids: list[int] = []
        self._since = 0

    def begin(self) -> None:
        self._since = time.monotonic_ns()

    def started(self) -> None:
        if not self._hook:
            return
        source, base = self._source, self._header.levels[0]
        slide = {
            **{"path": source.path, "vendor": self._header.vendor, "slide_mpp": None},
            **{"width": base.width, "height": base.height, "read_size": source.size},
            **{"level": source.level.index, "downsample": source.level.downsample},
            "block": source.level.block if source.format else source.level.openslide_block,
            "library": "blocks" if source.format else "openslide",
            "cache_bytes": None if source.format else source.cache_bytes or OPENSLIDE_DEFAULT_CACHE,
        }
        self._by_job = np.argsort(self._plan.job_of_tile, kind="stable")
        self._jobs = self._plan.job_of_tile[self._by_job]
        self._hook.started(self._since, self._pids, slide)

    def emit(self, event: Event) -> None:
        if isinstance(event, WorkersStarted):
            self._pids = event.pids
        elif self._hook and isinstance(event, WorkerBatch):
            level = self._source.level
            rows = slice(*self._jobs.searchsorted([event.job, event.job + 1]))
            origins = self._origins[self._by_job[rows]]
            places = np.clip(origins * MAP_CELLS // (level.width, level.height), 0, MAP_CELLS - 1)
            x, y = level.to_level0(origins)[0].tolist() if len(origins) else (0, 0)
            cells = np.unique(places @ (1, MAP_CELLS)).tolist()
            self._hook.job_done(event, self._source, (x, y), cells)

    def waiting(self) -> None:
        if self._hook:
            self._since = self._hook.begin_wait()

    def delivered(self, tiles: int) -> None:
        if self._hook:
            self._hook.delivered(self._since, tiles)

    def ended(self) -> None:
        if self._hook:
            self._hook.ended()
