"""`wsiprof report`: a session's summary, for people or as JSON."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from wsiprof.analysis.diagnosis.suggestions import suggestion, suggestions
from wsiprof.analysis.diagnosis.verdict import Verdict
from wsiprof.analysis.metrics.job import JobPart
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.cohort_rows import (
    SLIDE_HEADINGS,
    cohort_rows,
    is_cohort,
    notable_slides,
    slide_cells,
)
from wsiprof.analysis.report.job_rows import bar_widths, look, part_cells
from wsiprof.analysis.report.rows import figure_rows, words, work_rows
from wsiprof.analysis.report.summary_types import AlertSummary, SlideSummary, Summary
from wsiprof.bench.result import BenchResult
from wsiprof.bench.result_file import is_bench, load_bench
from wsiprof.cli.bench_report import print_bench
from wsiprof.cli.terminal import console, print_pairs, print_table
from wsiprof.errors import InputError
from wsiprof.events.codec import to_builtins
from wsiprof.sessions.session import Session, load, merge_jobs
from wsiprof.units import NA, clock, number, percent, printable

_MAX_LINES = 10
_MAX_SLIDES = 20
_HOTTEST_SHOWN = 5
_JOB, _BAR_WIDTH = "The whole job  ", 64


def run_report(paths: Sequence[Path], as_json: bool) -> int:
    if not paths:
        raise InputError("no session was given; run `wsiprof report SESSION.json`")
    gc.disable()  # Scanning a large cohort for cycles takes a tenth of the time, and finds none.
    try:
        _report(paths, as_json)
    finally:
        gc.enable()
    return 0


def _report(paths: Sequence[Path], as_json: bool) -> None:
    benches = {path: load_bench(path) for path in paths if is_bench(path)}
    sessions = {position: load(path) for position, path in enumerate(paths) if path not in benches}
    places = {id(part): position for position, each in sessions.items() for part in each.parts}
    jobs = merge_jobs(list(sessions.values()))
    results: list[tuple[int, Session | BenchResult]] = [
        *((position, benches[path]) for position, path in enumerate(paths) if path in benches),
        *((min(places[id(part)] for part in job.parts), job) for job in jobs),
    ]
    for order, (position, each) in enumerate(sorted(results, key=lambda result: result[0])):
        if order and not as_json:
            print()
        if as_json:
            plain = each.summary if isinstance(each, Session) else to_builtins(each)
            print(_indented(plain))
        elif isinstance(each, Session):
            print_report(each)
        else:
            print_bench(each, str(paths[position]))


def _indented(plain: object) -> str:
    try:  # The standard library indents in Python, which takes a second for a large cohort.
        return msgspec.json.format(json.dumps(plain))
    except msgspec.DecodeError:  # It holds a NaN.
        return json.dumps(plain, indent=2)


def print_report(session: Session, stderr: bool = False) -> None:
    run, summary = session.typed_run, session.typed_summary
    out, verdict = console(stderr), summary.verdict
    status = summary.status + (f": {summary.message}" if summary.message else "")
    print_pairs(out, [("Session", f"{session.path} ({status})"), *work_rows(run, summary)])
    print_verdict(out, verdict, summary.tiles_per_second)
    for warning in summary.warnings:
        out.print(f"Warning: {printable(warning.message)}", style="bold")
    if summary.job:
        _print_job(out, summary.job)
    out.print()
    print_pairs(out, figure_rows(run, summary))
    if summary.cohort and is_cohort(summary.cohort):
        out.print()
        print_pairs(out, cohort_rows(summary.cohort))
        _print_slides(out, summary.per_slide)
    if summary.timed_batches:
        out.print()
        _print_stages(out, summary)
    limits = [f"{subject}: {reason}" for subject, reason in summary.limits.items()]
    out.print()
    print_pairs(
        out,
        _alerts(summary.alerts)
        + _stacks(summary)
        + (notices.kernel_trace_rows(summary.kernel_trace) if summary.kernel_trace else [])
        + _listed("Embeddings", summary.embeddings)
        + _listed("Failures", summary.failures)
        + _listed("Notices", summary.notices)
        + _listed("Limits", limits),
    )


def print_verdict(out: Console, verdict: Verdict, rate: float | None) -> None:
    also = f" (also {', '.join(verdict.other_causes)})" if verdict.other_causes else ""
    out.print(f"\nVerdict: {printable(verdict.cause + also)}", style="bold")
    for line in verdict.evidence:
        out.print(f"  {printable(line)}")
    for line, command in suggestions(verdict, rate):
        out.print(f"  {printable(line)}")
        if command:
            out.print(f"    {printable(command)}", style="bold", soft_wrap=True)


def _print_job(out: Console, parts: list[JobPart]) -> None:
    glyphs = [look(part)[1] for part in parts]
    widths = bar_widths(parts, min(_BAR_WIDTH, out.width - len(_JOB)))
    out.print(f"\n{_JOB}{''.join(map(str.__mul__, glyphs, widths))}")
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True, max_width=30)
    for _ in range(2):
        table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for glyph, (name, *cells) in zip(glyphs, part_cells(parts), strict=True):
        table.add_row(*map(printable, (f"{glyph} {name}", *cells)))
    print_table(out, table)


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


def _print_slides(out: Console, slides: list[SlideSummary]) -> None:
    if not slides:
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in SLIDE_HEADINGS:
        table.add_column(
            heading, justify="right" if "tiles" in heading else "left", overflow="fold"
        )
    table.columns[0].min_width = 13
    for slide in notable_slides(slides, _MAX_SLIDES):
        table.add_row(*slide_cells(slide))
    out.print()
    print_table(out, table)
    if len(slides) > _MAX_SLIDES:
        out.print(f"Those are the failed and the slowest of {len(slides):,}; --json has all.")


def _print_stages(out: Console, summary: Summary) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Stage, ms", min_width=13)
    for heading in ("count", "mean", "p50", "p95", "max", "total"):
        table.add_column(heading, justify="right")
    for stage, s in summary.stages.items():
        times = (s.mean_ms, s.p50_ms, s.p95_ms, s.max_ms, s.total_ms) if s else ()
        table.add_row(words(stage), f"{s.count:,}" if s else NA, *map(number, times))
    print_table(out, table)
