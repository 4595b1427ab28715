"""`wsiprof tune`: the trials as they go, a table of them, and the command to run."""

import shlex
from collections.abc import Collection
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

from rich.table import Table

from wsiprof.bench.driver import Driver, interruptible
from wsiprof.bench.tune import Candidate, Lossy, Tuner
from wsiprof.cli.terminal import console, print_pairs, print_table, steps
from wsiprof.errors import InputError, RunError
from wsiprof.record.engine.staging import staged
from wsiprof.record.preflight import plan_trials
from wsiprof.settings import Settings
from wsiprof.units import NA, number, plural, printable

_TOO_SLOW = "too slow to give a batch within the trial"


def run_tune(settings: Settings, budget: float, allowed: Collection[Lossy]) -> int:
    if not 1 <= budget <= 86400:
        raise InputError(f"--budget must be from 1 to 86400 seconds, not {budget}")
    if settings.cache_policy:
        raise InputError("--cache-policy does not apply to tune, whose slide is soon cached")
    if settings.model == "none" and {"precision", "compile"}.intersection(allowed):
        raise InputError("--allow precision and --allow compile need a model; name one")
    settings.check()
    # It writes no embeddings, so those that exist are not in its way.
    timed = replace(settings, embeddings=None, resume=False)
    run, _ = plan_trials(timed, None, "tune")
    code = 0
    with (
        interruptible(),
        staged(run.slide_paths[:1], settings.stage) as (paths, _),
        closing(Driver(run)) as driver,
        steps(budget, "loading the model and timing the first settings") as step,
    ):

        def tell(candidate: Candidate) -> None:
            rate = candidate.rates[-1] if candidate.rates and not candidate.failure else None
            result = f"{number(rate)} tiles/s" if rate else "failed" if rate is None else _TOO_SLOW
            step(f"{_describe(candidate, settings)}: {result}", tuner.spent)

        tuner = Tuner(driver, paths[0], run.machine.usable_cores, budget, tell)
        try:
            tuner.search(timed, allowed)
        except KeyboardInterrupt:
            if not any(each.rate for each in tuner.tried):
                raise
            code = 130
    if not tuner.best.rate:
        raise RunError("no trial finished a batch in its time; raise --budget")
    _print_result(tuner, settings)
    return code


def flags_of(settings: Settings, usual: Settings) -> list[str]:
    """The flags that turn `usual` into `settings`."""
    flags = []
    for name in (field.name for field in fields(Settings)):
        if (value := getattr(settings, name)) not in (getattr(usual, name), None):
            for each in value if isinstance(value, tuple) else [value]:
                flags += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return flags


def _describe(candidate: Candidate, given: Settings) -> str:
    settings = candidate.settings
    reader = candidate.slide.reader if candidate.slide else settings.reader
    batch = candidate.engine.batch_size if candidate.engine else settings.batch_size
    parts = [reader, f"batch {batch or NA}"]
    if settings.workers is not None:
        parts.append(plural(settings.workers, "worker"))
    if settings.prefetch:
        parts.append(f"prefetch {settings.prefetch}")
    if settings.supertile > 1:
        parts.append(f"supertile {settings.supertile}")
    if settings.openslide_cache:
        parts.append(f"cache {settings.openslide_cache}")
    if settings.precision != given.precision:
        parts.append(str(settings.precision))
    if settings.decode == "gpu":
        parts.append("GPU decode")
    if settings.compile:
        parts.append("compiled")
    return ", ".join(parts)


def _print_result(tuner: Tuner, given: Settings) -> None:
    out, best = console(), tuner.best
    lossy = any(each.embedding_error is not None for each in tuner.tried)
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("  Settings")
    for heading in ("tiles/s", "trials", "error") if lossy else ("tiles/s", "trials"):
        table.add_column(heading, justify="right")
    table.add_column("limit")
    for each in tuner.tried:
        error = "" if each.embedding_error is None else f"{each.embedding_error:.2g}"
        table.add_row(
            printable(f"{'>' if each is best else ' '} {_describe(each, given)}"),
            *(number(each.rate or None), str(len(each.rates)), *([error] if lossy else [])),
            printable(
                each.failure or (each.verdict.cause if each.verdict and each.rate else _TOO_SLOW)
            ),
        )
    print_table(out, table)
    first = tuner.tried[0]
    gain = f", {best.rate / first.rate:.2f}x the settings given" if first.rate else ""
    rows = [("Pick", f"{number(best.rate)} tiles/s{gain}, found in {tuner.spent:.0f} s")]
    if best.slide:
        rows.append(("Timed on", Path(best.slide.path).name))
    if len(tuner.tried) == 1 or len(best.rates) == 1:
        rows.append(("Warning", "the budget left no time to confirm the pick; raise --budget"))
    if any(each.disturbed for each in tuner.tried):
        rows.append(("Warning", "other work disturbed some trials, so the pick may be chance"))
    if lossy:
        rows.append(("Error", "the largest change in an embedding's value, over one batch"))
    out.print()
    print_pairs(out, rows)
    picked = replace(best.settings, embeddings=given.embeddings, resume=given.resume)
    # On a line of its own and never wrapped, so that it can be copied or taken with `tail -1`.
    print(f"\n{shlex.join(['wsiprof', 'record', *flags_of(picked, Settings())])}")
