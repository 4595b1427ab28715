"""`wsiprof bench`: the ladder of ceilings."""

import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from wsiprof.bench.bench import Bench, BenchPlan
from wsiprof.bench.result_file import save_bench
from wsiprof.cli.bench_report import print_bench
from wsiprof.cli.demo_slides import generated_slide
from wsiprof.cli.terminal import steps
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.record.preflight import plan_trials
from wsiprof.record.recorder import EXIT_CODES
from wsiprof.settings import Settings
from wsiprof.store.locks import check_out, unwritable

# Twice the demo's slide each way, so that a GPU gets some dozens of batches.
_SCALE = 2
FINGERPRINT = "576c91ee251085a8c91e2f21d45846842a9b54fab1335810316d2bbd1a6630db"
_MAX_PASSES = 1000


def run_bench(plan: BenchPlan, out: Path | None) -> int:
    _check(plan)
    built_in = not plan.settings.slide and plan.settings.manifest is None
    if built_in:
        replace(plan.settings, slide=("built-in",)).check()
        plan = replace(plan, settings=replace(plan.settings, slide=(_built_in_slide(),)))
    for model in plan.models:
        run, path = plan_trials(replace(plan.settings, model=model), out, "bench")
    if len(run.slide_paths) > 1:
        raise InputError(
            f"bench times one slide, not {len(run.slide_paths)}; name one with --slide"
        )
    path = out or path.with_name(path.name.replace("wsiprof-", "wsiprof-bench-"))
    _check_out(path, plan.settings)
    try:
        with steps(plan.passes) as step:
            result = Bench(plan, run, step).run()
    except KeyboardInterrupt:
        message = "stopped before a model was done, so nothing was saved; --max-tiles shortens it"
        raise RunError(message, EXIT_CODES["interrupted"]) from None
    if built_in and result.run.slides[0].fingerprint != FINGERPRINT:
        word = (
            "the built-in slide came out differently with these libraries, so it is not quite"
            " like for like with other machines"
        )
        result = msgspec.structs.replace(result, notices=[*result.notices, word])
    try:
        check_out(path, plan.settings.force)  # Something may have taken the name since.
        save_bench(result, path)
    except InputError as error:
        print_bench(result, "not saved")
        raise RunError(str(error)) from None
    except OSError as error:
        print_bench(result, "not saved")
        raise RunError(f"cannot write {path}: {first_line(error)}") from None
    print_bench(result, str(path))
    if result.status == "failed":
        raise RunError(result.message)
    return EXIT_CODES[result.status]


def _check(plan: BenchPlan) -> None:
    settings = plan.settings
    for name in ("duration", "loop", "stacks", "kernel_trace"):
        if getattr(settings, name):
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to bench, whose passes --max-tiles sizes")
    if not (0 <= plan.warmup <= _MAX_PASSES and 1 <= plan.repeat <= _MAX_PASSES):
        raise InputError(f"--repeat must be from 1 and --warmup from 0, up to {_MAX_PASSES}")
    if settings.embeddings is not None and len(plan.models) > 1:
        raise InputError("--embeddings holds one model's; give a single --model")


def _check_out(path: Path, settings: Settings) -> None:
    check_out(path, settings.force)
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise unwritable(path, error) from None


def _built_in_slide() -> str:
    """A cached copy that has changed is made again."""
    from wsiprof.engine.slides.open import fingerprint, read_header

    path = generated_slide("bench.tiff", _SCALE)
    try:
        whole = fingerprint(read_header(str(path))) == FINGERPRINT
    except InputError:
        whole = False
    return str(path if whole else generated_slide("bench.tiff", _SCALE, anew=True))
