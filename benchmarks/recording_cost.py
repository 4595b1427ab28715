"""What the recorder and an attached TUI cost the engine, against its loop with neither."""

import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pexpect

import wsiprof
from wsiprof.engine.run.pipeline import Pipeline
from wsiprof.events import Phase, RunClock
from wsiprof.inputs.slide_list import gather_slides
from wsiprof.protocol import RunRequest
from wsiprof.settings import Settings
from wsiprof.units import SECOND

import harness

TARGET = 0.01


def run_bare(folder: Path, model: str) -> float:
    """The steady phase's seconds, with nothing sampled, sent, saved or drawn."""
    began = {}

    def emit(event):
        if isinstance(event, Phase):
            began[event.name] = event.t

    settings = Settings(slide=(str(folder),), model=model, weights="random")
    request = RunRequest(settings=settings, slides=gather_slides(settings))
    end = Pipeline(request, RunClock(), emit).run()
    assert end.status == "complete", end.message
    return (began["finish"] - began["steady"]) / SECOND


def bare(folder: Path, model: str) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(run_bare, folder, model).result()


def watched(folder: Path, model: str, out: Path) -> float:
    flags = ["--slide", folder, "--model", model, "--weights", "random", "--out", out, "--force"]
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "wsiprof", "tui", *map(str, flags)],
        dimensions=(48, 160),
        env=os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"},
        timeout=600,
    )
    terminal.expect_exact("DONE")
    terminal.send("q")
    terminal.expect(pexpect.EOF)
    terminal.close()
    return wsiprof.load(out).summary["phases"]["steady"]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--model", default="vit_small_patch16_224")
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()

    results = harness.Results("Bare loop, s", "Recorded and watched, s", "Slower by")
    with harness.cohort(args.slide) as folder, tempfile.TemporaryDirectory() as scratch:
        out = (args.keep or Path(scratch)) / "recording-cost.json"
        plain, seen = [], []
        for turn in range(2 * args.pairs):
            if turn % 4 in (0, 3):  # Each goes first as often as the other.
                plain.append(bare(folder, args.model))
            else:
                seen.append(watched(folder, args.model, out))
        cost = statistics.fmean(seen) / statistics.fmean(plain) - 1
        cells = (", ".join(f"{seconds:.3f}" for seconds in runs) for runs in (plain, seen))
        results.add(*cells, f"{cost:+.2%}", target=f"under {TARGET:.0%}", met=cost < TARGET)
        return results.finish(wsiprof.load(out))


if __name__ == "__main__":
    sys.exit(main())
