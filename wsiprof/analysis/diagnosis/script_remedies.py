"""What to change in a user's own pipeline, in its terms, and what that should gain."""

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.remedies import (
    Remedy,
    faster_model,
    larger_batch,
    lighter_transform,
    regained,
    uninterrupted_rate,
)
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.units import SECOND

_SET_CACHE = "slide.set_cache(OpenSlideCache(1 << 30))"
_READ_TILES = "wsiprof.read_tiles"
_BLOCK_FORMATS = ("aperio", "generic-tiff")


def _summed(case: Case, name: str) -> float | None:
    return total(case.readings(case.lane.jobs, name))


def _by_openslide(case: Case) -> bool:
    return case.slide is not None and case.slide.reader == "openslide"


def _workers(case: Case, count: int) -> str:
    if case.slide and case.slide.reader == "blocks":
        return f"{_READ_TILES}(workers={count})"
    has_loader = case.engine.pin_memory is not None
    return f"num_workers={count}" if has_loader else f"DataLoader(num_workers={count})"


def _tile_ns(case: Case) -> float | None:
    """With no loader, a job's reads may each feed many tiles, so the loop's count is used."""
    tiles = case.rate * (case.window.end - case.window.start) / SECOND
    own_count = case.engine.pin_memory is None and tiles
    return ratio(_summed(case, "cpu_ns"), tiles) if own_count else forecast.lone_tile_ns(case)


def _more_workers(case: Case) -> Remedy | None:
    cost, split = _tile_ns(case), case.waited.split
    if not cost or not split or not split.cpu:
        return None
    stuck = case.in_workers.blocked
    blocked = cost * stuck / split.cpu if stuck >= limit.WORKER_SHARE else 0
    if not (more := forecast.useful_workers(case, cost, blocked)):
        return None
    advice = "Overlap the waits with more workers." if blocked else "Put the idle cores to work."
    return Remedy(advice, forecast.rate_with(case, more, cost, blocked), (_workers(case, more),))


def _read_cost(case: Case, amplification: float) -> float | None:
    """A tile's CPU time in the library, were this many pixels decoded for each one used."""
    now, cost = case.window.workers.read_amplification, _tile_ns(case)
    if not now or not cost:
        return None
    return cost * case.waited.cpu_in_reads * amplification / (now + limit.OPENSLIDE_PAINTING)


def _larger_cache(case: Case) -> Remedy | None:
    cached = ratio(_summed(case, "pixels_if_cached"), _summed(case, "pixels_covered"))
    now, cost = case.window.workers.read_amplification, _tile_ns(case)
    if not _by_openslide(case) or cached is None or not now or cached > now / 2:
        return None
    reading = _read_cost(case, cached + limit.OPENSLIDE_PAINTING)
    if not reading or not cost:
        return None
    rate = forecast.rate_with(
        case, case.engine.workers, reading + cost * (1 - case.waited.cpu_in_reads)
    )
    return Remedy("Keep decoded blocks, at up to 1 GiB in each worker.", rate, (_SET_CACHE,))


def _read_tiles(case: Case) -> Remedy | None:
    cost = _read_cost(case, limit.BLOCKS_READER_COST)
    if not (cost and case.slide and _by_openslide(case) and case.slide.vendor in _BLOCK_FORMATS):
        return None
    advice = "Decode each block only once, and transform whole batches on the model's device."
    return Remedy(advice, forecast.rate_with(case, case.cores, cost), (_READ_TILES,))


def _first_of(case: Case, options: list[Remedy | None], otherwise: str) -> Remedy:
    """The first that is worth it, with the rest as its alternatives. The least work comes first."""
    least = case.rate * (1 + limit.LOOP_COST)
    useful = [option for option in options if option and (option.predicted or 0) > least]
    return useful[0]._replace(alternatives=tuple(useful[1:])) if useful else Remedy(otherwise)


def _keep_open(case: Case) -> Remedy | None:
    if case.waited.in_opens < limit.WORKER_SHARE:
        return None
    advice = "Open each slide once in a worker, not again for every item."
    return Remedy(advice, forecast.rate_without(case, case.waited.in_opens, 0))


def decode(case: Case, finding: Finding) -> Remedy:
    options = [_keep_open(case), _more_workers(case), _read_tiles(case)]
    return _first_of(case, options, "Each core has its worker; only more cores would help.")


def amplification(case: Case, finding: Finding) -> Remedy:
    options = [_larger_cache(case), _read_tiles(case)]
    advice = f"Read neighbouring tiles as one region through one open slide, or use {_READ_TILES}."
    return _first_of(case, options, advice)


def transform(case: Case, finding: Finding) -> Remedy:
    more = _first_of(case, [_more_workers(case)], "")
    return more if more.flags else lighter_transform(case, finding)


def storage(case: Case, finding: Finding) -> Remedy:
    local = Remedy("Copy the slides to local storage.", regained(case, finding))
    more = _first_of(case, [_more_workers(case)], "")
    advice = "Copy the slides to local storage, or overlap the waits."
    return more._replace(advice=advice) if more.flags else local


def preprocess(case: Case, finding: Finding) -> Remedy:
    advice = "Move that work into a DataLoader's workers, or onto the GPU."
    move, engine = Remedy(advice, regained(case, finding)), case.engine
    if not (
        case.on_gpu and engine.pin_memory is False and engine.batch_bytes and engine.batch_size
    ):
        return move
    bytes_per_second = case.rate * engine.batch_bytes / engine.batch_size
    saved = bytes_per_second * (1 / limit.PAGEABLE_BYTES_PER_S - 1 / limit.PINNED_BYTES_PER_S)
    rate = forecast.rate_without(case, 0, min(saved, finding.cost))
    pin = Remedy("Copy batches from pinned memory.", rate, ("pin_memory=True",))
    return pin if saved >= finding.cost / 2 else move._replace(alternatives=(pin,))


def launch_bound(case: Case, finding: Finding) -> Remedy:
    if larger := larger_batch(case):
        return Remedy("Give each launch more work.", larger[1], (f"batch_size={larger[0]}",))
    return Remedy("Launch fewer kernels, as with torch.compile.", regained(case, finding))


def died(case: Case, finding: Finding) -> Remedy:
    advice = "A DataLoader does not replace its workers; if memory ran out, lower num_workers."
    return Remedy(advice, uninterrupted_rate(case, finding, dead=True))


def startup(case: Case, finding: Finding) -> Remedy:
    advice = "Keep one process and one loader for many slides, or prepare the next one early."
    if case.first_pass > finding.cost / 2 or len(case.lane.loader_starts) == 1:
        advice = "That is paid once, so profile a longer run."
    return Remedy(advice, regained(case, finding))


def model(case: Case, finding: Finding) -> Remedy:
    return faster_model(case, ('torch.autocast("cuda")',))
