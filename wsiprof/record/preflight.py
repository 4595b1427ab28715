"""What can be checked before the engine starts, and the description that heads the session."""

import math
import os
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from wsiprof import __version__
from wsiprof.errors import InputError
from wsiprof.events.facts import Run
from wsiprof.inputs.slide_names import SlideEntry, slide_id
from wsiprof.per_model import per_model
from wsiprof.probes.job_family import find_job
from wsiprof.probes.machine import describe_machine, own_commit
from wsiprof.record.script.changes import check_changes
from wsiprof.record.workset import Workset, choose_slides
from wsiprof.settings import WEIGHT_WORDS, Settings
from wsiprof.store.format import log_path, rank_path
from wsiprof.store.locks import keep_off_inputs
from wsiprof.system import cgroup


def require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("recording needs Linux; `replay` and `report` work here")


def plan_run(settings: Settings, out: Path | None) -> tuple[Run, Path, Workset]:
    """Raises `InputError` for anything wrong that shows without opening a slide or a model."""
    require_linux()
    settings.check()
    for each in per_model(settings):
        if each.weights not in WEIGHT_WORDS and not Path(each.weights).is_file():
            raise InputError(
                f"no weights file {each.weights}; give a file, auto, pretrained or random"
            )
    chosen = choose_slides(settings, out.parent if out else Path())
    paths = [slide.path for slide in chosen.slides]
    if (share := chosen.share) and share.job:
        out = out or Path(f"wsiprof-{share.job}.json")
    given = msgspec.to_builtins(chosen.settings)
    inputs = [*paths, *(slide.path for slide in chosen.others), *settings.input_files]
    run, out = _describe(given, paths, out, inputs)
    _check_encodable(chosen)
    says_more = any(
        slide != SlideEntry(slide.path, slide_id(slide.path)) for slide in chosen.slides
    )
    run = msgspec.structs.replace(
        run,
        listed=chosen.slides if settings.manifest or says_more else [],
        devices=chosen.devices,
        share=share,
        sample=chosen.sample,
        resume=chosen.resume,
    )
    if share and os.path.lexists(out):
        raise InputError(f"{out} exists, and would hide the ranks' sessions; choose another --out")
    return run, rank_path(out, share.rank) if share else out, chosen


def plan_trials(settings: Settings, out: Path | None, verb: str) -> tuple[Run, Path]:
    """For `bench` and `tune`, which time one slide on one device, wherever they are started."""
    for flag, given in {
        "--manifest": settings.manifest,
        "--sample": settings.sample,
        "--resume": settings.resume,
        "--like": settings.like,
        "--check-against": settings.check_against,
        "--also-model": settings.also_model,
        "a list of devices": settings.device == "all" or "," in (settings.device or ""),
    }.items():
        if given:
            raise InputError(f"{verb} times one slide on one device, so it cannot take {flag}")
    return plan_run(replace(settings, share="off"), out)[:2]


def plan_watch(
    argv: Sequence[str],
    out: Path | None,
    *,
    stacks: bool,
    force: bool,
    logged: bool,
    keep_detail: bool = False,
    apply: Sequence[str] = (),
) -> tuple[Run, Path]:
    require_linux()
    if not argv:
        raise InputError("no command was given; run `wsiprof run -- python script.py`")
    settings = {"command": list(map(_as_text, argv)), "stacks": stacks, "force": force}
    settings["apply"] = check_changes(apply)
    run, out = _describe(
        settings | {"logged": logged, "keep_detail": keep_detail}, [], out, list(argv)
    )
    if logged and os.path.lexists(log := log_path(out)) and not force:
        raise InputError(f"{log} exists; choose another --out, or replace it with --force")
    # The command may use other libraries than ours, and says which once its model runs.
    machine = msgspec.structs.replace(run.machine, libraries={})
    return msgspec.structs.replace(run, machine=machine, watched=True), out


def plan_attach(
    pid: int, out: Path | None, *, duration: float | None, force: bool
) -> tuple[Run, Path]:
    require_linux()
    if duration is not None and not 0 < duration < math.inf:
        raise InputError(f"--duration must be more than 0 seconds, not {duration:g}")
    job = find_job(pid)
    folder = job.folder and _as_text(job.folder)
    settings = {"command": [*map(_as_text, job.command)], "folder": folder, "force": force}
    inputs = [str(Path(job.folder or "", word)) for word in job.command]
    try:
        proc = cgroup.proc_of(job.pid)
        run, out = _describe(settings | {"duration": duration}, [], out, inputs, proc)
    except ProcessLookupError:
        raise InputError(f"process {pid} has just ended") from None
    machine = msgspec.structs.replace(run.machine, libraries={}, shm_free_bytes=None)
    return msgspec.structs.replace(run, machine=machine, watched=True, attached=job.pid), out


def _as_text(argument: str) -> str:
    return argument.encode(errors="backslashreplace").decode()


def _describe(
    settings: dict[str, Any],
    paths: list[str],
    out: Path | None,
    inputs: list[str],
    proc: Path = cgroup.PROC_SELF,
) -> tuple[Run, Path]:
    started, origin = datetime.now().astimezone(), time.monotonic_ns()
    run_id = uuid.uuid4().hex
    # The time alone would collide among the jobs of an array.
    out = out or Path(f"wsiprof-{started:%Y%m%d-%H%M%S}-{run_id[:4]}.json")
    keep_off_inputs(out, inputs)
    run = Run(
        id=run_id,
        started_at=started.isoformat(timespec="milliseconds"),
        monotonic_origin_ns=origin,
        wsiprof_version=__version__,
        wsiprof_commit=own_commit(),
        command=["wsiprof", *map(_as_text, sys.argv[1:])],
        settings=settings,
        slide_paths=paths,
        machine=describe_machine(proc),
    )
    _check_encodable((run, str(out)))
    return run, out


def _check_encodable(value: object) -> None:
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise InputError("a file name or an argument is not valid UTF-8; rename it") from None
