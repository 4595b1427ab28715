"""`tune`'s pick against the best of a full grid. The two are then timed in turn, afresh."""

import itertools
import shlex
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec

from wsiprof.bench.driver import Driver
from wsiprof.bench.tune import Candidate, try_once
from wsiprof.cli.tune import flags_of
from wsiprof.record.preflight import plan_run
from wsiprof.settings import Settings

import harness

TARGET = 0.95
FINALISTS = 3


def tuned(given: Settings, budget: float) -> Settings:
    command = [sys.executable, "-m", "wsiprof", "tune", "--budget", str(budget)]
    printed = subprocess.check_output([*command, *flags_of(given, Settings())], text=True)
    print(printed, file=sys.stderr)
    words = shlex.split(printed.splitlines()[-1])[2:]
    chosen = {
        flag[2:].replace("-", "_"): int(value) if value.isdigit() else value
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }
    return Settings(**chosen | {"slide": given.slide})


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--model", default="none")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each trial")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--reader", nargs="+", default=["blocks", "openslide"])
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--batch-size", nargs="+", type=int, default=[16, 64, 256])
    parser.add_argument("--prefetch", nargs="+", type=int, default=[0, 16], help="0: the default")
    args = parser.parse_args()

    base = Settings(slide=(str(args.slide),), model=args.model, weights="random")
    # It starts from the worst corner, as an ordinary pipeline would.
    start = replace(base, reader="openslide", workers=1, batch_size=min(args.batch_size))
    pick = Candidate(tuned(start, args.budget))
    grid = [
        Candidate(replace(base, reader=r, workers=w, batch_size=b, prefetch=p or None))
        for b, r, w, p in itertools.product(
            args.batch_size, args.reader, args.workers, args.prefetch
        )
    ]
    run, *_ = plan_run(base, None)
    with closing(Driver(run)) as driver:
        for candidate in grid:
            try_once(driver, run.slide_paths[0], candidate, args.seconds)
        # The top of many single trials is partly luck, so the leaders are timed again.
        leaders = [Candidate(c.settings) for c in sorted(grid, key=lambda c: -c.rate)[:FINALISTS]]
        for candidate in [pick, *leaders] * args.turns:
            try_once(driver, run.slide_paths[0], candidate, args.seconds)
    best = max(leaders, key=lambda candidate: candidate.rate)

    results = harness.Results(
        "Grid points", "The grid's best", "Tiles/s", "The pick", "Tiles/s", "Ratio"
    )
    cells = [
        c
        for each in (best, pick)
        for c in (" ".join(flags_of(each.settings, base)), f"{each.rate:,.0f}")
    ]
    ratio = pick.rate / best.rate
    results.add(len(grid), *cells, f"{ratio:.1%}", target=f"{TARGET:.0%}", met=ratio >= TARGET)
    return results.finish(SimpleNamespace(run=msgspec.to_builtins(run)))


if __name__ == "__main__":
    sys.exit(main())
