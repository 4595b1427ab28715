"""Induces each fault at several strengths, and prints a confusion matrix of the causes named."""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faults
import harness

LEAST_RIGHT = 0.95
READING = ["--model", "none"]
PLANTED = ["--model", "planted_models:beside_busy_threads"]
# A brief interruption is no verdict on a whole run, so these are looked for in its alerts.
ALERT_CAUSES = ("worker-frozen", "worker-died")


class Trial(NamedTuple):
    cause: str
    strength: str
    flags: list[object]
    env: dict[str, str] | None = None
    during: Callable = nullcontext


def cpu_trials(small: Path, large: Path, folder: Path) -> Iterator[Trial]:
    def on(slide: Path, *flags: object) -> list[object]:
        return ["--slide", slide, "--device", "cpu", *flags]

    resnet = ["--model", "resnet18", "--weights", "random"]
    for slide, workers in ((small, 0), (small, 1), (small, 2), (small, 6), (large, 1)):
        flags = on(slide, *READING, "--workers", workers)
        yield Trial("decode", f"{slide.name}, {workers} workers", flags)
    yield Trial("decode", "OpenSlide", on(small, *READING, "--reader", "openslide"))
    for name, flags in (
        ("a tile a read", READING),
        ("2x2 tiles a read", [*READING, "--supertile", 2]),
        ("4x4 tiles a read", [*READING, "--supertile", 4]),
        ("feeding a model", resnet),
    ):
        yield Trial("read-amplification", name, on(large, "--reader", "openslide", *flags))
    for delay, flags in (
        (20, READING),
        (100, READING),
        (1000, READING),
        (300, [*READING, "--reader", "openslide"]),
        (5000, resnet),
    ):
        name = f"{delay} us a KiB, {flags[-1]}"
        yield Trial("storage", name, on(small, *flags), faults.slow_storage(small, delay, folder))
    for pause, slide in ((0.01, small), (0, small), (0, large)):
        copy = Path(shutil.copy(slide, folder))
        during = partial(faults.page_out, copy, pause)
        name = f"{slide.name}, {pause} s between evictions"
        yield Trial("memory-pressure", name, on(copy, *READING), during=during)
    for loops, flags in ((1, READING), (2, READING), (5, READING), (1, resnet), (2, resnet)):
        name = f"{loops} loops a core, {flags[1]}"
        yield Trial(
            "cpu-contention", name, on(small, *flags), None, partial(faults.busy_loops, loops)
        )
    for seconds in (0.6, 1.5, 3):
        during = partial(faults.freeze_worker, seconds)
        yield Trial("worker-frozen", f"{seconds} s", on(small, *READING), during=during)
    for times in (1, 2, 3):
        during = partial(faults.kill_worker, times)
        yield Trial("worker-died", f"{times} killed", on(small, *READING), during=during)
    for threads, batch in ((1, 16), (1, 2), (2, 4)):
        flags = on(small, *PLANTED, "--batch-size", batch)
        yield Trial("gil", f"{threads} threads, batch {batch}", flags, faults.busy_threads(threads))
    # Not faults: a stranger's memory pressure, and then ten healthy runs.
    stranger = partial(faults.page_out, copy, 0.5)
    yield Trial("model", "a stranger pages", on(small, *resnet), during=stranger)
    for slide in (small, large):
        for batch in (4, 8, 16, 32):
            flags = on(slide, *resnet, "--batch-size", batch)
            yield Trial("model", f"{slide.name}, batch {batch}", flags)
        yield Trial("model", f"{slide.name}, resnet50", on(slide, "--weights", "random"))


def gpu_trials(small: Path, large: Path, folder: Path) -> Iterator[Trial]:
    def on(model: str, *flags: object) -> list[object]:
        return ["--slide", small, "--model", model, "--weights", "random", *flags]

    light, heavy = "vit_small_patch16_224", "vit_small_patch8_224"
    for batch in (4, 32):
        yield Trial("launch-bound", f"batch {batch}", on(light, "--batch-size", batch))
    for duty in (0.5, 1.0):
        during = partial(faults.share_gpu, duty)
        yield Trial("gpu-shared", f"{duty:.0%} duty", on(heavy), during=during)
    yield Trial("gil", "1 thread", on(PLANTED[1]), faults.busy_threads(1))
    yield Trial("model", "beside an idle process", on(heavy), during=partial(faults.share_gpu, 0))


def named_cause(trial: Trial, summary: dict) -> str:
    if trial.cause in ALERT_CAUSES:
        return "+".join(sorted({alert["cause"] for alert in summary["alerts"]})) or "no alert"
    return summary["verdict"]["cause"]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("small_blocks", type=Path, help="a slide with 256 px blocks")
    parser.add_argument("large_blocks", type=Path, help="a slide with 4096 px blocks")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--gpu", action="store_true", help="induce the GPU's causes instead")
    parser.add_argument("--cause", action="append", help="induce only this")
    args = parser.parse_args()

    matrix: Counter[tuple[str, str]] = Counter()
    healthy_alerts = 0
    slides = args.small_blocks.resolve(), args.large_blocks.resolve()
    with tempfile.TemporaryDirectory(dir=slides[0].parent) as folder:
        trials = (gpu_trials if args.gpu else cpu_trials)(*slides, Path(folder))
        for number, trial in enumerate(trials):
            if args.cause and trial.cause not in args.cause:
                continue
            flags = [*trial.flags, "--loop", "--duration", args.seconds]
            name = f"{trial.cause}-{number}"
            session = harness.record(name, flags, args.keep, trial.env, trial.during)
            named = named_cause(trial, session.summary)
            matrix[trial.cause, named] += 1
            healthy_alerts += len(session.summary["alerts"]) if trial.cause == "model" else 0
            print(f"{name} ({trial.strength}): {named}", file=sys.stderr)

    induced = list(dict.fromkeys(cause for cause, _ in matrix))
    columns = list(dict.fromkeys([*induced, *(named for _, named in matrix)]))
    print("| Induced \\ named |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for cause in induced:
        print(f"| {cause} |", " | ".join(str(matrix[cause, c] or "") for c in columns), "|")
    print()
    results = harness.Results("Measure", "Result")
    right, runs = sum(matrix[cause, cause] for cause in induced), matrix.total()
    met = right >= LEAST_RIGHT * runs
    results.add("Right", f"{right} of {runs}", target=f"{LEAST_RIGHT:.0%}", met=met)
    results.add("Alerts in healthy runs", healthy_alerts, target="none", met=not healthy_alerts)
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())
