"""`wsiprof tune`: the trials as they go, a table of them, and the command to run."""

import shlex
from collections.abc import Collection
from contextlib import closing
from dataclasses import fields

from rich.table import Table

from wsiprof.cli.terminal import console, print_pairs, print_table, steps
from wsiprof.config import Settings
from wsiprof.errors import InputError, RunError
from wsiprof.run.preflight import plan_run
from wsiprof.run.staging import staged
from wsiprof.run.trials.driver import Driver, interruptible
from wsiprof.run.trials.tuning import Candidate, Lossy, Tuner
from wsiprof.units import NA, number, plural, printable


def run_tune(settings: Settings, budget: float, allowed: Collection[Lossy]) -> int:
    if not 1 <= budget <= 86400:
        raise InputError(f"--budget must be from 1 to 86400 seconds, not {budget}")
    if settings.cache_policy:
        raise InputError("tune repeats one slide, which is soon cached; drop --cache-policy")
    run, _ = plan_run(settings, None)
    code = 0
    with (
        interruptible(),
        staged(run.slide_paths[:1], settings.stage) as (paths, _),
        closing(Driver(run)) as driver,
        steps(budget, "loading the model and timing the first settings") as step,
    ):

        def tell(candidate: Candidate) -> None:
            result = candidate.failure or f"{number(candidate.rates[-1])} tiles/s"
            step(f"{_describe(candidate, settings)}: {result}", tuner.spent)

        tuner = Tuner(driver, paths[0], run.machine.usable_cores, budget, tell)
        try:
            tuner.search(settings, allowed)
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
    parts = [reader, f"batch {settings.batch_size or NA}"]
    parts += [plural(settings.workers, "worker")] if settings.workers is not None else []
    parts += [f"prefetch {settings.prefetch}"] * bool(settings.prefetch)
    parts += [f"supertile {settings.supertile}"] * (settings.supertile > 1)
    parts += [f"cache {settings.openslide_cache}"] * bool(settings.openslide_cache)
    parts += [str(settings.precision)] * (settings.precision != given.precision)
    return ", ".join(
        parts + ["GPU decode"] * (settings.decode == "gpu") + ["compiled"] * settings.compile
    )


def _print_result(tuner: Tuner, given: Settings) -> None:
    out, best = console(), tuner.best
    lossy = any(each.embedding_error is not None for each in tuner.tried)
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("  Settings")
    for heading in ("tiles/s", "trials", *["error"] * lossy):
        table.add_column(heading, justify="right")
    table.add_column("limit")
    for each in tuner.tried:
        error = "" if each.embedding_error is None else f"{each.embedding_error:.2g}"
        table.add_row(
            printable(f"{'>' if each is best else ' '} {_describe(each, given)}"),
            *(NA if each.failure else number(each.rate), str(len(each.rates)), *[error] * lossy),
            printable(each.failure or (each.verdict.cause if each.verdict else NA)),
        )
    print_table(out, table)
    first = tuner.tried[0]
    gain = f", {best.rate / first.rate:.2f}x the settings given" if first.rate else ""
    rows = [("Pick", f"{number(best.rate)} tiles/s{gain}, found in {tuner.spent:.0f} s")]
    if lossy:
        rows.append(("Error", "the largest change in an embedding's value, over one batch"))
    out.print()
    print_pairs(out, rows)
    # On a line of its own and never wrapped, so that it can be copied or taken with `tail -1`.
    print(f"\n{shlex.join(['wsiprof', 'record', *flags_of(best.settings, Settings())])}")
