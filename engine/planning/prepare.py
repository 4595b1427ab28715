"""Everything that must happen to a slide before its first tile is read."""

import hashlib
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from wsiprof import units
from wsiprof.engine.kernels.formats import Header
from wsiprof.engine.loading import ring
from wsiprof.engine.loading.budget import (
    GPU_DECODE_THREADS,
    MemoryBudget,
    divide_memory,
    held_bytes,
)
from wsiprof.engine.loading.stream import Stream, plan_stream
from wsiprof.engine.outputs.provenance import Provenance, slide_inputs, tile_inputs
from wsiprof.engine.planning.block_sample import BlockSample, sample_blocks
from wsiprof.engine.planning.samples import choose_access
from wsiprof.engine.readers.choose import BlocksCost, sample_cost
from wsiprof.engine.readers.core_speed import measure_crowding
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.engine.slides.header import Ints, Pixels
from wsiprof.engine.slides.open import fingerprint, read_header
from wsiprof.engine.tiling.grid import blocks_per_tile
from wsiprof.engine.tiling.selection import Selection, check_plan_size, select_tiles
from wsiprof.engine.tiling.slide_map import build_map
from wsiprof.errors import InputError
from wsiprof.events.facts import Slide, SlideMap
from wsiprof.hooks.shared.decode_model import OPENSLIDE_DEFAULT_CACHE
from wsiprof.inputs.slide_names import SlideEntry, slide_id
from wsiprof.inputs.slide_stamps import slide_contents
from wsiprof.settings import Settings
from wsiprof.system.cgroup import usable_cores
from wsiprof.tools import TOOLS

_OPENING_THREADS = 8
_NOTABLE_BYTES = 256 * units.MIB


@dataclass(frozen=True)
class SlideRequest:
    """`workers` is the number wanted. `budget` is None until a first slide has settled it.

    With no `id`, the slide has that of its file name. `listed` is the slide as it was given.
    Further models take tiles of `other_sizes`. The first slide comes with `sampled` of its tiles.
    `sharing` engines use the same cores.
    """

    number: int
    path: str
    settings: Settings
    tile_size: int
    batch_size: int
    workers: int
    max_tiles: int | None
    budget: MemoryBudget | None = None
    id: str | None = None
    listed: SlideEntry | None = None
    other_sizes: tuple[int, ...] = ()
    sampled: int = 0
    has_gpu: bool = False
    sharing: int = 1

    @property
    def gpu_threads(self) -> int:
        """How many would drive the GPU's decoding, or 0 if it may not decode."""
        if not (self.has_gpu and self.settings.may_decode_on_gpu):
            return 0
        return (self.settings.decode == "gpu" and self.settings.workers) or GPU_DECODE_THREADS

    @property
    def ring_bytes(self) -> int:
        usual = self.budget.ring_bytes if self.budget else ring.BUDGET_BYTES
        return ring.budget(self.settings.batch_size or 1, self.tile_size, usual)


class GpuPlan(NamedTuple):
    """How the GPU would read a slide whose blocks mostly have this `header`."""

    header: Header
    stream: Stream
    map: SlideMap


@dataclass(frozen=True)
class PreparedSlide:
    """`coords` are the tiles' level-0 origins, in the order that embeddings are saved.

    It has a `provenance` if its embeddings are to be saved, and `stated` has the attributes of its
    file of coordinates. The models whose numbers are in `finished` have their files already.
    """

    number: int
    facts: Slide
    map: SlideMap
    coords: Ints
    stream: Stream
    notices: list[str]
    budget: MemoryBudget
    provenance: Provenance | None
    stated: dict[str, Any]
    sample: Pixels | None
    finished: frozenset[int] = frozenset()
    for_gpu: GpuPlan | None = None

    @property
    def plan(self) -> ReadPlan:
        return self.stream.plan

    def on_gpu(self, threads: int) -> "PreparedSlide":
        assert self.for_gpu
        _, stream, slide_map = self.for_gpu
        batches = len(stream.plan.batches)
        facts = msgspec.structs.replace(self.facts, decode="gpu", workers=threads, batches=batches)
        return replace(self, facts=facts, stream=stream, map=slide_map)


