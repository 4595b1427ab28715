"""What `doctor` says about torch and about a slide, without running a model."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from wsiprof.engine.execution.model import DEFAULT_TILE_SIZE
from wsiprof.engine.loading.budget import GPU_BATCH_SIZE
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest, prepare_slide
from wsiprof.engine.readers.choose import sample_cost
from wsiprof.engine.readers.plan import touched_blocks
from wsiprof.engine.readers.regions import DecodeModel, RegionReader
from wsiprof.engine.slides.header import SlideHeader
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.slides.scale import choose_scale
from wsiprof.hooks.shared.decode_model import OPENSLIDE_DEFAULT_CACHE
from wsiprof.settings import Settings

_SAMPLE_TILES = 8


@dataclass(frozen=True)
class ReaderCost:
    amplification: float | None
    ns_per_tile: float | None


@dataclass(frozen=True)
class SlideSurvey:
    """`costs` has each reader that can serve the slide, at the default settings."""

    header: SlideHeader
    slide: PreparedSlide
    costs: dict[str, ReaderCost]


def survey_slide(path: str) -> SlideSurvey:
    header = read_header(path)
    only_blocks = choose_scale(header, Settings()).level.needs_blocks
    workers = GPU_BATCH_SIZE // _SAMPLE_TILES  # Which makes each job that many tiles.
    settings = Settings(
        reader="blocks" if only_blocks else "openslide", workers=workers, decode="cpu"
    )
    request = SlideRequest(0, path, settings, DEFAULT_TILE_SIZE, GPU_BATCH_SIZE, workers, None)
    slide = prepare_slide(replace(request, has_gpu=True))  # To learn whether one could decode it.
    facts = slide.facts
    if not facts.tiles:
        return SlideSurvey(header, slide, {})

    job = slide.plan.job(len(slide.plan.job_batches) // 2)
    level, size = job.source.level, facts.read_edge
    by_openslide = by_blocks = None
    if level.block:
        origins, covered = level.snap(slide.coords), facts.tiles * size**2
        model = DecodeModel(level, OPENSLIDE_DEFAULT_CACHE)
        decoded = sum(model.pixels_decoded(x, y, size, size) for x, y in origins.tolist())
        places = touched_blocks(job.source, origins)[0]
        stored = (places * level.block < (level.width, level.height)).all(axis=1).sum()
        by_openslide, by_blocks = decoded / covered, stored * math.prod(level.block) / covered
    if only_blocks:
        cost = ReaderCost(by_blocks, sample_cost(slide.plan).tile_ns)
        return SlideSurvey(header, slide, {"blocks": cost})

    scratch = np.empty((GPU_BATCH_SIZE, size, size, 3), np.uint8)
    with closing(RegionReader(job.source)) as reader:
        reading = reader.read(job, [scratch, scratch])
    costs = {"openslide": ReaderCost(by_openslide, reading.read_ns / len(job.targets))}
    if facts.blocks_refusal is None:
        costs = {"blocks": ReaderCost(by_blocks, facts.blocks_tile_ns), **costs}
    return SlideSurvey(header, slide, costs)


def describe_torch() -> str:
    import torch

    from wsiprof.engine.execution.devices import why_no_cuda

    if reason := why_no_cuda():
        return f"{torch.__version__}; models run on the CPU, as {reason}"
    return f"{torch.__version__}; CUDA {torch.version.cuda}, {torch.cuda.device_count()} visible"
