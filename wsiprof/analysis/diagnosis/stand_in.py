"""wsiprof's engine in place of a recognised CLAM or TRIDENT: its command, and its rate."""

import math
import shlex

from wsiprof.analysis import thresholds as limit
from wsiprof.analysis.diagnosis import script_changes
from wsiprof.analysis.diagnosis.case import Case
from wsiprof.analysis.diagnosis.pipeline import Pipeline, measure_pipeline
from wsiprof.analysis.diagnosis.remedies import Remedy
from wsiprof.events.command import ToolJob
from wsiprof.tool_presets import TOOL_PRESETS
from wsiprof.tools import TOOLS

RECORD_LIKE = "wsiprof record --like"


def recognised_job(case: Case) -> ToolJob | None:
    """The job that this loop does, if its model is the one that the command line names."""
    log = case.lane.timeline.command
    if len(log.tool_jobs) != 1 or case.slide is None or not case.engine.has_model:
        return None
    job = log.tool_jobs[0].job
    if (known := TOOL_PRESETS[job.tool].get(job.model)) is None:
        return None
    if case.origin.sampled:  # Nothing is known of its model.
        return job
    sizes = [each.parameters for each in log.models.values() if each.loop == case.lane.loop]
    sizes = [size for size in sizes if size != 0]
    is_as_large = len(set(sizes)) == 1 and math.isclose(
        sizes[0] or 0, known.preset.parameters, rel_tol=limit.SAME_PARAMETERS
    )
    return job if is_as_large and case.engine.tile_size in (None, known.preset.size) else None


def stand_in(case: Case, job: ToolJob, now: Pipeline | None, is_halved: bool) -> Remedy:
    """`now` is the loop after the earlier steps, and it `is_halved` if one of those is autocast."""
    tool = TOOLS[job.tool].label
    advice = f"Run wsiprof's engine in place of {tool}."
    if case.origin.sampled or case.lane.timeline.end is None:
        advice = f"Stop {tool}, and run wsiprof's engine in its place."
    advice += " It writes the same files, and skips the slides that are done."
    flags = RECORD_LIKE, job.tool, *_precision(case, job, is_halved)
    after = now and _as_engine(case, now)
    # On a CPU the engine does not follow TRIDENT into 16 bits, and fp32 was not measured.
    if not case.on_gpu and case.engine.precision not in (None, "fp32") and len(flags) == 2:
        after = None
    return Remedy(advice, after.rate if after else None, flags, after=after, changes_results=True)


def _precision(case: Case, job: ToolJob, is_halved: bool) -> tuple[str, ...]:
    """The flag, where the precision so far is not the one that --like would choose."""
    if not (case.on_gpu or case.lane.timeline.command.has_applied("autocast")):
        return ()
    default = TOOL_PRESETS[job.tool][job.model].precision if case.on_gpu else "fp32"
    wanted = case.engine.precision or default
    wanted = "fp16" if is_halved and wanted == "fp32" else wanted
    if wanted == default:
        return ()
    return "--precision", wanted if wanted == "fp32" else f"autocast-{wanted}"


def _as_engine(case: Case, now: Pipeline) -> Pipeline:
    """Only decoding and the model are left, and on a CPU the transform: the rest is overlapped."""
    in_loop = now.before if "read_tiles" in now.changes else now.transform
    gone = (
        *("opening", "transform", "collate", "workers_gc", "blocked"),
        *("after", "loop_gc", "beside", "pooled", "fixed"),
    )
    return now.change(
        "read_tiles",
        read=_read_cost(case, now),
        before=0 if case.on_gpu else in_loop,
        workers=case.free_cores,
        batch=1,
        tiles=math.inf,
        **dict.fromkeys(gone, 0),
    )


def _read_cost(case: Case, now: Pipeline) -> float:
    if not (case.slide and script_changes.is_resampled(case.slide)):
        return script_changes.blocks_read_cost(case, now) or now.read
    # --like leaves such a level to OpenSlide, even if an earlier step took it to `read_tiles`.
    return (measure_pipeline(case) or now).read if "read_tiles" in now.changes else now.read


def record_command(case: Case, job: ToolJob, flags: list[str]) -> str | None:
    """`flags` are the remedy's. None for a redacted session, whose paths are gone."""
    if not job.slides.startswith("/"):
        return None
    folder = shlex.quote(job.slides)
    slides = " ".join(f"{folder}/*{shlex.quote(ending)}" for ending in job.endings) or folder
    options = {
        "--manifest": job.manifest,
        "--coords": job.coords,
        "--model": job.model,
        "--weights": job.weights,
        "--device": _device(case, job),
        "--embeddings": job.embeddings,
    }
    words = [word for flag, value in options.items() if value for word in (flag, value)]
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in job.variables)
    rest = shlex.join([*words, "--resume", *flags[2:]])
    return f"{variables}{RECORD_LIKE} {job.tool} --slide {slides} {rest}"


def _device(case: Case, job: ToolJob) -> str | None:
    """By default both the tools and the engine take the first GPU, or with none the CPU."""
    if job.gpus and max(job.gpus) < 0:
        return "cpu"
    if job.gpus in ((), (0,)) or not case.on_gpu:
        return None
    return ",".join(f"cuda:{index}" for index in job.gpus if index >= 0)
