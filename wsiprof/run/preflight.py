"""What can be checked before the engine starts, and the description that heads the session."""

import os
import sys
import tempfile
import time
import uuid
from datetime import datetime
from pathlib import Path

import msgspec

from wsiprof import __version__
from wsiprof.config import Settings
from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Run
from wsiprof.probes.machine import describe_machine, own_commit
from wsiprof.slide_files import EXTENSIONS, embeddings_path, find_slides


def require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("recording needs Linux; `replay` and `report` work here")


def plan_run(settings: Settings, out: Path | None) -> tuple[Run, Path]:
    """Raises `InputError` for anything wrong that shows without opening a slide or a model."""
    require_linux()
    settings.check()
    paths = find_slides(settings.slide)
    weights = settings.weights
    if weights not in ("auto", "pretrained", "random") and not Path(weights).is_file():
        raise InputError(f"no weights file {weights}; give a file, auto, pretrained or random")
    if settings.embeddings is not None:
        _check_embeddings(settings.embeddings, paths, settings.force)
    started, origin = datetime.now().astimezone(), time.monotonic_ns()
    run_id = uuid.uuid4().hex
    # The time alone would collide among the jobs of an array.
    out = out or Path(f"wsiprof-{started:%Y%m%d-%H%M%S}-{run_id[:4]}.json")
    if out.name.lower().endswith(EXTENSIONS) or _is_one_of(out, [*paths, weights]):
        raise InputError(f"--out {out} names a slide or an input; give a name ending in .json")
    run = Run(
        id=run_id,
        started_at=started.isoformat(timespec="milliseconds"),
        monotonic_origin_ns=origin,
        wsiprof_version=__version__,
        wsiprof_commit=own_commit(),
        command=["wsiprof", *sys.argv[1:]],
        settings=msgspec.to_builtins(settings),
        slide_paths=paths,
        machine=describe_machine(),
    )
    try:
        msgspec.json.encode((run, str(out)))
    except UnicodeEncodeError:
        raise InputError("a file name or an argument is not valid UTF-8; rename it") from None
    return run, out


def _is_one_of(path: Path, others: list[str]) -> bool:
    return os.path.realpath(path) in map(os.path.realpath, others)


def _check_embeddings(folder: str, paths: list[str], force: bool) -> None:
    wanted = Path(folder).absolute()
    nearest = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"cannot write embeddings in {folder}: {first_line(error)}; choose another folder"
        ) from None
    for path in paths:
        if (target := embeddings_path(folder, path)).exists() and not force:
            raise InputError(f"{target} exists; choose another folder, or replace it with --force")
