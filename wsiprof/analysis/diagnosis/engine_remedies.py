"""What to do about each cause in wsiprof's own engine, and what it should gain."""

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.amplification import block_bytes
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.remedies import (
    UNSURE_OF_STORAGE,
    Remedy,
    faster_model,
    larger_batch,
    regained,
    uninterrupted_rate,
)
from wsiprof.units import MIB


def died(case: Case, finding: Finding) -> Remedy:
    advice = "The workers are restarted and no tile is lost; if memory ran out, lower --workers."
    return Remedy(advice, uninterrupted_rate(case, finding, dead=True))


def _overlap_waits(case: Case) -> tuple[int, float] | None:
    """A number of workers whose waits for storage would overlap, and the rate with them."""
    cost, split, stuck = forecast.lone_tile_ns(case), case.waited.split, case.in_workers.blocked
    if not cost or not split or not split.cpu or case.waited.busy < limit.WORKERS_BUSY:
        return None
    blocked = cost * stuck / split.cpu
    workers = forecast.useful_workers(case, cost, blocked)
    return (workers, forecast.rate_with(case, workers, cost, blocked)) if workers else None


def storage(case: Case, finding: Finding) -> Remedy:
    local = Remedy(
        "Copy the slides to local storage, as --stage DIR does.", regained(case, finding)
    )
    more = _overlap_waits(case) if case.engine.decode == "cpu" else None
    if more is None or case.shortage == "bandwidth":
        return local
    if case.shortage is None:
        flags = ("--workers", min(more[0], 2 * max(1, case.engine.workers)))
        return local._replace(alternatives=(Remedy(UNSURE_OF_STORAGE, None, flags),))
    return Remedy("Overlap the waits with more workers.", more[1], ("--workers", more[0]), (local,))


def _use_blocks(case: Case, cost: float) -> Remedy:
    more, settings = forecast.useful_workers(case, cost), case.settings
    advice = "Decode each block only once"
    if settings.supertile > 1 or settings.openslide_cache:
        # These two are refused beside the blocks reader, so the advice says to drop them.
        advice += ", without --supertile and --openslide-cache"
    rate = forecast.rate_with(
        case, more or case.engine.workers, cost, jobs=case.slide.blocks_jobs if case.slide else None
    )
    return Remedy(
        f"{advice}.", rate, ("--reader", "blocks", *(("--workers", more) if more else ()))
    )


def amplification(case: Case, finding: Finding) -> Remedy:
    slide = case.slide
    assert slide is not None
    if cost := forecast.blocks_tile_ns(case):
        return _use_blocks(case, cost)
    if slide.reader == "blocks" or slide.block is None:
        return Remedy("Each block is decoded only once, so more tiles would cost little more.")
    if slide.supertile > 1 and not case.settings.wants_openslide:
        return Remedy("Neighbouring tiles already share a cache that fits the blocks.")
    cache = max(64 * MIB, 4 * block_bytes(slide.block))  # A region can touch four blocks.
    flags = ("--supertile", 8, "--openslide-cache", f"{cache // MIB}MiB")
    return Remedy("Read many tiles at once, through a larger cache.", None, flags)


def decode(case: Case, finding: Finding) -> Remedy:
    cost, workers = forecast.lone_tile_ns(case), case.engine.workers
    if case.engine.decode == "gpu":
        return _beyond_gpu_decoding(case)
    if by_blocks := forecast.blocks_tile_ns(case):
        return _use_blocks(case, by_blocks)
    if not cost:
        return Remedy("The remedy shows once the workers have finished some tiles.")
    held_back = case.waited.busy < limit.WORKERS_BUSY
    if held_back and case.settings.prefetch:
        flags = ("--prefetch", 2 * max(workers, case.engine.prefetch))
        return Remedy(
            "Let the workers read further ahead.", forecast.rate_with(case, workers, cost), flags
        )
    if held_back:
        return Remedy("The run is too short to keep every worker busy; try --loop --duration 10.")
    ways = [*filter(None, [_decode_on_gpu(case)])]
    if more := forecast.useful_workers(case, cost):
        rate = forecast.rate_with(case, more, cost)
        ways.insert(0, Remedy("Put the idle cores to work.", rate, ("--workers", more)))
    if ways:
        first, *others = sorted(ways, key=lambda way: -(way.predicted or 0))
        return first._replace(alternatives=tuple(others))
    advice, slide = "Each core has its worker; only more cores would help.", case.awaited_slide
    if slide and slide.gpu_refusal:
        advice += f" The GPU cannot decode {slide.id}, as {slide.gpu_refusal}."
    return Remedy(advice)


