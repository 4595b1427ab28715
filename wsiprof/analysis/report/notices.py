"""Things that a run has to say, besides alerts."""

import shlex

from wsiprof import events as ev
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.events.facts import Engine, KernelTrace, Run
from wsiprof.units import NA, number, percent, plural, size


def describe(event: ev.Event) -> str | None:
    """One line for an event that the user should hear about."""
    match event:
        case ev.EmbeddingsSaved():  # The commonest, in a cohort.
            return None
        case ev.Notice() | ev.SlideFailed():
            return event.message
        case ev.LaneEnded(status="failed"):
            return f"lane {event.lane} ended: {event.message}"
        case ev.TilesFailed():
            x, y = event.coords[0]
            return f"{plural(len(event.coords), 'tile')} from {x},{y} failed: {event.message}"
        case ev.DecodeChecked() if event.max_error:
            return (
                f"pixels decoded on the GPU differ from the CPU's by up to"
                f" {plural(event.max_error, 'level')} of 255, and {event.mean_error:.3f} on average"
            )
        case ev.Dropped():
            return f"{plural(event.count, 'event')} dropped while the recorder was not reading"
    return None


def opening_lines(run: Run) -> list[str]:
    """Why a run does other slides, or has other lanes, than its command names."""
    lines, skipped = [], run.resume.skipped if run.resume else 0
    if share := run.share:
        own = len(range(share.rank, share.cohort_slides, share.count))
        part = f"{own:,} of {plural(share.cohort_slides, 'slide')}"
        work = f"takes {part}; --share off takes all"
        if share.launch:
            work = f"begins with {part}, and goes on to any that no other task has claimed"
        lines.append(
            f"{share.launcher} makes this rank {share.rank} of {share.count}, which {work}"
        )
    if skipped:
        lines.append(f"--resume skips {plural(skipped, 'finished slide')}")
    if len(run.devices) <= (run.typed_settings.device or "").count(",") and run.devices:
        lines.append(f"a lane takes whole slides, so only {', '.join(run.devices)} will work")
    return lines


def command_line(run: Run) -> str:
    """A watched run's command."""
    return shlex.join(run.typed_settings.command)


def labels(engine: Engine | None, synthetic: bool) -> list[str]:
    """What every output must say about a run that is not the real thing."""
    weights = [engine.weights, *(each.weights for each in engine.further)] if engine else []
    random = any(each and each.kind == "random" for each in weights)
    holds = {"synthetic slide": synthetic, "random weights": random}
    return [label for label in holds if holds[label]]


def lane_labels(lane: Lane) -> list[str]:
    synthetic = any(slide.facts.synthetic for slide in lane.slides.values())
    return labels(lane.engine, synthetic) + (["sampled"] if lane.head.origin.sampled else [])


def kernel_trace_rows(trace: KernelTrace) -> list[tuple[str, str]]:
    """Labels and text, for the report and the TUI."""
    window = f"{trace.seconds:.1f} s and {plural(trace.tiles, 'tile')} more"
    rows = [
        ("Kernel trace", f"{window}: inflated, and not in throughput"),
        ("Compute", f"{percent(trace.compute_fraction, 1)} of that time"),
    ]
    for label, share, moved in (
        ("To the GPU", trace.host_to_device_fraction, trace.host_to_device_bytes_per_tile),
        ("From the GPU", trace.device_to_host_fraction, trace.device_to_host_bytes_per_tile),
    ):
        rows.append((label, NA if share is None else f"{percent(share, 1)}, {size(moved)} a tile"))
    overlap = percent(trace.overlap_fraction, 1)
    rows.append(("Overlap", NA if overlap == NA else f"{overlap} with a copy beside a kernel"))
    for position, kernel in enumerate(trace.top_kernels):
        text = f"{number(kernel.total_ms):>5} ms {kernel.calls:>6,}x  {kernel.name[:100]}"
        rows.append(("" if position else "Top kernels", text))
    return rows
