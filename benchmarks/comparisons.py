"""How often `compare` claims a difference between identical runs, and finds a planted one."""

import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

import wsiprof
from wsiprof.compare.comparison import Comparison, compare
from wsiprof.compare.sides import read_sides
from wsiprof.events import WorkersStarted

import faults
import harness

FALSE_ALARMS, SLOWDOWN = 0.1, 0.2
_PERIOD_SECONDS = 0.1


@contextmanager
def slowed_worker(out: Path) -> Iterator[None]:
    """Stops the only worker for a share of the time, which no setting or fact gives away."""
    worker = psutil.Process(faults.wait_for_event(out, WorkersStarted).pids[0])

    def throttle() -> None:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PERIOD_SECONDS * (1 - SLOWDOWN))
                worker.suspend()
                time.sleep(_PERIOD_SECONDS * SLOWDOWN)
                worker.resume()

    # Not a daemon, so that the worker is never left stopped.
    threading.Thread(target=throttle).start()
    yield


def against(baseline: wsiprof.Session, other: wsiprof.Session) -> Comparison:
    return compare(read_sides([baseline.path, other.path]))[1].comparison


def describe(found: list[Comparison]) -> tuple[str, str]:
    speedups = [each.speedup for each in found]
    margin = statistics.median(each.high / each.speedup - 1 for each in found)
    return f"{min(speedups):.2f} to {max(speedups):.2f}", f"{margin:.0%}"


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--planted", type=int, default=5)
    parser.add_argument("--duration", type=float, default=3)
    args = parser.parse_args()
    if not 1 <= args.planted <= args.pairs:
        parser.error("--planted must be from 1 to --pairs")
    flags = ["--slide", args.slide, "--model", "none", "--workers", 1, "--loop"]
    record = partial(harness.record, flags=[*flags, "--duration", args.duration], keep=args.keep)

    identical, planted = [], []
    for pair in range(args.pairs):
        first, second = (record(f"same-{pair}{side}") for side in "ab")
        identical.append(against(first, second))
        if pair < args.planted:
            planted.append(against(second, record(f"slowed-{pair}", during=slowed_worker)))

    results = harness.Results("Runs", "Speed-ups", "Median margin", "Found")
    claimed = sum(each.finding != "no clear difference" for each in identical)
    allowed = int(FALSE_ALARMS * args.pairs)
    found = f"a difference in {claimed} of {args.pairs}"
    target = f"at most {allowed}"
    results.add("Identical", *describe(identical), found, target=target, met=claimed <= allowed)
    caught = sum(each.finding == "slower" and each.stage == "loader_wait" for each in planted)
    results.add(
        f"Worker stopped {SLOWDOWN:.0%} of the time",
        *describe(planted),
        f"slower, by loader wait, in {caught} of {args.planted}",
        target="4 in 5",
        met=5 * caught >= 4 * args.planted,
    )
    return results.finish(first)


if __name__ == "__main__":
    sys.exit(main())
