"""Why the workers keep the loop waiting."""

import math

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import forecast
from wsiprof.analysis.diagnosis.amplification import explain_amplification
from wsiprof.analysis.diagnosis.case import Case, Finding
from wsiprof.analysis.diagnosis.rules.machine import workers_evidence
from wsiprof.analysis.diagnosis.rules.threads import worker_threads
from wsiprof.analysis.timeline.series import ratio, total
from wsiprof.analysis.timeline.stalls import Stall
from wsiprof.units import MS, SECOND, number, percent, plural

# Functions in which a worker that is not running can only be waiting for the slide's file.
READING_FRAMES = ("fetch ", "_fetch ", "read_region ", "_read_region ", "open ")


def interruptions(case: Case, dead: bool) -> list[Stall]:
    start, end = case.window.start, case.window.end
    return [
        stall
        for stall in case.lane.detector.interruptions
        if (stall.dead if dead else stall.stopped and not stall.dead)
        and stall.start <= end
        and (stall.end is None or stall.end > start)
    ]


def _interrupted(case: Case, stalls: list[Stall], cost: float) -> Finding | None:
    if not stalls:
        return None
    seconds = cost * (case.window.end - case.window.start) / SECOND
    again = f", the last of {len(stalls)} times" if len(stalls) > 1 else ""
    waited = f"The loop waited {number(seconds)} s for that." if seconds else "The loop went on."
    return Finding(cost, [f"{stalls[-1].symptom.capitalize()}{again}.", waited])


def worker_died(case: Case) -> Finding | None:
    return _interrupted(case, interruptions(case, True), case.waited.on_dead)


def worker_frozen(case: Case) -> Finding | None:
    return _interrupted(case, interruptions(case, False), case.waited.on_frozen)


def _hung_read(case: Case) -> str | None:
    """The sign of a read that has not returned, and so is in no job's figures."""
    if not case.starved or case.waited.unexplained < limit.UNEXPLAINED_WAIT * case.wait:
        return None
    for dump in case.dumps:
        thread = dump.threads[0]
        place = next(
            (frame for frame in thread.frames[:3] if frame.startswith(READING_FRAMES)), None
        )
        if place and not thread.running:
            who = "The loop" if dump.worker is None else f"Worker {dump.worker}"
            return f"{who} is blocked in {place}."
    blocked = case.samples(case.lane.timeline.system, "blocked_workers")
    if len(blocked) and (blocked > 0).mean() > limit.UNEXPLAINED_WAIT:
        return "A worker is in uninterruptible sleep, as when it waits for a disk."
    return None


def storage(case: Case) -> Finding | None:
    waited = case.waited
    share = min(case.in_workers.blocked, waited.in_storage)
    if sign := _hung_read(case):
        cost = waited.unexplained + waited.on_jobs * share
        return Finding(cost, [sign, case.waiting], "blocked")
    if share < limit.WORKER_SHARE:
        return None
    who = "The workers spend" if case.engine.workers else "The loop spends"
    sign = f"{who} {percent(share)} of each job blocked on the slide's file"
    if found := case.lane.file_system:
        sign += f", on {found.type} at {found.mount}"
    evidence = [f"{sign}.", *_describe_shortage(case), *workers_evidence(case)]
    return Finding(waited.on_jobs * share, evidence, "blocked")


def _describe_shortage(case: Case) -> list[str]:
    read = total(case.readings(case.lane.jobs, "bytes_read"))
    if not read:
        return []
    speed = f"{number(read * SECOND / (case.window.end - case.window.start) / 1e6)} MB/s"
    return {
        "bandwidth": [
            f"It is short of bandwidth: it gives {speed}, however many reads are waiting."
        ],
        "latency": [f"It is slow to answer, and gives {speed} only because reads wait their turn."],
        None: [f"It gives {speed}. This run cannot tell whether more readers would get more."],
    }[case.shortage]


def is_amplified(case: Case) -> bool:
    factor = case.window.workers.read_amplification
    return (factor or 0) >= limit.AMPLIFICATION


def read_amplification(case: Case) -> Finding | None:
    share, factor = (
        case.in_workers.work * case.waited.cpu_in_reads,
        case.window.workers.read_amplification,
    )
    if share < limit.WORKER_SHARE or not factor or not is_amplified(case):
        return None
    if case.slide is None or case.slide.block is None:
        return None
    opened = (each.facts for each in case.lane.slides.values() if each.t <= case.window.end)
    sign = explain_amplification(case.slide, factor)
    if len(blocks := {slide.block for slide in opened if slide.block}) > 1:
        width, height = max(blocks, key=math.prod)
        sign = (
            f"Tiles decode {number(factor)}x their pixels on average, over slides with blocks of"
            f" up to {width}x{height} px."
        )
    evidence = [sign, *workers_evidence(case)]
    jobs = case.lane.jobs
    faults = ratio(*(total(case.readings(jobs, name)) for name in ("minor_faults", "tiles")))
    if faults and faults >= limit.FAULTS_PER_TILE:
        evidence.append(f"Mapping fresh memory for it costs {number(faults)} page faults a tile.")
    return Finding(case.waited.on_jobs * share * (1 - 1 / factor), evidence)


def gpu_decoding(case: Case) -> list[str]:
    """A line of evidence, if the GPU decodes beside the model."""
    if not (share := case.share("gpu_decode")):
        return []
    codec = case.awaited_slide.codec_name if case.awaited_slide else "blocks"
    return [f"Decoding {codec} on the GPU takes {percent(share, 1)} of its time from the model."]


