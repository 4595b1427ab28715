"""One HTML file that needs nothing else: no script, no font and no request."""

from collections.abc import Iterator
from dataclasses import asdict

import jinja2

from wsiprof import units
from wsiprof.analysis.diagnosis.suggestions import suggestion, suggestions
from wsiprof.analysis.report import cohort_rows, notices
from wsiprof.analysis.report.job_rows import look, part_cells
from wsiprof.analysis.report.rows import figure_rows, words, work_rows
from wsiprof.analysis.report.summary import summarise
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.export import charts, slide_maps
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.themes import DARK, LIGHT, Palette

_MAX_ALERTS = 30
_MAX_LINES = 30
_MAX_SLIDES = 100


def html_page(timeline: Timeline) -> Iterator[str]:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("wsiprof.export", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {name: getattr(units, name) for name in ("clock", "number", "percent")}
    templates.filters |= {"plural": units.plural, "size": units.size, "words": words}

    run, summary, axis = timeline.run, summarise(timeline), charts.Axis(timeline)
    work = work_rows(run, summary)
    longest = sorted(summary.alerts, key=lambda alert: -alert.duration_s)[:_MAX_ALERTS]
    trace, cohort, parts = summary.kernel_trace, summary.cohort, summary.job or []
    return templates.get_template("page.html").generate(
        run=run,
        summary=summary,
        title=_title(timeline),
        redacted=isinstance(timeline, RedactedTimeline),
        light=_colours(LIGHT),
        dark=_colours(DARK),
        heat=slide_maps.HEAT_PALETTE.heat,
        advice=suggestions(summary.verdict, summary.tiles_per_second),
        suggestion=suggestion,
        zip=zip,
        work=[row for row in work if row[0] != "Note"],
        job=[
            (look(part)[0], part.seconds, cells)
            for part, cells in zip(parts, part_cells(parts), strict=True)
        ],
        figures=figure_rows(run, summary),
        kernel_rows=notices.kernel_trace_rows(trace) if trace else [],
        axis=axis,
        box=f"0 0 {charts.WIDTH} {charts.HEIGHT}",
        charts=charts.draw_charts(timeline, summary, axis),
        alerts=sorted(longest, key=lambda alert: alert.start_s),
        slides=slide_maps.draw_slides(timeline),
        cohort=cohort_rows.cohort_rows(cohort) if cohort and cohort_rows.is_cohort(cohort) else [],
        slide_headings=cohort_rows.SLIDE_HEADINGS,
        slide_rows=[
            *map(
                cohort_rows.slide_cells, cohort_rows.notable_slides(summary.per_slide, _MAX_SLIDES)
            )
        ],
        max_lines=_MAX_LINES,
    )


def _title(timeline: Timeline) -> str:
    paths = timeline.run.slide_paths
    if len(paths) == 1:
        return paths[0].rpartition("/")[2]
    return units.plural(len(paths), "slide") if paths else timeline.head.origin.words.no_slides


def _colours(palette: Palette) -> dict[str, str]:
    return {role: value for role, value in asdict(palette).items() if str(value).startswith("#")}
