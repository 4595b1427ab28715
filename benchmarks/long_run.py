"""A day at 100 batches a second on a made-up clock: memory, size, accuracy and time to open."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import wsiprof
from wsiprof.events import Batch
from wsiprof.units import MS, SECOND

import harness
import made_up_day
from viewer import drain, open_viewer

MB = 1e6
SIZE = 160, 48


def peak_memory(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def simulate(out: Path, seconds: int, slides: int) -> tuple[dict, list[int]]:
    """What the recorder cost, and the peak memory over time of a viewer that followed it."""
    out.unlink(missing_ok=True)
    command = [sys.executable, made_up_day.__file__, out, str(seconds), str(slides)]
    peaks = []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as recorder:
        while not (out.exists() and out.stat().st_size):
            time.sleep(0.1)
        with open_viewer(out, *SIZE) as viewer:
            while recorder.poll() is None:
                viewer.send("18"[len(peaks) % 2] if slides > 1 else "1")
                drain(viewer, 2)
                peaks.append(peak_memory(viewer.pid))
        return json.loads(recorder.communicate()[0]), peaks


def report_seconds(path: Path, *flags: str) -> float:
    def once() -> float:
        began = time.monotonic()
        command = [sys.executable, "-m", "wsiprof", "report", path, *flags]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began

    return statistics.median(once() for _ in range(5))


def replay_seconds(path: Path) -> tuple[float, float]:
    """Until every chart is drawn, and the slowest of some seeks, until the screen answers."""
    opening, seeks = [], []
    for _ in range(3):
        began = time.monotonic()
        with open_viewer(path, *SIZE) as viewer:
            viewer.expect("Loop time")
            opening.append(time.monotonic() - began)
            for key in ("\x1b[5~", "\x1b[5~", "p", "\x1b[H", "n", "n", "\x1b[6~", "\x1b[F"):
                drain(viewer, 0.5)
                viewer.delaybeforesend, began = None, time.monotonic()
                viewer.send(key)
                viewer.read_nonblocking(1 << 20, timeout=10)
                seeks.append(time.monotonic() - began)
    return statistics.median(opening), max(seeks)


def check_figures(results: harness.Results, session: wsiprof.Session, seconds: int) -> None:
    waits, forwards = map(np.concatenate, zip(*made_up_day.timings(seconds), strict=True))
    summary, worst, exact = session.summary, 0.0, True
    for stage, values in {"loader_wait": waits, "forward": forwards}.items():
        stats = summary["stages"][stage]
        exact &= stats["count"] == len(values)
        exact &= bool(np.isclose(stats["total_ms"], values.sum() / MS, rtol=1e-12, atol=0))
        for percent in (50, 90, 95, 99):
            error = stats[f"p{percent}_ms"] * MS / np.percentile(values, percent) - 1
            worst = max(worst, abs(error))
    exact &= summary["tiles"] == len(waits) * made_up_day.BATCH
    exact &= sum(slide["tiles"] for slide in summary["per_slide"]) == summary["tiles"]
    results.add("Totals", f"{summary['timed_batches']:,} batches", target="exact", met=exact)
    results.add("Percentiles", f"off by {worst:.2%}", target="under 1%", met=worst < 0.01)
    stalls = int((waits > SECOND).sum())
    alone = [e for e in session.events() if isinstance(e, Batch) and not e.merged]
    ends = np.array([batch.t for batch in alone])
    stalled = [batch for batch in alone if batch.loader_wait_ns > SECOND]
    around = min(((abs(ends - batch.t) < 4 * SECOND).sum() for batch in stalled), default=0)
    results.add(
        "Stalls",
        f"{len(summary['alerts'])} of {stalls}, each among {around} or more single batches",
        target="all",
        met=len(summary["alerts"]) == len(stalled) == stalls,
    )


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--slides", type=int, default=10_000)
    args = parser.parse_args()
    folder, seconds = args.keep or Path(tempfile.mkdtemp()), round(args.hours * 3600)
    folder.mkdir(parents=True, exist_ok=True)
    results = harness.Results(f"{args.hours:g} h, {args.slides:,} slides", "Measured")

    def under(name: str, value: float, limit: float, unit: str, note: str = "") -> None:
        cell = f"{value:,.{0 if unit == 'MB' else 2}f} {unit}{note}"
        results.add(name, cell, target=f"under {limit:g} {unit}", met=value < limit)

    def quarters(values: list[float]) -> str:
        return "; by quarter " + ", ".join(f"{value / MB:.0f}" for value in values)

    # Both have a viewer, which slows the recorder where the two share a core.
    tenth, _ = simulate(folder / "tenth.json", seconds // 10, max(1, args.slides // 10))
    cost, peaks = simulate(out := folder / "day.json", seconds, args.slides)
    under("Recorder's memory", cost["peak"] / MB, 200, "MB", quarters(cost["memory"]))
    by_quarter = [part[-1] for part in np.array_split(peaks, 4) if len(part)]
    under("Viewer's memory", peaks[-1] / MB, 200, "MB", quarters(by_quarter))
    under("Session, at its largest", cost["largest"] / MB, 200, "MB")
    check_figures(results, session := wsiprof.load(out), seconds)
    under("report", report_seconds(out), 1, "s")
    under("report --json", report_seconds(out, "--json"), 1, "s")
    under("report, of a killed run", report_seconds(Path(f"{out}.killed")), 1, "s")
    opening, seek = replay_seconds(out)
    under("replay opens", opening, 2, "s")
    under("replay seeks", seek, 0.3, "s")
    times = cost["cpu_seconds"] / tenth["cpu_seconds"]
    results.add("Recording ten times as much", f"{times:.1f}x", target="about 10x", met=times < 12)
    share, pause = cost["saving_seconds"] / seconds, cost["longest_pause"]
    results.add("Writing and rolling up", f"{share:.2%} of a core; longest pause {pause:.2f} s")
    return results.finish(session)


if __name__ == "__main__":
    sys.exit(main())
