"""A bench result, for people."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from wsiprof.bench.result import BenchResult, DecodeRung, Ladder
from wsiprof.cli.terminal import console, print_pairs, print_table
from wsiprof.units import NA, number, percent, plural, printable, size


def print_bench(result: BenchResult, path: str) -> None:
    out, machine = console(), result.run.machine
    status = result.status + (f": {result.message}" if result.message else "")
    cores = f"{plural(machine.usable_cores, 'core')} of {machine.cpu or NA}"
    rows = [
        ("Bench", f"{path} ({status})"),
        ("Note", "; ".join(filter(None, [result.note, ", ".join(result.labels)]))),
        ("Machine", f"{machine.gpu.name}, {cores}" if machine.gpu else cores),
        *(
            ("Slide", f"{Path(slide.path).name}, {slide.reader} reader")
            for slide in result.run.slides
        ),
        (
            "Passes",
            f"{result.warmup} to warm up and {result.repeat} timed; cache {result.cache_policy}",
        ),
    ]
    if staging := result.staging:
        copied = f"{size(staging.bytes)} to {staging.folder} in {number(staging.seconds)} s"
        rows.append(("Staged", f"{copied}, and removed"))
    print_pairs(out, [row for row in rows if row[1]])
    for ladder in result.ladders:
        _print_ladder(out, ladder)
    if result.decode:
        out.print("\nDecoding each block once, in tiles' worth a second", style="bold")
        print_pairs(out, [(_way(rung), number(rung.tiles_per_second)) for rung in result.decode])
    if result.notices:
        out.print()
        print_pairs(out, [("" if n else "Notices", line) for n, line in enumerate(result.notices)])


def _way(rung: DecodeRung) -> str:
    if rung.device == "gpu":
        return f"GPU, {rung.at_once} at a time"
    return f"CPU, {plural(rung.threads, 'thread')}"


def _print_ladder(out: Console, ladder: Ladder) -> None:
    engine = ladder.engine
    tiles = plural(ladder.tiles, "tile") + (
        f" read at {ladder.slide.read_size} px" if ladder.slide else ""
    )
    parts = [engine.precision, tiles, f"batch {engine.batch_size}"]
    parts.append(plural(engine.workers, "worker"))
    if ladder.load_seconds is not None:
        parts.append(f"loaded in {ladder.load_seconds:.1f} s")
    name = engine.model if engine.has_model else "No model"
    out.print("\n" + printable(f"{name}: {', '.join(filter(None, parts))}"), style="bold")
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Rung")
    for heading in ("tiles/s", "median s", "best", "worst", "p50 ms", "p99 ms", "GPU peak"):
        table.add_column(heading, justify="right")
    rows: list[tuple[str, str]] = []
    for name, rung in ladder.rungs.items():
        seconds, latency = (
            (rung.median_seconds, rung.best_seconds, rung.worst_seconds),
            rung.batch_latency,
        )
        table.add_row(
            *(printable(name), number(rung.tiles_per_second), *(f"{each:.3f}" for each in seconds)),
            *(map(number, (latency.p50_ms, latency.p99_ms)) if latency else (NA, NA)),
            size(rung.peak_gpu_bytes),
        )
        flagged = [(n, each) for n, each in enumerate(rung.samples, 1) if each.disturbances]
        if flagged:
            numbers = ", ".join(str(n) for n, _ in flagged)
            why = "; ".join(flagged[0][1].disturbances)
            rows.append(("" if rows else "Disturbed", f"{name}, pass {numbers}: {why}"))
    print_table(out, table)
    rows.insert(0, ("Limit", f"{ladder.limited_by}. {ladder.explanation}"))
    if check := ladder.agreement:
        error = "not finite" if check.max_error is None else f"{check.max_error:.2g}"
        verdict = "agree" if check.agree else "DIFFER"
        detail = f"largest error {error}, tolerance {check.tolerance:g}, digest {check.sha256[:12]}"
        rows.append(("Embeddings", f"{verdict}: {detail}"))
    rows += [("", path) for path in ladder.embeddings]
    if (reading := ladder.rungs.get("read-only")) and reading.samples:
        last = reading.samples[-1]
        before, after = percent(last.resident_before), percent(last.resident_after)
        rows.append(("Page cache", f"{before} of the file before the last pass, {after} after"))
    print_pairs(out, rows)
