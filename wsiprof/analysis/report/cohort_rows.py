"""A cohort and its slides in words, for the reports and the Slides view."""

from wsiprof.analysis.report.summary_types import Cohort, SlideSummary
from wsiprof.units import NA, clock, count, energy, number, plural, printable


def lane_name(rank: int | None, lane: int, short: bool = False) -> str:
    if rank is None:
        return f"{lane}" if short else f"lane {lane}"
    name = f"r{rank}" if short else f"rank {rank}"
    return f"{name}.{lane}" if lane else name


def is_cohort(cohort: Cohort) -> bool:
    return cohort.slides > 1 or bool(cohort.projection or cohort.skipped or cohort.empty)


def cohort_rows(cohort: Cohort) -> list[tuple[str, str]]:
    counts = {"failed": cohort.failed, "skipped as finished": cohort.skipped, "left": cohort.left}
    progress = [f"{cohort.done:,} of {plural(cohort.slides, 'slide')} done"]
    if not cohort.listed:
        progress = [f"{plural(cohort.done, 'slide')} done"]
        counts["running"] = counts.pop("left")
    if cohort.empty:
        progress[0] += f" ({cohort.empty:,} with no tiles)"
    progress += [f"{slides:,} {state}" for state, slides in counts.items() if slides]
    if cohort.eta_seconds is not None and cohort.left:
        progress.append(f"ETA {clock(cohort.eta_seconds)}")
    hours = NA if cohort.gpu_hours is None else f"{_hours(cohort.gpu_hours)} used"
    if cohort.gpu_hours_left:
        hours += f", about {_hours(cohort.gpu_hours_left)} to go"
    outliers = "none" if cohort.median_tiles_per_second or not cohort.done else NA
    if cohort.outliers:
        outliers = f"{len(cohort.outliers):,} at under half"
        outliers += f" the median {number(cohort.median_tiles_per_second)} tiles/s: "
        outliers += ", ".join(cohort.outliers[:3])
        if len(cohort.outliers) > 3:
            outliers += ", …"
    rows = [("Slides", ", ".join(progress)), ("GPU-hours", hours), ("Outliers", outliers)]
    if whole := cohort.projection:
        error = whole.sampling_error_seconds
        cost = clock(whole.seconds) + ("" if not error else f" ± {clock(error)}")
        cost += "" if whole.gpu_hours is None else f", {_hours(whole.gpu_hours)} GPU-hours"
        cost += "" if whole.energy_joules is None else f", {energy(whole.energy_joules)}"
        work = f"{plural(whole.slides, 'slide')}, about {plural(whole.tiles, 'tile')}"
        rows[0] = ("Sample", rows[0][1])
        if whole.sampled < whole.slides and (error is None or error > whole.seconds / 2):
            work += "; a larger --sample is surer"
        rows.append(("Projected", f"{cost} for {work}"))
    return rows


def _hours(hours: float) -> str:
    return number(hours) if hours >= 0.1 else f"{hours:.2g}"


def layout(slide: SlideSummary) -> str:
    if slide.reader is None:
        return NA
    if slide.block is None:
        return slide.reader
    width, height = slide.block
    return f"{width if width == height else f'{width}x{height}'} px, {slide.reader}"


def outcome(slide: SlideSummary) -> str:
    """Its verdict, unless there is something more pressing to say."""
    if slide.status == "failed":
        return "failed"
    if slide.failed_tiles:
        return f"{plural(slide.failed_tiles, 'tile')} failed"
    if slide.status == "done" and slide.tiles_planned == 0:
        return "0 tiles"
    if slide.cause and slide.status == "unfinished":
        return f"{slide.cause}, unfinished"
    return slide.cause or (NA if slide.status == "done" else slide.status)


def worst_first(slide: SlideSummary) -> tuple[bool, bool, float]:
    """A sort key: failures, outliers, and then the slowest."""
    return not has_failed(slide), not slide.outlier, slide.tiles_per_second or float("inf")


def has_failed(slide: SlideSummary) -> bool:
    return slide.status == "failed" or bool(slide.failed_tiles)


def notable_slides(slides: list[SlideSummary], most: int) -> list[SlideSummary]:
    """The worst, in their own order."""
    worst = sorted(range(len(slides)), key=lambda n: worst_first(slides[n]))[:most]
    return [slides[n] for n in sorted(worst)]


SLIDE_HEADINGS = ("Slide", "tiles", "tiles/s", "layout", "verdict")


def slide_cells(slide: SlideSummary) -> tuple[str, ...]:
    verdict = f"{outcome(slide)}, outlier" if slide.outlier else outcome(slide)
    cells = slide.id, count(slide.tiles), number(slide.tiles_per_second), layout(slide), verdict
    return tuple(map(printable, cells))
