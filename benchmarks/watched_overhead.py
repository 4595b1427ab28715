"""What `wsiprof run` costs a pipeline, in paired passes that alternate.

A machine's speed drifts by far more than 2% between runs. So a plain and a watched copy of the
script are both kept alive, and take short turns. The recorder and its py-spy are suspended during
the plain ones.
"""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import wsiprof

import harness

TARGET = 0.02
# Time for the recorder to get over having been suspended, and for a loader's workers to be gone.
_PAUSE_SECONDS = 0.15


def one_pass(process: subprocess.Popen) -> float:
    time.sleep(_PAUSE_SECONDS)
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline().split()[1])


def signal_watchers(recorder: subprocess.Popen, number: int) -> None:
    recorder.send_signal(number)
    for child in psutil.Process(recorder.pid).children():
        with suppress(psutil.Error):
            if child.name() == "py-spy":
                child.send_signal(number)


def paired_ratios(command: list, out: Path, pairs: int) -> list[float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    recorder = [sys.executable, "-m", "wsiprof", "run", "--force", "--out", out, "--"]
    with (
        subprocess.Popen(command, **pipes) as plain,
        subprocess.Popen([*recorder, *command], stderr=subprocess.DEVNULL, **pipes) as watched,
    ):
        ratios = []
        for pair in range(-1, pairs):  # The first warms both up.
            seconds = {}
            for process in (watched, plain) if pair % 2 else (plain, watched):
                signal_watchers(watched, signal.SIGSTOP if process is plain else signal.SIGCONT)
                try:
                    seconds[process] = one_pass(process)
                finally:
                    signal_watchers(watched, signal.SIGCONT)
            ratios.append(seconds[watched] / seconds[plain])
    return ratios[1:]


def slowdown(ratios: list[float]) -> tuple[float, float]:
    """The mean of paired passes, and its 95% margin."""
    return statistics.geometric_mean(ratios) - 1, 2 * statistics.stdev(ratios) / len(ratios) ** 0.5


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--starts", type=int, default=4, help="times that both are started afresh")
    parser.add_argument("--pairs", type=int, default=20, help="pairs of passes for each start")
    parser.add_argument("arguments", nargs="+", help="after --: the slide and the pipeline's flags")
    args = parser.parse_args()

    command = [sys.executable, harness.PIPELINES / "ordinary.py", *args.arguments, "--on-request"]
    with tempfile.TemporaryDirectory() as folder:
        out = (args.keep or Path(folder)) / "overhead.json"
        ratios = [r for _ in range(args.starts) for r in paired_ratios(command, out, args.pairs)]
        overhead, margin = slowdown(ratios)
        began = time.monotonic()
        harness.record("fixed-cost", ["--", "true"], Path(folder), verb="run")
        fixed = time.monotonic() - began
        results = harness.Results(
            "Pairs", "Slower by", "95% margin", "Before and after the command"
        )
        cells = len(ratios), f"{overhead:+.1%}", f"{margin:.1%}", f"{fixed:.2f} s"
        results.add(*cells, target=f"under {TARGET:.0%}", met=overhead < TARGET)
        return results.finish(wsiprof.load(out))


if __name__ == "__main__":
    sys.exit(main())
