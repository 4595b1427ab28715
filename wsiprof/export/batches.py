"""A CSV with a row for each batch."""

import math
import re
from collections.abc import Iterator

import numpy as np

from wsiprof.analysis.report import notices
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.units import MS, SECOND, printable

_STAGES = (
    "loader_wait",
    "ready_wait",
    "copy",
    "preprocess",
    "gpu_decode",
    "forward",
    "write",
    "other",
)
_COUNTS = {"batch": "index", "tiles": "tiles", "x": "x", "y": "y", "ready_batches": "ready"}
_HEADINGS = (
    *("slide", "lane", *_COUNTS, "start_s", "end_s", "duration_ms"),
    *(f"{stage}_ms" for stage in _STAGES),
    "labels",
)
# What begins with a letter is text, unless it reads as a date such as MARCH1 or as a constant.
_CONVERTED = re.compile(
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d.*"
    r"|(true|false|n/?a|nan|null|none|inf|infinity)\s*",
    re.IGNORECASE,
)


def as_text(name: str) -> str:
    """A quoted cell that a spreadsheet will neither run nor turn into a number or a date."""
    name = printable(name)
    if not name[:1].isalpha() or _CONVERTED.fullmatch(name):
        name = f"'{name}"
    return '"' + name.replace('"', '""') + '"'


def csv_lines(timeline: Timeline) -> Iterator[str]:
    slides = timeline.all_slides
    # Excel needs a byte-order mark to read UTF-8, and other readers are better off without one.
    mark = "\ufeff" if any(not opened.facts.id.isascii() for opened in slides) else ""
    # Only a session that was rolled up has rows of more than one batch.
    counted = any(lane.bucket_ns for lane in timeline.lanes.values())
    yield mark + ",".join((*_HEADINGS, "batches") if counted else _HEADINGS) + "\r\n"
    for number, lane in sorted(timeline.lanes.items()):
        names = {slide: as_text(opened.facts.id) for slide, opened in lane.slides.items()}
        synthetic = any(opened.facts.synthetic for opened in slides)
        labels = " + ".join(notices.labels(lane.engine, synthetic))
        counts = np.nan_to_num(lane.batches["merged"], nan=1)
        for slide, cells, count in zip(lane.batches["slide"], _figures(lane), counts, strict=True):
            cells += [labels, f"{count:.0f}"] if counted else [labels]
            yield ",".join([names.get(int(slide), ""), str(number), *cells]) + "\r\n"


def _figures(lane: Lane) -> Iterator[list[str]]:
    batches = lane.batches
    length = batches["t"] - batches["start"]
    spent = {stage: batches[f"{stage}_ns"] for stage in _STAGES[:-1]}
    in_turn = [times for stage, times in spent.items() if stage != "copy"]
    spent["other"] = np.maximum(0, length - np.nansum(in_turn, axis=0))
    columns = [(batches[field], 0) for field in _COUNTS.values()]
    columns += [(batches[field] / SECOND, 6) for field in ("start", "t")]
    columns += [(times / MS, 3) for times in (length, *spent.values())]
    for row in range(len(batches)):
        yield [_cell(values[row], digits) for values, digits in columns]


def _cell(value: float, digits: int) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}f}"
