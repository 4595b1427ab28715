"""The GPU busy fraction against a torch.profiler kernel trace of the same run, case by case."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import wsiprof
from wsiprof.events import Batch, GpuBusy

import harness

TOLERANCE = 0.05
CASES = {
    "saturated": ["--batch-size", 1024],
    "default": [],
    "starved": ["--workers", 2],
    "launch-bound": ["--batch-size", 4],
    "busy-thread": [],
}


def kernel_share(kernels: np.ndarray, start: int, end: int) -> float:
    """The share of `start` to `end` in which at least one kernel ran."""
    starts, ends = np.clip(kernels[np.argsort(kernels[:, 0])], start, end).T
    covered_until = np.maximum.accumulate(np.concatenate([[start], ends[:-1]]))
    return float(np.maximum(0, ends - np.maximum(starts, covered_until)).sum() / (end - start))


def compare(session: wsiprof.Session, trace: Path) -> tuple[float, float, float]:
    """The steady phase's busy share by the kernel trace, by CUDA events alone and by NVML alone."""
    events = list(session.events())
    batches = [event for event in events if isinstance(event, Batch)]
    start, end = batches[0].start, batches[-1].t
    kernels = np.load(trace) - session.run["monotonic_origin_ns"]
    by_events = sum(batch.preprocess_ns + batch.forward_ns for batch in batches) / (end - start)
    samples = [
        e.fraction for e in events if isinstance(e, GpuBusy) and start <= e.start < e.t <= end
    ]
    return kernel_share(kernels, start, end), by_events, float(np.mean(samples))


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--case", choices=CASES, action="append")
    args = parser.parse_args()

    results = harness.Results("Case", "Kernel trace", "wsiprof", "Events alone", "NVML alone")
    for case in args.case or CASES:
        flags = ["--slide", args.slide, "--model", "traced_model:build", "--device", "cuda"]
        flags += ["--loop", "--duration", args.seconds, *CASES[case]]
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder) / "kernels.npy"
            env = {
                "PYTHONPATH": os.pathsep.join(sys.path),
                "BENCHMARK_TRACE": str(trace),
                "BENCHMARK_SPIN": "1" if case == "busy-thread" else "",
            }
            session = harness.record(f"busy-{case}", flags, args.keep, env)
            traced, by_events, by_nvml = compare(session, trace)
        reported = session.summary["gpu_busy_fraction"]
        results.add(
            case,
            *(f"{share:.3f}" for share in (traced, reported, by_events, by_nvml)),
            target=f"within {TOLERANCE}",
            met=abs(reported - traced) <= TOLERANCE,
        )
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())
