"""`wsiprof report`: a session's summary, for people or as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from wsiprof.analysis import messages
from wsiprof.analysis.summary import AlertSummary, Summary
from wsiprof.analysis.verdict import suggestion, suggestions
from wsiprof.analysis.workload import WorkerTime
from wsiprof.bench_file import is_bench, load_bench
from wsiprof.cli.bench_report import print_bench
from wsiprof.cli.terminal import console, print_pairs, print_table
from wsiprof.errors import InputError
from wsiprof.events.facts import Run
from wsiprof.session import Session, load
from wsiprof.units import NA, clock, number, percent, plural, printable, size

_MAX_LINES = 10
_HOTTEST_SHOWN = 5


def run_report(paths: Sequence[Path], as_json: bool) -> int:
    if not paths:
        raise InputError("no session was given; run `wsiprof report SESSION.json`")
    opened = [load_bench(path) if is_bench(path) else load(path) for path in paths]
    for position, (path, each) in enumerate(zip(paths, opened, strict=True)):
        print("\n" * bool(position and not as_json), end="")
        if as_json:
            plain = each.summary if isinstance(each, Session) else msgspec.to_builtins(each)
            print(json.dumps(plain, indent=2))
        elif isinstance(each, Session):
            print_report(each)
        else:
            print_bench(each, str(path))
    return 0


def print_report(session: Session, stderr: bool = False) -> None:
    try:
        run, summary = msgspec.convert(session.run, Run), msgspec.convert(session.summary, Summary)
    except msgspec.ValidationError as error:
        raise InputError(f"{session.path} has a damaged summary: {error}") from None
    out, verdict = console(stderr), summary.verdict
    status = summary.status + (f": {summary.message}" if summary.message else "")
    print_pairs(out, [("Session", f"{session.path} ({status})"), *_work(run, summary)])
    also = f" (also {', '.join(verdict.other_causes)})" * bool(verdict.other_causes)
    out.print(f"\nVerdict: {printable(verdict.cause + also)}", style="bold")
    for line in (*verdict.evidence, *suggestions(verdict, summary.tiles_per_second)):
        out.print(f"  {printable(line)}")
    for warning in summary.warnings:
        out.print(f"Warning: {printable(warning.message)}", style="bold")
    out.print()
    print_pairs(out, _figures(run, summary))
    if summary.timed_batches:
        out.print()
        _print_stages(out, summary)
    limits = [f"{subject}: {reason}" for subject, reason in summary.limits.items()]
    out.print()
    print_pairs(
        out,
        _alerts(summary.alerts)
        + _stacks(summary)
        + (messages.kernel_trace_rows(summary.kernel_trace) if summary.kernel_trace else [])
        + _listed("Embeddings", summary.embeddings)
        + _listed("Failures", summary.failures)
        + _listed("Notices", summary.notices)
        + _listed("Limits", limits),
    )


def _listed(label: str, lines: list[str]) -> list[tuple[str, str]]:
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES:,} more; see --json"]
    return [("" if position else label, line) for position, line in enumerate(lines)]


def _alerts(alerts: list[AlertSummary]) -> list[tuple[str, str]]:
    lines = [
        f"{clock(alert.start_s)}  {alert.duration_s:.1f} s  {alert.cause}: {alert.message}"
        for alert in alerts
    ]
    rows = _listed("Alerts", lines or ["none"])
    if longest := max(alerts, key=lambda alert: alert.duration_s, default=None):
        advice = suggestion(
            longest.flags, longest.advice or "", longest.predicted_tiles_per_second, None
        )
        places = [
            f"{s.who} ({s.state}): {' < '.join(s.frames[:2])}"
            for s in longest.stacks
            if s.frames and (", thread " not in s.who or "running" in s.state)
        ]
        rows += _listed(
            f"At {clock(longest.start_s)}", [" ".join(longest.evidence), advice, *places]
        )
    return rows


def _stacks(summary: Summary) -> list[tuple[str, str]]:
    return [
        row
        for role, shares in (summary.stacks or {}).items()
        for row in _listed(
            f"In the {role}",
            [f"{percent(share):>4} {frame}" for frame, share in shares.items()][:_HOTTEST_SHOWN],
        )
    ]


def _worker_time(workers: list[WorkerTime]) -> str:
    parts: dict[str, list[float | None]] = {
        "on a core": [worker.cpu_fraction for worker in workers],
        "queueing": [worker.run_queue_fraction for worker in workers],
        "blocked": [worker.blocked_fraction for worker in workers],
        "idle": [worker.idle_fraction for worker in workers],
    }
    return ", ".join(
        f"{name} {NA if None in shares else percent(sum(filter(None, shares)) / len(shares), 1)}"
        for name, shares in parts.items()
    )


def _work(run: Run, summary: Summary) -> list[tuple[str, str]]:
    paths = run.slide_paths
    slides = Path(paths[0]).name if len(paths) == 1 else plural(len(paths), "slide")
    if run.watched and not paths:
        slides = "none seen"
    rows = [("Slide", f"{slides}: {plural(summary.tiles, 'tile')} done")]
    if run.watched:
        rows.insert(0, ("Command", messages.command_line(run)))
    if len(run.slides) == 1:
        slide = run.slides[0]
        spacing = "" if slide.tile_mpp is None else f", {slide.tile_mpp:.3g} µm/px"
        reading = f"{slide.read_size} px at level {slide.level}{spacing}, {slide.reader} reader"
        blocks = f", {slide.block[0]}x{slide.block[1]} px blocks" if slide.block else ""
        rows.append(("Tiles", reading + blocks))
    if engine := run.engine:
        model = "none seen" if run.watched else "none (reading alone)"
        if engine.has_model:
            device = run.machine.gpu.name if run.machine.gpu else engine.device
            model = engine.model + (f" ({engine.weights.kind})" if engine.weights else "")
            model += f", {engine.precision} on {device}" * bool(engine.precision)
            model += ", compiled" * engine.compiled
        workers = plural(engine.workers, "GPU decoder" if engine.decode == "gpu" else "worker")
        rows.append(("Model", f"{model}, batch {engine.batch_size or NA}, {workers}"))
    for lane in summary.lanes:
        rate = f"{plural(lane.tiles, 'tile')} at {number(lane.tiles_per_second)} tiles/s"
        shares = (
            f"GPU busy {percent(lane.gpu_busy_fraction)}, wait {percent(lane.loader_wait_fraction)}"
        )
        rows.append((f"Lane {lane.lane}", f"{rate}, {shares}: {lane.cause}"))
    return rows + _listed("Note", [", ".join(summary.labels)] if summary.labels else [])


def _figures(run: Run, summary: Summary) -> list[tuple[str, str]]:
    rate, ceiling = summary.tiles_per_second, summary.ceiling_tiles_per_second
    throughput = number(rate, " tiles/s")
    if rate is not None and ceiling:
        throughput += f", {percent(rate / ceiling)} of the model's {number(ceiling)}"
    amplification = number(summary.read_amplification, "x")
    if summary.read_amplification is not None and summary.read_amplification_estimated:
        amplification += " (estimated)"
    shares = (summary.loop_fractions or {}).items()
    loop = [f"{_words(stage)} {percent(share, 1)}" for stage, share in shares if share is not None]
    phases = [f"{_words(name)} {time:.1f}" for name, time in summary.phases.items() if time]
    cores = f"{number(summary.cores_used)} of {plural(run.machine.usable_cores, 'core')}"
    rows = [
        ("Throughput", throughput),
        ("GPU busy", percent(summary.gpu_busy_fraction)),
        ("Loop time", ", ".join(loop) or NA),
        ("Worker time", _worker_time(summary.workers) if summary.workers else NA),
        ("Amplification", amplification),
        ("Seconds", f"{summary.end_to_end_seconds:.1f}: {', '.join(phases)}"),
        ("CPU, memory", f"{cores}, {size(summary.peak_rss_bytes)} at the peak"),
    ]
    for scope, resources in summary.pressure.items():
        stalled = {name: totals["some_us"] for name, totals in resources.items()}
        parts = [f"{name} {us / 1e6:.2f} s" for name, us in stalled.items() if us is not None]
        rows.append((f"PSI {scope}", ", ".join(parts) or NA))
    return rows


def _print_stages(out: Console, summary: Summary) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Stage, ms", min_width=13)
    for heading in ("count", "mean", "p50", "p95", "max", "total"):
        table.add_column(heading, justify="right")
    for stage, s in summary.stages.items():
        times = (s.mean_ms, s.p50_ms, s.p95_ms, s.max_ms, s.total_ms) if s else ()
        table.add_row(_words(stage), f"{s.count:,}" if s else NA, *map(number, times))
    print_table(out, table)


def _words(key: str) -> str:
    return printable(key.replace("_", " "))
