"""What `wsiprof attach` costs a job once its first verdict is in, in paired passes that alternate.

During a plain pass the recorder is suspended and its py-spy is ended. A pass should last about as
long as a span of samples, 5 to 8 s, so that py-spy is started no more often than usual.
"""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import wsiprof

import harness
from watched_overhead import one_pass, slowdown

TARGET = 0.01
_FIRST_SECONDS = 10


def cpu_seconds(recorder: psutil.Process) -> float:
    """With the children that have ended."""
    return sum(recorder.cpu_times()[:4])


def suspend(recorder: psutil.Process) -> None:
    recorder.suspend()
    for child in recorder.children():
        with suppress(psutil.Error):
            child.send_signal(signal.SIGINT)


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("arguments", nargs="+", help="after --: the slide and the pipeline's flags")
    args = parser.parse_args()

    command = [sys.executable, harness.PIPELINES / "ordinary.py", *args.arguments, "--on-request"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, **pipes) as job:
        one_pass(job)
        out = (args.keep or Path(folder)) / "attached.json"
        attach = ["-m", "wsiprof", "attach", str(job.pid), "--force", "--out", out]
        recorder, began = psutil.Popen([sys.executable, *attach], **quiet), time.monotonic()
        while time.monotonic() < began + _FIRST_SECONDS:
            one_pass(job)
        used, ratios, watched = cpu_seconds(recorder), [], 0.0
        try:
            for _ in range(args.pairs):
                suspend(recorder)
                before = one_pass(job)
                recorder.resume()
                watched += (seconds := one_pass(job))
                ratios.append(seconds / before)
            cores = (cpu_seconds(recorder) - used) / watched
        finally:
            recorder.resume()
            recorder.terminate()
            recorder.wait()
        overhead, margin = slowdown(ratios)
        results = harness.Results("Pairs", "Slower by", "95% margin", "Of one core")
        cells = len(ratios), f"{overhead:+.1%}", f"{margin:.1%}", f"{cores:.1%}"
        results.add(*cells, target=f"under {TARGET:.0%}", met=overhead < TARGET)
        return results.finish(wsiprof.load(out))


if __name__ == "__main__":
    sys.exit(main())
