"""What the TUI costs: CPU in each view while following a live run, and time to the first frame."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pexpect
import psutil

import wsiprof
from wsiprof.events import Batch

import harness

VIEWS = ("Overview", "Map", "Workers", "System", "Batches", "Alerts")
CPU_TARGET = 0.10
FIRST_FRAME_TARGET = 1.0


def open_viewer(session: Path, columns: int, rows: int) -> pexpect.spawn:
    return pexpect.spawn(
        sys.executable,
        ["-m", "wsiprof", "replay", str(session)],
        dimensions=(rows, columns),
        env=os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"},
    )


def drain(viewer: pexpect.spawn, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(pexpect.TIMEOUT):
            viewer.read_nonblocking(1 << 20, timeout=0.1)


def cpu_share(viewer: pexpect.spawn, seconds: float) -> float:
    process = psutil.Process(viewer.pid)
    drain(viewer, 1)
    began, before = time.monotonic(), sum(process.cpu_times()[:2])
    drain(viewer, seconds)
    return (sum(process.cpu_times()[:2]) - before) / (time.monotonic() - began)


def has_batches(path: Path) -> bool:
    with suppress(wsiprof.InputError):
        return any(isinstance(event, Batch) for event in wsiprof.load(path).events())
    return False


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--size", default="160x48")
    parser.add_argument("--seconds", type=float, default=8, help="for each view")
    parser.add_argument("--model", default="none")
    parser.add_argument("--workers", default="1")
    parser.add_argument("--replay", type=Path, help="only time the opening of this session")
    args = parser.parse_args()
    size = [int(side) for side in args.size.split("x")]
    results = harness.Results(f"At {args.size}", "Measured")
    if args.replay:
        return time_replay(args.replay, size, results)

    out = (args.keep or Path(tempfile.mkdtemp())) / "viewer.json"
    flags = ["--model", args.model, "--workers", args.workers, "--duration", "3600", "--force"]
    command = [sys.executable, "-m", "wsiprof", "demo", "--out", out, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as recorder:
        try:
            while not has_batches(out) and recorder.poll() is None:
                time.sleep(0.5)
            with open_viewer(out, *size) as viewer:
                viewer.expect("Loop time")
                for key, name in enumerate(VIEWS, start=1):
                    viewer.send(str(key))
                    share = cpu_share(viewer, args.seconds)
                    cell = f"{share:.1%} of a core"
                    results.add(
                        name, cell, target=f"under {CPU_TARGET:.0%}", met=share < CPU_TARGET
                    )
        finally:
            recorder.terminate()

    return time_replay(out, size, results)


def time_replay(path: Path, size: list[int], results: harness.Results) -> int:
    """The first frame has the verdict and the headline figures. Charts need every event read."""
    waits = []
    for _ in range(5):
        began = time.monotonic()
        with open_viewer(path, *size) as viewer:
            viewer.expect("whole run")
            first = time.monotonic() - began
            viewer.expect("Loop time")
            waits.append((first, time.monotonic() - began))
    first, complete = map(statistics.median, zip(*waits, strict=True))
    session = wsiprof.load(path)
    results.add(
        f"First frame, {sum(1 for _ in session.events()):,} events",
        f"{first:.2f} s; every chart at {complete:.2f} s",
        target=f"under {FIRST_FRAME_TARGET:g} s",
        met=first < FIRST_FRAME_TARGET,
    )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())
