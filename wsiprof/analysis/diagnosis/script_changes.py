"""The changes that can be made to a user's loop, in its own terms, and what each does to its costs.

Each takes the pipeline as earlier changes have left it, and gives None where it does not apply.
"""

import math
import re
from collections.abc import Callable

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis.case import Case
from wsiprof.analysis.diagnosis.pipeline import Pipeline
from wsiprof.analysis.diagnosis.remedies import Remedy
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.events.facts import Slide
from wsiprof.units import SECOND

Change = Callable[[Case, Pipeline], Remedy | None]
READ_TILES = "wsiprof.read_tiles"
AUTOCAST = 'torch.autocast("cuda")'
SET_CACHE = "slide.set_cache(OpenSlideCache(1 << 30))"
SERVE_BLOCKS = "--apply reader=blocks"
# `--apply reader=blocks` serves only these, and regions of up to this many pixels a side.
_PLAIN_TIFFS, _LARGEST_SERVED = ("aperio", "generic-tiff"), 4096
# These run half precision at about 15 times their fp32 rate, and other cards at 2 to 8 times.
_DATA_CENTRE_GPUS = re.compile(r"\b(A100|A800|A30|H100|H200|H800|GH200|G?B[123]00)\b")


def _remedy(advice: str, after: Pipeline, *flags: str, changes_results: bool = False) -> Remedy:
    return Remedy(advice, after.rate, flags, after=after, changes_results=changes_results)


def _by_openslide(case: Case, now: Pipeline) -> bool:
    is_replaced = "read_tiles" in now.changes
    return case.slide is not None and case.slide.reader == "openslide" and not is_replaced


def more_workers(case: Case, now: Pipeline) -> Remedy | None:
    """The fewest that come close to the best rate."""
    overlaps = now.blocked + now.stored >= limit.WORKER_SHARE * (
        now.work + now.blocked + now.stored
    )
    unsure = case.shortage is None and now.stored >= limit.WORKER_SHARE * (now.work + now.stored)
    if not case.engine.has_model or unsure or "read_tiles" in now.changes:
        return None
    most = max(case.free_cores, limit.MAX_WAITING_WORKERS) if overlaps else case.free_cores
    options = [now.change("workers", workers=n) for n in range(now.workers + 1, int(most) + 1)]
    if not options:
        return None
    best = max(option.rate for option in options)
    after = next(option for option in options if option.rate >= limit.NEARLY_BEST * best)
    advice = "Overlap the waits with more workers." if overlaps else "Put the idle cores to work."
    is_risky = case.lane.timeline.command.would_change_results("num_workers")
    if is_risky:
        advice = f"Mend what kept --apply from adding workers. Then {advice.lower()}"
    return _remedy(advice, after, workers_setting(case, after.workers), changes_results=is_risky)


def workers_setting(case: Case, count: int) -> str:
    if case.slide and case.slide.reader == "blocks":
        return f"{READ_TILES}(workers={count})"
    has_loader = case.engine.pin_memory is not None
    if not has_loader and case.engine.workers:
        return f"a pool of {count}"
    return f"num_workers={count}" if has_loader else f"DataLoader(num_workers={count})"


def keep_open(case: Case, now: Pipeline) -> Remedy | None:
    lane = case.lane
    once_each = max(1, case.engine.workers) * max(1, len(lane.slides), lane.loader_starts.count())
    if now.opening <= limit.WORKER_SHARE * now.work or lane.opens.count() <= once_each:
        return None
    advice = "Open each slide once in a worker, not again for every item."
    return _remedy(advice, now.change("keep_open", opening=0))


def _is_served(case: Case, now: Pipeline) -> bool:
    return "served" in now.changes or case.lane.timeline.command.has_applied("reader")


def _painting(case: Case, now: Pipeline) -> float:
    """What a tile costs besides its blocks, in decodes of its own pixels."""
    return limit.SERVED_PAINTING if _is_served(case, now) else limit.OPENSLIDE_PAINTING


