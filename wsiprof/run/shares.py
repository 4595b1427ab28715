"""Which part of a cohort is this process's, going by what its launcher put in the environment."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from wsiprof.cgroup import usable_cores
from wsiprof.errors import InputError
from wsiprof.events.facts import Share
from wsiprof.slide_files import SlideEntry

TORCHRUN = "torchrun"
_WAY_OUT = "give --share RANK/COUNT, or --share off"
# Slurm numbers the batch script's own step, and salloc's shell, from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

Environment = Mapping[str, str]


class _Place(NamedTuple):
    launcher: str
    rank: int
    ranks: int
    job: str | None = None
    local_rank: int | None = None
    sharing: int = 1


def find_share(asked: str, slides: list[SlideEntry], env: Environment = os.environ) -> Share | None:
    """`asked` is the value of --share. Each task of an array may start ranks of its own."""
    if asked == "off":
        return None
    if asked == "auto":
        # Slurm's tasks are often given a slide each, and then have been shared out already.
        several = len(slides) > 1
        inner = _torchrun(env) or (several and _srun(env))
        places = [place for place in (several and _array(env), inner) if place]
    else:
        rank, count = map(int, asked.split("/"))
        places = [_Place("--share", rank, count)]
    rank, count = 0, 1
    for place in places:
        if not 0 <= place.rank < place.ranks:
            raise InputError(
                f"{place.launcher} gives rank {place.rank} of {place.ranks}, but ranks count from"
                f" 0; {_WAY_OUT}"
            )
        rank, count = rank * place.ranks + place.rank, count * place.ranks
    if count == 1:
        return None
    ids = "\0".join(slide.id for slide in slides).encode(errors="replace")
    return Share(
        rank=rank,
        count=count,
        launcher=" and ".join(place.launcher for place in places if place.ranks > 1),
        job=places[0].job and re.sub(r"[^\w.-]", "_", places[0].job)[:40],
        cohort_slides=len(slides),
        cohort_sha256=hashlib.sha256(ids).hexdigest(),
        local_rank=places[-1].local_rank,
        sharing=places[-1].sharing,
    )


def _number(env: Environment, *names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names:
        if text := env.get(name, "").strip():
            if not text.isdecimal():
                raise InputError(f"{name} is {text!r}, which is not a number; {_WAY_OUT}")
            return int(text)
    return None


def _torchrun(env: Environment) -> _Place | None:
    # Other programs set RANK for ends of their own.
    if not all(env.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")):
        return None
    rank, count, local = (_number(env, name) or 0 for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    job = env.get("TORCHELASTIC_RUN_ID", "none")
    if job == "none":  # Its default. The ranks of one machine still have one parent.
        job = env.get("SLURM_JOB_ID") or f"torchrun-{os.getppid()}"
    return _Place(TORCHRUN, rank, count, job, local, _number(env, "LOCAL_WORLD_SIZE") or 1)


def _srun(env: Environment) -> _Place | None:
    rank, step = _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_ID", "SLURM_STEPID")
    count = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    # A batch script, and the shell of `srun --pty`, call themselves task 0 of many and run alone.
    in_step = rank or step is not None or "SLURM_STEP_NUM_TASKS" in env
    alone = "SLURM_PTY_PORT" in env or (step or 0) >= _FIRST_SPECIAL_STEP
    if rank is None or count is None or not in_step or alone:
        return None
    job = env.get("SLURM_JOB_ID") and f"{env['SLURM_JOB_ID']}.{step or 0}"
    # Tasks that Slurm has not bound to cores of their own each see all of the job's.
    cores = _number(env, "SLURM_CPUS_PER_TASK")
    sharing = max(1, usable_cores() // cores) if cores else 1
    return _Place("srun", rank, count, job, _number(env, "SLURM_LOCALID"), sharing)


def _array(env: Environment) -> _Place | None:
    task, count, first, last, step = (
        _number(env, f"SLURM_ARRAY_TASK_{name}") for name in ("ID", "COUNT", "MIN", "MAX", "STEP")
    )
    if task is None or count is None:
        return None
    first, step = first or 0, step or 1
    if last is not None and last - first != (count - 1) * step:
        raise InputError(
            f"this job array has {count} tasks from {first} to {last}, unevenly spaced, so a task"
            f" cannot tell its share; {_WAY_OUT}"
        )
    return _Place("a job array", (task - first) // step, count, env.get("SLURM_ARRAY_JOB_ID"))
