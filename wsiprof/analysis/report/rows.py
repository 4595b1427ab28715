"""A summary as labelled lines, for the terminal's report and the HTML one."""

from collections import Counter

from wsiprof.analysis.metrics.workers import WorkerTime
from wsiprof.analysis.report import notices
from wsiprof.analysis.report.changes import change_rows
from wsiprof.analysis.report.cohort_rows import lane_name
from wsiprof.analysis.report.job_rows import check_lines, model_lines
from wsiprof.analysis.report.sampled import sampled_rows
from wsiprof.analysis.report.summary_types import Summary
from wsiprof.analysis.thresholds import LOOP_COST, OVER_CEILING
from wsiprof.events.facts import Run
from wsiprof.units import HOUR_SECONDS, NA, clock, energy, number, percent, plural, printable, size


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


def work_rows(run: Run, summary: Summary) -> list[tuple[str, str]]:
    paths, origin = run.slide_paths, run.origin
    slides = paths[0].rpartition("/")[2] if len(paths) == 1 else plural(len(paths), "slide")
    if run.share and run.share.launch and summary.cohort and len(paths) != summary.cohort.slides:
        slides = plural(summary.cohort.slides, "slide")  # Less those left to other tasks.
    if not (paths or origin.plans_slides):
        slides = "none seen"
    done = "" if summary.tiles is None else f": {plural(summary.tiles, 'tile')} done"
    rows = [("Slide", slides + done)]
    if not origin.own_loop:
        label = f"Process {run.attached}" if run.attached else "Command"
        rows.insert(0, (label, notices.command_line(run)))
    if len(run.slides) == 1:
        slide = run.slides[0]
        spacing = "" if slide.tile_mpp is None else f", {slide.tile_mpp:.3g} µm/px"
        size_used = run.engine.tile_size if run.engine and origin.plans_slides else None
        if size_used and size_used != slide.read_size:
            spacing = f", for {size_used} px tiles" + spacing.replace(",", " of")
        is_served = any(change.setting == "reader" for change in summary.applied)
        reader = "blocks" if is_served else slide.reader
        reading = f"{slide.read_size} px at level {slide.level}{spacing}, {reader} reader"
        if slide.read_size is None:
            reading = f"size {NA}"
        blocks = f", {slide.block[0]}x{slide.block[1]} px blocks" if slide.block else ""
        rows.append(("Tiles", reading + blocks))
    if engine := run.engine:
        model = origin.words.no_model
        if engine.has_model:
            device = run.machine.gpu.name if run.machine.gpu else engine.device
            model = engine.model + (f" ({engine.weights.kind})" if engine.weights else "")
            if engine.precision:
                model += f", {engine.precision} on {device}"
            if engine.compiled:
                model += ", compiled"
        workers = plural(engine.workers, "GPU decoder" if engine.decode == "gpu" else "worker")
        rows.append(("Model", f"{model}, batch {engine.batch_size or NA}, {workers}"))
        ways = Counter(slide.decode for slide in run.slides if slide.tiles)
        if ways["gpu"] and ways["cpu"]:
            where = f"{plural(ways['gpu'], 'slide')} on the GPU, {ways['cpu']:,} on the CPU"
            rows.append(("Decoding", where))
        for each in engine.further:
            rows.append(("", f"{each.model} ({each.weights.kind}), {each.precision}"))
    rows += model_lines(summary.models) + check_lines(summary.checks)
    rows += change_rows(summary.applied, summary.declined)
    if summary.ranks:
        found = summary.ranks.count - len(summary.ranks.missing)
        rows.append(("Ranks", f"{found} of {summary.ranks.count}, from {summary.ranks.launcher}"))
    for lane in summary.lanes:
        rate = f"{plural(lane.tiles, 'tile')} at {number(lane.tiles_per_second)} tiles/s"
        shares = (
            f"GPU busy {percent(lane.gpu_busy_fraction)}, wait {percent(lane.loader_wait_fraction)}"
        )
        where = " ".join(filter(None, (lane.host, lane.device)))
        if origin.plans_slides:
            rate = f"{where or NA}, {plural(lane.slides or 0, 'slide')}, {rate}"
        straggler = f"; STRAGGLER: {lane.straggler}" if lane.straggler else ""
        name = lane_name(lane.rank, lane.lane).capitalize()
        figures = shares if origin.sampled else f"{rate}, {shares}"
        rows.append((name, f"{figures}: {lane.cause}{straggler}"))
    if summary.labels:
        rows.append(("Note", ", ".join(summary.labels)))
    return rows


def figure_rows(run: Run, summary: Summary) -> list[tuple[str, str]]:
    rate, ceiling = summary.tiles_per_second, summary.ceiling_tiles_per_second
    throughput = number(rate, " tiles/s")
    if rate is not None and ceiling:
        throughput += f", {percent(rate / ceiling)} of the model's {number(ceiling)}"
        if rate > OVER_CEILING * ceiling:
            throughput += ", which was timed in a slower moment"
    between = sum(part.seconds for part in summary.job or () if part.name == "between")
    if rate and between * rate >= LOOP_COST * (summary.tiles or 0):
        throughput += ", with any time between its slides"
    amplification = number(summary.read_amplification, "x")
    if summary.read_amplification is not None and summary.read_amplification_estimated:
        amplification += " (sampled and estimated)" if summary.sampled else " (estimated)"
    shares = (summary.loop_fractions or {}).items()
    loop = [f"{words(stage)} {percent(share, 1)}" for stage, share in shares if share is not None]
    phases = [f"{words(name)} {time:,.1f}" for name, time in summary.phases.items() if time]
    cores = f"{number(summary.cores_used)} of {plural(run.machine.usable_cores, 'core')}"
    whole = f"{summary.end_to_end_seconds:,.1f}"
    if summary.end_to_end_seconds >= HOUR_SECONDS:
        whole += f" ({clock(summary.end_to_end_seconds)})"
    if summary.ranks:
        whole += "; in the slowest rank"
    times = [
        ("Loop time", ", ".join(loop) or NA),
        ("Worker time", _worker_time(summary.workers) if summary.workers else NA),
    ]
    rows = [
        ("Throughput", throughput),
        ("GPU busy", percent(summary.gpu_busy_fraction)),
        *([("GPU energy", energy(summary.energy_joules))] if run.machine.gpu else []),
        *(sampled_rows(summary.sampled) if summary.sampled else times),
        ("Amplification", amplification),
        ("Seconds", whole if summary.job or run.attached else f"{whole}: {', '.join(phases)}"),
        ("CPU, memory", f"{cores}, {size(summary.peak_rss_bytes)} at the peak"),
    ]
    for scope, resources in summary.pressure.items():
        stalled = {name: totals["some_us"] for name, totals in resources.items()}
        parts = [f"{name} {us / 1e6:.2f} s" for name, us in stalled.items() if us is not None]
        rows.append((f"PSI {scope}", ", ".join(parts) or NA))
    return rows


def words(key: str) -> str:
    return printable(key.replace("gpu_", "GPU ").replace("_", " "))