def _read_cost(case: Case, now: Pipeline, decodes: float) -> float | None:
    """A tile's time in the library, were it to cost this many decodes of its own pixels."""
    amplification = _cached_amplification(case) if now.changes & {"cache", "served"} else None
    amplification = amplification or case.window.workers.read_amplification
    return now.read * decodes / (amplification + _painting(case, now)) if amplification else None


def _cached_amplification(case: Case) -> float | None:
    names = "pixels_if_cached", "pixels_covered"
    return ratio(*(total(case.readings(case.lane.jobs, name)) for name in names))


def larger_cache(case: Case, now: Pipeline) -> Remedy | None:
    cached, amplification = _cached_amplification(case), case.window.workers.read_amplification
    if not _by_openslide(case, now) or now.changes & {"cache", "served"} or cached is None:
        return None
    read = _read_cost(case, now, cached + _painting(case, now))
    if not read or cached > (amplification or 0) / 2:
        return None
    advice = "Keep decoded blocks, at up to 1 GiB in each worker."
    return _remedy(advice, now.change("cache", read=read), SET_CACHE)


def serve_blocks(case: Case, now: Pipeline) -> Remedy | None:
    cached, slide, log = _cached_amplification(case), case.slide, case.lane.timeline.command
    if not (cached and slide and _by_openslide(case, now) and slide.vendor in _PLAIN_TIFFS):
        return None
    was_tried = _is_served(case, now) or log.has_declined("reader")
    # At other levels the tiles mostly lie between pixels, and are left to OpenSlide.
    if was_tried or slide.level or slide.jpeg is False or (slide.read_size or 0) > _LARGEST_SERVED:
        return None
    if not (read := _read_cost(case, now, cached + limit.SERVED_PAINTING)):
        return None
    advice = "Use wsiprof's decoder, if wsiprof is installed in the job's environment."
    return _remedy(advice, now.change("served", read=read), SERVE_BLOCKS)


def _has_blocks(slide: Slide) -> bool:
    """Whether the engine and `read_tiles` decode this level themselves."""
    if slide.vendor == "hamamatsu":
        # An NDPI file stores every fourfold level. OpenSlide may have made the others.
        is_ndpi = not slide.path.lower().endswith((".vms", ".vmu"))
        return is_ndpi and math.log2(slide.downsample) % 2 == 0
    if slide.vendor in ("philips", "dicom"):
        return not is_resampled(slide)
    return slide.vendor in _PLAIN_TIFFS


def is_resampled(slide: Slide) -> bool:
    """Whether OpenSlide blends the level's pixels, wherever a tile begins."""
    return slide.downsample % 1 != 0


def blocks_read_cost(case: Case, now: Pipeline) -> float | None:
    """A tile's time in the blocks reader, where that can take OpenSlide's place."""
    if not (case.slide and _by_openslide(case, now) and _has_blocks(case.slide)):
        return None
    return _read_cost(case, now, limit.BLOCKS_READER_COST)


def read_tiles(case: Case, now: Pipeline) -> Remedy | None:
    if case.origin.sampled:  # Its own costs are by the tile, and no tile was counted.
        return None
    read, slide = blocks_read_cost(case, now), case.slide
    if not (read and slide):
        return None
    # A transform that dwarfs the reading is no mere resize, and will not be free on a GPU.
    is_heavy = now.transform + now.collate > limit.ORDINARY_TRANSFORM * now.read
    if is_heavy and not (_is_served(case, now) or "cache" in now.changes):
        return None
    advice = "Decode each block only once"
    if case.engine.has_model:
        advice += ", and transform whole batches on the model's device"
    # A tile is now copied as it was read. Its workers share each batch, so the first comes soon.
    copy = 3 * slide.read_edge**2 * SECOND / limit.READ_TILES_BYTES_PER_S
    before = max(0, now.before - _copy_ns(case, now)) + copy
    before += 0 if case.on_gpu else now.transform
    fixed = now.fixed + limit.READ_TILES_START_NS / max(1, case.lane.batches["tiles"].sum())
    gone = dict.fromkeys(("opening", "transform", "collate", "workers_gc", "blocked"), 0)
    after = now.change(
        "read_tiles",
        read=read,
        before=before,
        fixed=fixed,
        workers=case.free_cores,
        batch=1,
        **gone,
    )
    return _remedy(f"{advice}.", after, READ_TILES, changes_results=case.engine.has_model)