def prepare_slide(request: SlideRequest) -> PreparedSlide:
    began = time.monotonic_ns()
    settings = request.settings
    # Before the first byte is read, so that any later change shows.
    inputs = None if settings.embeddings is None else slide_inputs(request.path, settings)
    header = read_header(request.path)
    id = request.id or slide_id(header.path)
    # Everything waits for the first slide. Later ones must leave cores and memory to the workers.
    threads = 1 if request.budget else min(_OPENING_THREADS, usable_cores())
    tiles = select_tiles(header, id, settings, request.tile_size, threads)
    every_origin = tiles.origins
    if request.max_tiles is not None:
        tiles = tiles.first(request.max_tiles)
    scale, coords, origins = tiles.scale, tiles.coords, tiles.origins
    level, size = scale.level, scale.read_size(request.tile_size)
    check_plan_size(header, level, len(origins), size)
    check_sizes_agree({scale.read_size(each) for each in request.other_sizes} | {size})
    access = choose_access(header.path, level, size, coords, tiles.opened, settings)
    index, refusal = access.index, access.refusal
    notices = [*filter(None, (scale.notice, *tiles.notices, _like_notice(request, tiles)))]

    wants_blocks = not settings.wants_openslide
    held = level.block if index and wants_blocks else None
    adjustable = settings.workers is None or settings.decode == "gpu"
    own_cache = access.source.cache_bytes if wants_blocks else None
    budget = request.budget or divide_memory(
        *(request.workers, held, len(origins), size, request.batch_size),
        adjustable=adjustable,
        cache=own_cache,
    )
    ring_bytes = replace(request, budget=budget).ring_bytes
    stream_for = partial(
        plan_stream,
        origins=coords if access.source.resamples else origins,
        batch_size=request.batch_size,
        workers=budget.workers,
        ring_bytes=ring_bytes,
    )
    stream, blocks_cost = None, BlocksCost()
    if index is None:
        if wants_blocks:
            notices.append(f"OpenSlide reads {header.name}, not the blocks reader: {refusal}")
    else:
        by_blocks = stream_for(access.by_blocks, index)
        if wants_blocks:
            stream = by_blocks
        else:
            blocks_cost = sample_cost(by_blocks.plan)
    uses_blocks, cache = stream is not None, access.source.cache_bytes
    if stream is None:
        stream = stream_for(access.source, None)
        cache = OPENSLIDE_DEFAULT_CACHE if cache is None else cache

    plan = stream.plan
    if plan.batch_size < min(request.batch_size, len(origins)):
        notices.append(
            f"{header.name} is read at {size} px, so its batches hold {plan.batch_size} tiles to"
            f" fit in {units.size(ring_bytes)}"
        )
    cramped = stream.is_cramped(budget.workers)
    notices += _memory_notices(request, budget, held_bytes(held, own_cache), cramped)

    # Only a forecast needs this, and only where more or faster workers could be advised.
    cores, improvable = usable_cores(), blocks_cost.tile_ns or settings.workers is not None
    probes = improvable and cores > 2 and not request.number and settings.decode != "gpu"
    crowding = measure_crowding(cores) if probes else None

    is_cut, extra_decoding = len(every_origin) > len(origins), None
    if is_cut and settings.sample and uses_blocks:
        ours, usual = (blocks_per_tile(each, size, level) for each in (origins, every_origin))
        extra_decoding = ours / usual

    map_of = partial(build_map, tiles.opened.overview, level, origins)
    blocks, for_gpu = BlockSample(), None
    if request.has_gpu and len(coords):
        blocks = (
            sample_blocks(by_blocks.plan) if index else BlockSample(refusal="OpenSlide reads it")
        )
    if blocks.header and request.gpu_threads:
        by_gpu = stream_for(access.by_blocks, index, workers=request.gpu_threads, gpu=True)
        for_gpu = GpuPlan(blocks.header, by_gpu, map_of(by_gpu.plan))

    facts = Slide(
        id=id,
        path=header.path,
        vendor=header.vendor,
        synthetic=header.synthetic,
        file_bytes=header.file_bytes,
        fingerprint=fingerprint(header),
        width=header.levels[0].width,
        height=header.levels[0].height,
        slide_mpp=scale.slide_mpp,
        level=level.index,
        downsample=level.downsample,
        block=level.block if uses_blocks else level.openslide_block,
        read_size=size,
        tile_mpp=scale.tile_mpp(request.tile_size),
        tiles=len(coords),
        batches=len(plan.batches),
        coords_sha256=hashlib.sha256(coords.astype("<i8").tobytes()).hexdigest(),
        reader="blocks" if uses_blocks else "openslide",
        blocks_refusal=refusal,
        blocks_tile_ns=blocks_cost.tile_ns,
        blocks_first_job_ns=blocks_cost.first_job_ns,
        blocks_jobs=blocks_cost.jobs,
        reference_ns=blocks_cost.reference_ns,
        crowding=crowding,
        supertile=access.source.supertile,
        openslide_cache_bytes=cache,
        tiling_ns=time.monotonic_ns() - began,
        overview_ns=tiles.opened.overview_ns,
        tiles_from=tiles.source and str(Path(tiles.source).absolute()),
        tiles_available=len(every_origin) if is_cut else None,
        extra_decoding=extra_decoding,
        mpp_source=scale.mpp_source,
        codec=index.format.codec if index else None,
        decode="cpu",
        workers=budget.workers,
        cpu_tile_ns=blocks.tile_ns,
        gpu_refusal=blocks.refusal,
    )
    provenance = None
    if inputs:
        provenance = Provenance(inputs | tile_inputs(facts.tiles_from), slide_contents(header.path))
    stated, sample = tiles.found.stated if tiles.found else {}, None
    if request.sampled and not request.budget and len(coords):
        # The middles of equal parts, since the first and the last tiles are mostly glass.
        rows = (np.arange(request.sampled) + 0.5) * len(coords) // request.sampled
        sample = access.read(coords[np.unique(rows).astype(int)])[0]
    return PreparedSlide(
        request.number,
        facts,
        map_of(plan),
        coords,
        stream,
        notices,
        budget,
        provenance,
        stated,
        sample,
        for_gpu=for_gpu,
    )


