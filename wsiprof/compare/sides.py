"""The arguments of a comparison. A side is a file, or a folder of repeated runs that is pooled.

Pooling is asked for and never guessed: two files that look alike may differ in something that is
not recorded, and averaging them would hide it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

from wsiprof.bench.result_file import is_bench
from wsiprof.compare import speeds
from wsiprof.compare.differences import differences
from wsiprof.compare.entries import Entry, mean_stages, read_entries
from wsiprof.errors import InputError
from wsiprof.sessions.session import Session
from wsiprof.store.format import common_path

#: An entry for each model.
Side = list[Entry]


def read_sides(paths: Sequence[Path]) -> list[Side]:
    if len(paths) < 2:
        raise InputError("two or more results are needed; run `wsiprof compare A.json B.json`")
    names = [path.name for path in paths]
    if "" in names or len(set(names)) < len(names):
        names = [str(path) for path in paths]
    return [
        _read_folder(path, f"{name}/") if path.is_dir() else read_entries(path, name)
        for path, name in zip(paths, names, strict=True)
    ]


def _read_folder(folder: Path, name: str) -> Side:
    files = dict.fromkeys(map(_whole_job, sorted(folder.glob("*.json"))))
    if not files:
        raise InputError(f"{folder} holds no .json file; give a result, or a folder of repeats")
    repeats = defaultdict(list)
    for file in files:
        for position, entry in enumerate(read_entries(file, name)):
            repeats[position].append(entry)
    return [_pool(runs) for runs in repeats.values()]


def _whole_job(file: Path) -> Path:
    """The ranks of a job are parts of one run, not repeats."""
    job = common_path(file)
    return job if job != file and not is_bench(file) and Session(file).share else file


def _pool(runs: list[Entry]) -> Entry:
    """Runs that went wrong add their problems, and their speed only if there is no other."""
    used = [run for run in runs if not run.problems] or runs[:1]
    first = used[0]
    for run in used[1:]:
        # The workers of a CI service differ in their names, and that is part of the scatter.
        if found := [d for d in differences(first.facts, run.facts) if d.group != "machine"]:
            raise InputError(
                f"{first.files[0]} and {run.files[0]} differ in {found[0].name} ({found[0].group}),"
                " so they are not repeats of one run; name the files instead of their folder"
            )
    entry = replace(
        first,
        files=[run.files[0] for run in used],
        status=next((run.status for run in runs if run.status != "complete"), "complete"),
        labels=list(dict.fromkeys(label for run in used for label in run.labels)),
        problems=[
            f"has {Path(run.files[0]).name}, which {problem}"
            for run in runs
            for problem in run.problems
        ],
    )
    if len(used) == 1:
        return entry
    rates = [run.tiles_per_second for run in used if run.tiles_per_second]
    jobs = [run.job for run in used if run.job]
    return replace(
        entry,
        tiles_per_second=geometric_mean(rates) if rates else None,
        speeds=speeds.pooled([run.speeds for run in used]),
        job={name: fmean(job.get(name, 0) for job in jobs) for each in jobs for name in each}
        or None,
        loops_at_once=geometric_mean(run.loops_at_once for run in used),
        us_per_tile=mean_stages([run.us_per_tile for run in used]),
    )
