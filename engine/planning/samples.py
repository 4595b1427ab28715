"""How a slide's tiles are read, and reading a few at once, for checks that come before a run."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from wsiprof.engine.loading.worker import ReaderMaker
from wsiprof.engine.readers.job import ROW, Source
from wsiprof.engine.readers.plan import plan_reads, touched_blocks
from wsiprof.engine.readers.stamp_tiles import StampTiles
from wsiprof.engine.readers.supertiles import with_supertiles
from wsiprof.engine.slides.blocks import BlockIndex
from wsiprof.engine.slides.header import BLACK, WHITE, Ints, Level, Pixels
from wsiprof.engine.tiling.opening import OpenedLevel
from wsiprof.engine.tiling.tool_scales import is_resampled
from wsiprof.settings import Settings

_RESAMPLED = "--like needs its resampling, as the tiles begin between the level's pixels"
_ALPHA = "--like stamp needs its alpha channel"
_NEIGHBOURS = "--like stamp resizes tiles of up to 512 px with their neighbours, as STAMP does"
_ENLARGED = "--like stamp enlarges its tiles, and some have unscanned pixels"


@dataclass(frozen=True)
class Access:
    """`source` is for OpenSlide. With an `index`, the blocks reader can give the same pixels."""

    source: Source
    index: BlockIndex | None
    refusal: str | None

    @property
    def by_blocks(self) -> Source:
        assert self.index
        return replace(self.source, format=self.index.format, supertile=1, cache_bytes=None)

    def positions(self, coords: Ints) -> Ints:
        """Level-0 origins as the reader takes them."""
        return coords if self.source.resamples else self.source.level.snap(coords)

    def read(self, coords: Ints, fill: int | None = None) -> tuple[Pixels, Ints]:
        """The tiles that can be read, and their rows of `coords`."""
        source = self.by_blocks if self.index else self.source
        source = replace(source, fill=source.fill if fill is None else fill)
        count, size = len(coords), source.size
        plan = plan_reads(
            source, self.index, self.positions(coords), batch_size=count, buffers=2, workers=1
        )
        pixels, is_read = np.empty((count, size, size, 3), np.uint8), np.ones(count, bool)
        with closing(ReaderMaker()(source)) as reader:
            for job in map(plan.job, range(len(plan.job_batches))):
                is_read[job.targets[reader.read(job, [pixels]).failed, ROW]] = False
        rows = plan.batches[0][is_read]
        return pixels[is_read][rows.argsort()], np.sort(rows)


def choose_access(
    path: str, level: Level, size: int, coords: Ints, opened: OpenedLevel, settings: Settings
) -> Access:
    fill, cache = BLACK if settings.like else WHITE, settings.openslide_cache_bytes
    # CLAM lays no grid here, so our own tiles may stay on the level's pixels.
    follows = settings.like and (settings.coords or settings.like != "clam")
    if follows and is_resampled(level, coords):
        access = Access(Source(path, level, size, None, 1, cache, fill, True), None, _RESAMPLED)
    else:
        source = Source(path, level, size, None, settings.supertile, cache, fill)
        access = Access(source, opened.index, opened.refusal)
    # STAMP has no features of a slide that OpenSlide cannot read.
    if settings.like == "stamp" and settings.patch_size and not level.needs_blocks:
        access = _as_stamp(access, coords, StampTiles(size, settings.patch_size))
    if access.index or settings.wants_openslide:
        return access
    return replace(access, source=with_supertiles(access.source))


def _as_stamp(access: Access, coords: Ints, stamp: StampTiles) -> Access:
    source, index, refusal = access.source, access.index, access.refusal
    if stamp.extent == stamp.size or not len(coords):
        return access
    if index and stamp.has_neighbours(coords):
        index, refusal = None, _NEIGHBOURS
    if index and index.format.channels not in (1, 3):
        index, refusal = None, _ALPHA
    if index:
        if not len(unscanned := _with_unscanned(source, index, coords)):
            return access
        if stamp.extent > stamp.size:
            stamp = replace(stamp, listed=stamp.pack(unscanned))
        else:
            index, refusal = None, _ENLARGED
    # An enlarged tile leaves no room for a mark, so then the reader resizes them all.
    return Access(replace(source, size=max(stamp.extent, stamp.size), stamp=stamp), index, refusal)


def _with_unscanned(source: Source, index: BlockIndex, origins: Ints) -> Ints:
    """The tiles that lie partly on the slide, and overhang it or touch a block with no data."""
    size, ends = source.size, (source.level.width, source.level.height)
    origins = origins[((origins > -size) & (origins <= ends)).all(axis=1)]
    is_unscanned = ((origins < 0) | (origins + size > ends)).sum(axis=1) > 0
    if len(origins) and not index.counts.all():
        places, tile, block = touched_blocks(source, origins)
        is_unscanned[tile[index.locate(places)[block, 3] == 0]] = True
    unscanned: Ints = origins[is_unscanned]
    return unscanned