def _copy_ns(case: Case, now: Pipeline) -> float:
    """The part of the time before the model that copies a tile to the GPU."""
    engine = case.engine
    if not (case.on_gpu and engine.batch_bytes and engine.batch_size):
        return 0
    pinned = engine.pin_memory or "pin" in now.changes
    speed = limit.PINNED_BYTES_PER_S if pinned else limit.PAGEABLE_BYTES_PER_S
    return min(now.before, engine.batch_bytes / engine.batch_size * SECOND / speed)


def pin_memory(case: Case, now: Pipeline) -> Remedy | None:
    if case.engine.pin_memory is not False or now.changes & {"pin", "read_tiles"}:
        return None
    if not (copy := _copy_ns(case, now)):
        return None
    left = copy * limit.PAGEABLE_BYTES_PER_S / limit.PINNED_BYTES_PER_S
    after = now.change("pin", before=now.before - copy + left, beside=max(now.beside, copy))
    return _remedy("Copy batches from pinned memory.", after, "pin_memory=True")


def half_precision(case: Case, now: Pipeline) -> Remedy | None:
    """Convolutions already use the tensor cores in fp32, and products of matrices do not."""
    engine, gpu = case.engine, case.lane.gpu
    if not gpu or engine.precision != "fp32" or engine.dense_share is None or "half" in now.changes:
        return None
    gain = limit.AUTOCAST_OVER_TF32
    if engine.dense_share >= 0.5 and not engine.tf32:
        is_large = _DATA_CENTRE_GPUS.search(gpu.name)
        gain = limit.AUTOCAST_DATA_CENTRE if is_large else limit.AUTOCAST_ELSEWHERE
    after = now.change("half", model=now.model / gain)
    return _remedy("Run the model in half precision.", after, AUTOCAST, changes_results=True)


def lighter_transform(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Lighten the transform, or move it to the GPU. At best."
    return _remedy(advice, now.change("transform", transform=0, blocked=0), changes_results=True)


def lighter_collate(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Let collate_fn only stack tiles, as uint8, and do the rest on the GPU. At best."
    return _remedy(advice, now.change("collate", collate=0, blocked=0), changes_results=True)


def local_storage(case: Case, now: Pipeline) -> Remedy | None:
    return _remedy("Copy the slides to local storage.", now.change("local", stored=0, least=0))


def less_collecting(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Call gc.collect() once a slide at most, and gc.freeze() once the job is set up."
    return _remedy(advice, now.change("gc", loop_gc=0, workers_gc=0))


def preprocess_in_workers(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Move that work into a DataLoader's workers, or onto the GPU."
    moved = now.before - _copy_ns(case, now)
    costs = {"before": now.before - moved, "transform": now.transform + moved}
    after = now.change("preprocess", **costs)
    more = None if case.slide and case.slide.reader == "blocks" else more_workers(case, after)
    if more and more.after and more.after.rate > (1 + limit.LOOP_COST) * after.rate:
        return more._replace(advice=advice)
    return _remedy(advice, after)


def write_beside(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Save in another thread, or once a slide."
    return _remedy(advice, now.change("write", after=0, beside=max(now.beside, now.after)))


def post_process_in_pool(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Do the work after the model in a pool of processes."
    return _remedy(advice, now.change("post", after=0, pooled=now.after))


def lighter_write(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Save less, without compression, or to faster storage. At best."
    return _remedy(advice, now.change("write", after=0))


def lighter_post_process(case: Case, now: Pipeline) -> Remedy | None:
    advice = "Lighten the work after the model, or move it to the GPU. At best."
    return _remedy(advice, now.change("post", after=0))


#: Those that a later step may make, with the least work first.
SETTINGS: tuple[Change, ...] = (
    *(more_workers, pin_memory, keep_open, larger_cache, serve_blocks, half_precision, read_tiles),
)
