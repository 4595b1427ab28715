"""Does `wsiprof attach` say what `wsiprof run` says?

Each job is run once under `run`, and once plainly with `attach` coming to it in its loop. Given
two slides, the jobs are one ordinary script with five faults planted in turn.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wsiprof

import harness
import watched_verdicts

WAIT_WITHIN = 0.10


def both_ways(name: str, command: list, env: dict | None, keep: Path | None, seconds: float):
    timed = harness.record(name, ["--", *command], keep, env, verb="run")
    start, end = timed.summary["loop_span_s"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], env=os.environ | (env or {}), **quiet) as job:
        time.sleep(start)
        flags = [job.pid, "--duration", min(seconds, end - start)]
        sampled = harness.record(f"{name}-attached", flags, keep, verb="attach")
        job.terminate()
    return timed, sampled


def describe(session: wsiprof.Session) -> tuple[str, float]:
    return session.summary["verdict"]["cause"], session.summary["loader_wait_fraction"]


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slides", type=Path, nargs="*", help="with 256 and with 4096 px blocks")
    parser.add_argument("--job", action="append", default=[], help="a command of your own")
    parser.add_argument("--seconds", type=float, default=7, help="to stay attached for")
    parser.add_argument("--cause", action="append", help="plant only this fault")
    args = parser.parse_args()

    results = harness.Results("Job", "By run", "By attach", "Waiting, by run", "By attach")
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(f"job-{n}", shlex.split(job), None) for n, job in enumerate(args.job, 1)]
        if args.slides:
            planted = watched_verdicts.planted(*args.slides, Path(folder), longer=2)
            jobs += [job for job in planted if not args.cause or job[0] in args.cause]
        for name, command, env in jobs:
            timed, sampled = both_ways(name, command, env, args.keep, args.seconds)
            causes, waits = zip(describe(timed), describe(sampled), strict=True)
            met = causes[0] == causes[1] and abs(waits[0] - waits[1]) <= WAIT_WITHIN
            shares = (f"{wait:.0%}" for wait in waits)
            results.add(name, *causes, *shares, target="alike, within 10 points", met=met)
    return results.finish(timed)


if __name__ == "__main__":
    sys.exit(main())