def check_sizes_agree(sizes: set[int]) -> None:
    """Of the tiles that the run's models would each read."""
    if len(sizes) > 1:
        raise InputError(
            f"the models need tiles of {' and '.join(map(str, sorted(sizes)))} px, and one pass"
            " reads one size; run them one at a time, or choose one for all with --patch-size"
        )


def _like_notice(request: SlideRequest, tiles: Selection) -> str | None:
    tool, settings = tiles.found and tiles.found.tool, request.settings
    if not tool or settings.like or request.budget or settings.model == "none":
        return None
    label = TOOLS[tool].label
    return f"these are {label}'s coordinates; add --like {tool} to get its features, in its files"


def _memory_notices(
    request: SlideRequest, budget: MemoryBudget, held: int, cramped: bool
) -> list[str]:
    if request.budget:
        extra = budget.workers * (held - budget.held_bytes)
        if extra < _NOTABLE_BYTES:
            return []
        return [f"slides with larger blocks than the first take {units.size(extra)} more memory"]
    notices = []
    if budget.workers < request.workers:
        notices.append(f"to save memory there are {budget.workers} workers; --workers sets more")
    if budget.limit and cramped:
        limit, buffers = units.size(budget.limit), units.size(budget.ring_bytes)
        notices.append(f"with only {limit} of memory, batch buffers are held to {buffers}")
    return notices
