"""What holds a run back, with the evidence, and what to try."""

import math
from dataclasses import dataclass, field

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.timeline import Timeline
from wsiprof.analysis.window import Window
from wsiprof.events.facts import Engine, Slide
from wsiprof.units import MS, SECOND, number, percent, plural, size


@dataclass(frozen=True)
class Verdict:
    """`evidence` is a list of sentences, the most telling first."""

    cause: str
    evidence: list[str]
    advice: str
    other_causes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    predicted_tiles_per_second: float | None = None


@dataclass(frozen=True)
class Case:
    """All that the rules may look at."""

    window: Window
    engine: Engine
    slide: Slide
    cores: int
    ceiling: float | None

    @property
    def wait(self) -> float:
        return self.window.shares["loader_wait"] or 0

    @property
    def on_gpu(self) -> bool:
        return self.engine.device != "cpu"

    @property
    def waiting(self) -> str:
        who = "GPU" if self.on_gpu else "model" if self.engine.weights else "loop"
        return f"The {who} waits for tiles {percent(self.wait)} of the time."


def judge(timeline: Timeline, window: Window | None) -> Verdict:
    opened = timeline.slide_at(window.end) if window else None
    if window is None or opened is None or timeline.engine is None:
        return Verdict("unknown", ["No batch has been timed."], "A verdict needs tiles to run.")
    if window.end - window.start < limit.VERDICT_MIN_NS:
        evidence = f"Only {number((window.end - window.start) / MS)} ms of the loop were timed."
        return Verdict("unknown", [evidence], "Run for longer, as with --loop --duration 10.")
    ceiling = timeline.ceiling.tiles_per_second if timeline.ceiling else None
    case = Case(window, timeline.engine, opened.facts, timeline.head.machine.usable_cores, ceiling)
    if case.wait < limit.STARVED_WAIT:
        return _judge_fed(case)
    return _unexplained_wait(case) or _read_amplification(case) or _decode(case)


def _judge_fed(case: Case) -> Verdict:
    window = case.window
    forward, rate = window.shares["forward"] or 0, window.tiles_per_second or 0
    share = f"The model takes {percent(forward)} of the loop's time"
    if forward < limit.MODEL_FORWARD or not case.ceiling:
        others = {stage: value or 0 for stage, value in window.shares.items() if stage != "forward"}
        stage = max(others, key=others.__getitem__)
        evidence = f"{share}, and {stage.replace('_', ' ')} {percent(others[stage])}."
        return Verdict("unknown", [evidence], "Neither the model nor the reader explains this.")
    if window.gpu_busy is not None and forward - window.gpu_busy > limit.LAUNCH_GAP:
        evidence = f"{share}, yet a kernel runs for only {percent(window.gpu_busy)}."
        advice = "Kernels are launched too slowly: the batch is small or the host is busy."
        return Verdict("unknown", [evidence], advice)
    evidence = f"{share} and runs at {percent(rate / case.ceiling)} of its ceiling."
    if rate < limit.MODEL_OF_CEILING * case.ceiling:
        advice = "The model is slower than in warm-up: it shares its device, or batches are short."
        return Verdict("unknown", [evidence], advice)
    if rate > limit.OVER_CEILING * case.ceiling:
        evidence = f"{share}. It outruns its ceiling, so something slowed the warm-up."
    if case.on_gpu and case.engine.precision == "fp32":
        advice = "Reading keeps up; half precision would speed the model."
        return Verdict("model", [evidence], advice, flags=["--precision", "fp16"])
    device = "faster GPU" if case.on_gpu else "GPU"
    advice = f"Reading keeps up; only a smaller model or a {device} would go faster."
    return Verdict("model", [evidence], advice, predicted_tiles_per_second=max(rate, case.ceiling))


def _unexplained_wait(case: Case) -> Verdict | None:
    load = case.window.workers
    if load.busy is None or load.on_cpu is None:
        found, advice = "No worker has finished a job.", "The cause shows once one does."
    elif load.busy < limit.WORKERS_BUSY:
        found = f"The workers are in a job only {percent(load.busy)} of the time."
        advice = "Look for stalls, slides that take long to tile, or too small a --prefetch."
    elif load.on_cpu < limit.WORKERS_ON_CPU:
        found = f"The workers are on a core for only {percent(load.on_cpu)} of each job."
        advice = "They are waiting, for storage or for a core; PSI shows which."
        if case.engine.workers > case.cores:
            flags = ["--workers", str(case.cores)]
            return Verdict("unknown", [case.waiting, found], "They outnumber the cores.", [], flags)
    else:
        return None
    return Verdict("unknown", [case.waiting, found], advice)


