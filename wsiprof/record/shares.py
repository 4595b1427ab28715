"""Which part of a cohort is this process's, going by what its launcher put in the environment."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsiprof.errors import InputError
from wsiprof.events.facts import Share
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.system.cgroup import usable_cores

TORCHRUN, ARRAY = "torchrun", "a job array"
_WAY_OUT = "give --share RANK/COUNT, or --share off"
# Slurm numbers the batch script's own step, and salloc's shell, from here up. From 26.05 on it
# writes the same 32 bits as a negative number.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_RANK_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")

Environment = Mapping[str, str]


class _Place(NamedTuple):
    """`job` is the same for all the tasks of one launch."""

    launcher: str
    rank: int
    ranks: int
    job: str | None = None
    local_rank: int | None = None
    sharing: int = 1


def find_share(asked: str, slides: list[SlideEntry], env: Environment = os.environ) -> Share | None:
    """`asked` is the value of --share. Only a share that a launcher gave has a `launch`."""
    if asked == "off":
        return None
    if asked == "auto":
        places = _places(env, several=len(slides) > 1)
    else:
        rank, count = map(int, asked.split("/"))
        places = [_Place("--share", rank, count)]
    return _share(places, slides, is_launch=asked == "auto")


def find_launch(slides: list[SlideEntry], env: Environment = os.environ) -> Share | None:
    """The share that the launcher would give for many slides, if it can be told."""
    with suppress(InputError):
        return _share(_places(env, several=True), slides, is_launch=True)
    return None


def _share(places: list[_Place], slides: list[SlideEntry], is_launch: bool) -> Share | None:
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
    job = places[0].job and re.sub(r"[^\w.-]", "_", places[0].job)[:40]
    return Share(
        rank=rank,
        count=count,
        launcher=" and ".join(place.launcher for place in places if place.ranks > 1),
        job=job,
        cohort_slides=len(slides),
        cohort_sha256=hashlib.sha256(ids).hexdigest(),
        local_rank=places[-1].local_rank,
        sharing=places[-1].sharing,
        launch=f"{job or 'job'}-of-{count}" if is_launch else None,
    )


def launchers_thread_limit(env: Environment = os.environ) -> dict[str, None]:
    """The variable to unset, if a launcher set it to keep its ranks from each taking every core.

    The engine divides the cores among the ranks itself. The user's own value is left alone.
    """
    if env.get("OMP_NUM_THREADS") != "1" or not env.get("LOCAL_RANK"):
        return {}
    with suppress(OSError):  # Slurm's daemon keeps its environment to itself.
        if b"\0OMP_NUM_THREADS=" in _environment_of(_launcher_pid()):
            return {}
    return {"OMP_NUM_THREADS": None}


def _launcher_pid() -> int:
    """The nearest ancestor that is not itself a rank, since a rank may be a shell script."""
    pid = os.getppid()
    with suppress(OSError):
        while b"\0LOCAL_RANK=" in _environment_of(pid):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def _environment_of(pid: int) -> bytes:
    return b"\0" + Path(f"/proc/{pid}/environ").read_bytes()


def _places(env: Environment, several: bool) -> list[_Place]:
    """From the outermost launcher in, as each task of one may start another."""
    if torchrun := _torchrun(env):
        # With --standalone, each machine's ranks count from 0 and know of no others.
        machines = _srun(env) if torchrun.ranks == torchrun.sharing else None
        inner = [machines if machines and machines.ranks > 1 else None, torchrun]
    else:
        # A task that is given one slide has been shared out already. It keeps its session's name.
        inner = [_srun(env) or _ranked(env) if several else None]
    return [place for place in (_array(env) if several else None, *inner) if place]


def _number(env: Environment, *names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names:
        if text := env.get(name, "").strip():
            if not text.removeprefix("-").isdecimal():
                raise InputError(f"{name} is {text!r}, which is not a number; {_WAY_OUT}")
            return int(text)
    return None


def _ranked(env: Environment) -> _Place | None:
    """By torchrun's names, which other launchers use too, and into which enroot copies Slurm's."""
    # Other programs set RANK for ends of their own.
    if not all(env.get(name) for name in _RANK_NAMES):
        return None
    rank, count, local = (_number(env, name) or 0 for name in _RANK_NAMES)
    meeting = "-".join(filter(None, map(env.get, ("MASTER_PORT", "MASTER_ADDR"))))
    return _Place("RANK", rank, count, env.get("SLURM_JOB_ID") or meeting or None, local)


def _torchrun(env: Environment) -> _Place | None:
    is_torchrun = env.get("LOCAL_WORLD_SIZE") or env.get("TORCHELASTIC_RUN_ID")
    if not is_torchrun or (place := _ranked(env)) is None:
        return None
    sharing, job = _number(env, "LOCAL_WORLD_SIZE") or 1, env.get("TORCHELASTIC_RUN_ID", "none")
    if job == "none":  # Its default.
        job = place.job or TORCHRUN
        if sharing == place.ranks and not env.get("SLURM_JOB_ID"):
            job = f"{TORCHRUN}-{_launcher_pid()}"
    return place._replace(launcher=TORCHRUN, job=job, sharing=sharing)


def _srun(env: Environment) -> _Place | None:
    rank, step = _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_ID", "SLURM_STEPID")
    count = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    in_step = rank or step is not None or "SLURM_STEP_NUM_TASKS" in env
    if rank is None or count is None or not in_step:
        return None
    # A batch script, and the shell of `srun --pty`, call themselves task 0 of many and run alone.
    # Tasks that are started from that shell inherit its variable, but have no terminal.
    is_shell = rank == 0 and "SLURM_PTY_PORT" in env and _has_terminal()
    if is_shell or not 0 <= (step or 0) < _FIRST_SPECIAL_STEP:
        return None
    job = env.get("SLURM_JOB_ID") and f"{env['SLURM_JOB_ID']}.{step or 0}"
    # Tasks that Slurm has not bound to cores of their own each see all of the job's.
    cores = _number(env, "SLURM_CPUS_PER_TASK")
    sharing = max(1, usable_cores() // cores) if cores else 1
    return _Place("srun", rank, count, job, _number(env, "SLURM_LOCALID"), sharing)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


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
    return _Place(ARRAY, (task - first) // step, count, env.get("SLURM_ARRAY_JOB_ID"))