def _decode_on_gpu(case: Case) -> Remedy | None:
    rate = forecast.rate_decoding_on_gpu(case, forecast.appetite(case))
    if rate is None or rate < case.rate * (1 + limit.LOOP_COST):
        return None
    return Remedy("Decode on the GPU, which gives the same pixels.", rate, ("--decode", "gpu"))


def _beyond_gpu_decoding(case: Case) -> Remedy:
    cost = case.awaited_slide and case.awaited_slide.cpu_tile_ns
    rate = forecast.rate_with(case, max(1, case.free_cores - 1), cost) if cost else 0
    if rate > case.rate * (1 + limit.LOOP_COST):
        return Remedy("The cores could decode faster than the GPU.", rate, ("--decode", "cpu"))
    return Remedy("The GPU decodes faster than these cores could; only a further GPU would help.")


def launch_bound(case: Case, finding: Finding) -> Remedy:
    if larger := larger_batch(case):
        flags = ("--batch-size", larger[0])
        return Remedy("Give each launch more work.", larger[1], flags, changes_results=True)
    return Remedy("Only a faster core would launch kernels sooner.", regained(case, finding))


def preprocess(case: Case, finding: Finding) -> Remedy:
    rate = regained(case, finding)
    if case.settings.serial_copy:
        return Remedy("Drop --serial-copy, so that copies overlap the model.", rate)
    if case.slide and case.slide.read_size != case.engine.tile_size:
        advice = "Choose an --mpp that the slide stores, so that no tile is resized."
        return Remedy(advice, rate, changes_results=True)
    return Remedy("The model is so light that moving its input costs as much as running it.")


def model(case: Case, finding: Finding) -> Remedy:
    ways = case.lane.ceiling.faster_ways if case.lane.ceiling else ()
    if not ways or case.engine.precision not in ("fp16", "bf16"):
        given = case.settings
        has_given_way = given.embeddings and not (given.precision or given.like)
        return faster_model(case, () if has_given_way else ("--precision", "fp16"))
    fp8_gain = limit.FP8_GAIN / (1 if "compile" in ways else limit.FUSED_GAIN)
    offers = {
        "compile": (
            "Reading keeps up; fuse the model's kernels.",
            limit.FUSED_GAIN,
            ("--compile",),
        ),
        "fp8": (
            "Run the model in 8 bits, if its error suits you.",
            fp8_gain,
            ("--precision", "fp8"),
        ),
    }
    first, *others = (
        Remedy(advice, _with_faster_model(case, gain), flags, changes_results=True)
        for advice, gain, flags in map(offers.__getitem__, ways)
    )
    return first._replace(alternatives=tuple(others))


def _with_faster_model(case: Case, gain: float) -> float:
    """The workers can give no more than if they never idled, but the GPU may take over."""
    loop = 1 - case.share("forward") * (1 - 1 / gain)
    if case.engine.decode == "gpu":
        return case.rate / loop
    by_workers = case.rate / max(loop, case.window.workers.busy or 0)
    if not case.settings.may_decode_on_gpu:
        return by_workers
    return max(by_workers, forecast.rate_decoding_on_gpu(case, case.rate / loop) or 0)


def startup(case: Case, finding: Finding) -> Remedy:
    times = "once more" if len(case.lane.head.devices) > 1 else "twice"
    advice = f"Open more slides at once, by naming the device {times} in --device."
    return Remedy(advice, regained(case, finding))
