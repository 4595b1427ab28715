"""The ordinary reader: one OpenSlide region for each tile or supertile."""

from collections.abc import Sequence
from time import monotonic_ns

import numpy as np
import openslide

from wsiprof.engine.readers.job import GROUP, Job, Reading, Source, X, Y
from wsiprof.engine.readers.stamp_tiles import place_tile
from wsiprof.engine.slides.header import Ints, Level, Pixels
from wsiprof.engine.slides.openslide_handle import SlideHandle, filled, read_rgb
from wsiprof.engine.slides.storage import StorageError
from wsiprof.errors import first_line
from wsiprof.hooks.shared import meter
from wsiprof.hooks.shared.decode_model import OPENSLIDE_DEFAULT_CACHE, BlockCache


class DecodeModel(BlockCache):
    def __init__(self, level: Level, cache_bytes: int) -> None:
        assert level.openslide_block is not None
        super().__init__((level.width, level.height), level.openslide_block, cache_bytes)


class RegionReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._slide = SlideHandle(source.path, source.level)
        if source.cache_bytes is not None:
            self._slide.set_cache(openslide.OpenSlideCache(source.cache_bytes))
        self._model = self._empty_cache()

    def _empty_cache(self) -> DecodeModel | None:
        level, cache = self._source.level, self._source.cache_bytes
        if level.block is None:
            return None
        return DecodeModel(level, OPENSLIDE_DEFAULT_CACHE if cache is None else cache)

    def close(self) -> None:
        self._slide.close()

    def read(self, job: Job, buffers: Sequence[Pixels]) -> Reading:
        reading = Reading(pixels_decoded=0 if self._model else None)
        bytes_before = meter.bytes_read()
        starts = np.flatnonzero(np.diff(job.targets[:, GROUP])) + 1
        regions = np.split(np.arange(len(job.targets)), starts)
        if self._source.singly or self._source.stamp:
            # Row by row, which the cache is sized for. Other tools list theirs column by column.
            regions = list(np.lexsort(job.targets[:, [X, Y, GROUP]].T)[:, None])
        for rows in regions:
            if self._read_region(job.targets[rows], buffers, reading):
                continue
            # A bad block should cost only the tiles that touch it, not its whole supertile.
            reading.failed.extend(
                row
                for row in rows.tolist()
                if len(rows) == 1 or not self._read_region(job.targets[[row]], buffers, reading)
            )
        if bytes_before is not None and (bytes_after := meter.bytes_read()) is not None:
            reading.bytes_read = bytes_after - bytes_before
        return reading

    def _read_region(self, targets: Ints, buffers: Sequence[Pixels], reading: Reading) -> bool:
        size = self._source.size
        origins = targets[:, [X, Y]]
        origin = origins.min(axis=0)
        width, height = (origins.max(axis=0) + size - origin).tolist()
        began = monotonic_ns()
        try:
            region = self._region(origin, width, height)
        except openslide.OpenSlideError as error:
            reading.error = f"OpenSlide cannot read them: {first_line(error)}"
            self._model = self._empty_cache()  # The handle is opened afresh.
            return False
        except StorageError as fault:
            reading.error = f"they are unreadable: {first_line(fault.cause)}"
            return False
        finally:
            reading.read_ns += monotonic_ns() - began
        left, top = origin.tolist()
        if self._model and reading.pixels_decoded is not None:
            x, y = (self._source.level.snap(origin) if self._source.resamples else origin).tolist()
            reading.pixels_decoded += self._model.pixels_decoded(x, y, width, height)
        for _, x, y, batch, row in targets.tolist():
            tile = region[y - top : y - top + size, x - left : x - left + size]
            place_tile(tile, buffers[batch][row])
        return True

    def _region(self, origin: Ints, width: int, height: int) -> Pixels:
        level, fill, (x, y) = self._source.level, self._source.fill, origin.tolist()
        if self._source.stamp:
            return self._source.stamp.read(self._slide, (x, y), fill)
        if not self._source.resamples:
            return np.asarray(read_rgb(self._slide, level, origin, width, height, fill))
        region = self._slide.read_region((x, y), level.index, (width, height))
        return np.asarray(filled(region, fill))