def _read_amplification(case: Case) -> Verdict | None:
    slide, amplification = case.slide, case.window.workers.read_amplification
    if amplification is None or amplification < limit.AMPLIFICATION or slide.block is None:
        return None
    width, height = slide.block
    block = f"{width} px" if width == height else f"{width}x{height} px"
    decodes = f"Each {slide.read_size} px tile decodes {number(amplification)}x its pixels"
    cache, needed = slide.openslide_cache_bytes, width * height * 4
    if cache is None:
        evidence = f"{decodes}: the tiles use little of each {block} block."
        advice = "Each block is decoded only once, so more tiles would cost little more."
        return Verdict("read-amplification", [evidence, case.waiting], advice)
    if needed > cache:
        why = f"a {block} block needs {size(needed)} and OpenSlide's cache holds {size(cache)}"
    else:
        why = f"OpenSlide decodes the same {block} blocks again"
    evidence_list = [f"{decodes} (estimated): {why}.", case.waiting]
    if slide.blocks_tile_ns:
        return _use_blocks("read-amplification", evidence_list, case)
    advice = "Read many tiles at once, through a larger cache."
    flags = ["--supertile", "8", "--openslide-cache", f"{max(256, needed >> 18)}MiB"]
    return Verdict("read-amplification", evidence_list, advice, flags=flags)


def _decode(case: Case) -> Verdict:
    load, workers = case.window.workers, case.engine.workers
    readers = plural(workers, "worker") if workers else "the loop"
    cost = None if load.cpu_ns_per_tile is None else load.cpu_ns_per_tile / MS
    evidence = [
        case.waiting,
        f"Decoding takes {number(cost)} ms a tile in {readers}, with"
        f" {number(case.window.cores_used)} of {plural(case.cores, 'core')} in use.",
    ]
    if case.slide.blocks_tile_ns:
        return _use_blocks("decode", evidence, case)
    if load.cpu_ns_per_tile and (more := _more_workers(case, load.cpu_ns_per_tile)):
        predicted = _predict(case, more, load.cpu_ns_per_tile)
        flags = ["--workers", str(more)]
        return Verdict("decode", evidence, "Put the idle cores to work.", [], flags, predicted)
    return Verdict("decode", evidence, "Each core has its worker; only more cores would help.")


def _use_blocks(cause: str, evidence: list[str], case: Case) -> Verdict:
    cost = case.slide.blocks_tile_ns
    assert cost is not None
    more = _more_workers(case, cost)
    flags = ["--reader", "blocks", *(["--workers", str(more)] if more else [])]
    predicted = _predict(case, more or case.engine.workers, cost)
    return Verdict(cause, evidence, "Decode each block only once.", [], flags, predicted)


def _more_workers(case: Case, ns_per_tile: float) -> int | None:
    """The number of workers worth having, if that is more than there are."""
    useful = max(1, case.cores - case.on_gpu)
    if case.ceiling:
        useful = min(useful, math.ceil(case.ceiling * ns_per_tile / SECOND * limit.WORKER_HEADROOM))
    return useful if useful > case.engine.workers and case.cores > 1 else None


def _predict(case: Case, workers: int, ns_per_tile: float) -> float:
    seconds_per_tile = ns_per_tile / SECOND
    supply = min(max(1, workers), case.cores) / seconds_per_tile
    if not case.ceiling:
        return supply
    if case.on_gpu:
        return min(supply, case.ceiling)
    # On a CPU the workers take their cores from the model.
    return min(supply, 1 / (1 / case.ceiling + seconds_per_tile / case.cores))


def suggestion(flags: list[str], advice: str, predicted: float | None, rate: float | None) -> str:
    """The advice as one line, with the flags to try and what they should gain."""
    if not flags:
        return advice
    line = f"{advice} Try {' '.join(flags)}"
    if predicted is None:
        return line
    gain = f" ({number(predicted / rate)}x)" if rate else ""
    return f"{line}: about {number(predicted)} tiles/s{gain}"