def decode(case: Case) -> Finding | None:
    reading, cost = case.waited.cpu_in_reads, case.window.workers.cpu_ns_per_tile
    share, beside_model = case.in_workers.work * reading, case.share("gpu_decode")
    if share < limit.WORKER_SHARE or is_amplified(case) or not case.sees_reads:
        is_costly = beside_model >= limit.GPU_DECODE_COST
        return Finding(beside_model, gpu_decoding(case)) if is_costly else None
    slide = case.awaited_slide
    decoding = "Decoding JPEG 2000" if slide and slide.codec == "jpeg2000" else "Decoding"
    if case.engine.decode == "gpu":
        sign = f"{decoding} on the GPU gives {number(case.rate)} tiles/s."
        evidence = [case.waiting, sign, *gpu_decoding(case)]
        return Finding(case.waited.on_jobs * share + beside_model, evidence)
    libraries = " and ".join(read.library for read in case.lane.file_reads)
    work = (
        f"Reading with {libraries} takes" if libraries and not case.slide else f"{decoding} takes"
    )
    workers, cores = case.engine.workers, plural(case.machine.usable_cores, "core")
    taken = f"{number(cost * reading / MS)} ms a tile" if cost else f"{percent(share)} of each job"
    evidence = [
        case.waiting,
        f"{work} {taken} in"
        f" {plural(workers, 'worker') if workers else 'the loop'}, with"
        f" {number(case.window.cores_used)} of {cores} in use.",
    ]
    if case.waited.in_opens >= limit.WORKER_SHARE:
        evidence.append(f"Opening slides takes {percent(case.waited.in_opens)} of their time.")
    return Finding(case.waited.on_jobs * share * _avoidable(case), evidence)


def _avoidable(case: Case, share: float = 0) -> float:
    """The larger the `share` of a job that a script's own work takes, the less of it is needed."""
    floor = limit.WATCHED_DECODE_FLOOR if case.origin.times_dataset else limit.DECODE_FLOOR
    # Time in which too many threads queue is theirs to answer for.
    queued = found[1] if (found := worker_threads(case)) else 0
    return max(floor, share, forecast.avoidable_decoding(case)) * (1 - queued)


def transform(case: Case) -> Finding | None:
    if not case.origin.times_dataset:
        return None
    work = case.in_workers.work * case.waited.cpu_in_transform
    # With no read seen, a blocked worker may as well be waiting for storage.
    blocked = case.blocked_elsewhere - _blocked_in_collate(case) if case.sees_reads else 0
    if work + blocked < limit.WORKER_SHARE:
        return None
    jobs = case.lane.jobs
    tiles = total(case.readings(jobs, "tiles"))
    spent, read = (
        ratio(total(case.readings(jobs, f"{n}_ns")), tiles) for n in ("transform", "read")
    )
    sign = f"The dataset spends {number(spent and spent / MS)} ms a tile"
    if case.origin.sampled:
        sign = f"The dataset spends {percent(work + blocked)} of each job outside a slide library."
    elif read is None:
        sign += ". No slide library was seen, so that includes its reading."
    else:
        sign += f" outside the slide library, against {number(read / MS)} ms reading."
    cost = case.waited.on_jobs * (work * _avoidable(case, work) + blocked)
    return Finding(cost, [sign, *workers_evidence(case)])


def _blocked_in_collate(case: Case) -> float:
    return min(case.blocked_elsewhere, case.waited.in_collate)


def collate(case: Case) -> Finding | None:
    work, blocked = case.in_workers.work * case.waited.cpu_in_collate, _blocked_in_collate(case)
    if work + blocked < limit.COLLATE_SHARE:
        return None
    spent = ratio(*(total(case.readings(case.lane.jobs, name)) for name in ("collate_ns", "tiles")))
    each = f", {number(spent / MS)} ms a tile" if spent else ""
    sign = f"The loader's collate function takes {percent(work + blocked)} of each job{each}."
    cost = case.waited.on_jobs * (work * _avoidable(case, work) + blocked)
    return Finding(cost, [sign, *workers_evidence(case)])


def unexplained_wait(case: Case) -> Finding | None:
    waited = case.waited
    if not case.starved or _hung_read(case):
        return None
    if case.is_blind:
        busy = percent(case.window.workers.busy)
        unseen = f"The workers want a core {busy} of the time, but what for only stacks can tell."
        return Finding(case.wait * case.in_workers.own, [case.waiting, unseen])
    is_timed = case.origin.times_dataset and case.sees_reads
    elsewhere = 0 if is_timed else case.blocked_elsewhere - _blocked_in_collate(case)
    cost = waited.unexplained + waited.on_jobs * (elsewhere if waited.split else 1)
    if cost < limit.UNEXPLAINED_WAIT * case.wait or case.gil.held >= limit.GIL_PROBES:
        return None
    if waited.split is None:
        missing = "No worker has finished a job in this span, so how they spend it is not known."
    elif waited.unexplained >= cost / 2:
        missing = f"For {percent(waited.unexplained / case.wait)} of that, no job is known to run."
    else:
        missing = f"The workers are blocked outside their reads for {percent(elsewhere)} of a job."
    no_stacks = case.lane.timeline.limits.get("stacks")
    hint = [f"Stacks would say more, but {no_stacks}."] if no_stacks else []
    return Finding(cost, [case.waiting, missing, *hint])
