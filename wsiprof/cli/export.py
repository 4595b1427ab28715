"""`wsiprof export`: a session for other viewers."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.bench.result_file import is_bench
from wsiprof.errors import InputError
from wsiprof.export.batches import csv_lines
from wsiprof.export.page import html_page
from wsiprof.export.perfetto import trace_lines
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.sessions.follower import Follower
from wsiprof.sessions.session import load
from wsiprof.store.format import common_path
from wsiprof.store.locks import check_out, keep_off_inputs, unwritable
from wsiprof.system.atomic import written_whole
from wsiprof.units import printable, size

_FORMATS: dict[str, Callable[[Timeline], Iterable[str]]] = {
    "perfetto": trace_lines,
    "html": html_page,
    "csv": csv_lines,
}


def run_export(
    session: Path,
    format: Literal["perfetto", "html", "csv"],
    out: Path,
    *,
    redact: bool,
    force: bool,
) -> int:
    if is_bench(session):
        raise InputError(
            f"{session} is a bench result, which has no timeline; give one that `record` saved"
        )
    first, *ranks = load(session).parts
    if ranks:
        raise InputError(f"{session} stands for several ranks; export each, such as {first.path}")
    follower = Follower(session := first.path)
    run = follower.timeline.head
    if run.share and out.resolve() == common_path(session).resolve():
        raise InputError(f"--out {out} would hide the ranks' sessions; choose another name")
    if run.origin.sampled and format != "html":
        raise InputError(f"{session} was sampled, and has no batches to list; use --format html")
    if redact:
        follower.timeline = RedactedTimeline(follower.timeline.head)
    try:
        keep_off_inputs(out, [str(session)], "the session itself")
        if out.exists():
            # A watched run's slides are only in its events, which may take seconds to read.
            slides = run.slide_paths or first.typed_run.slide_paths
            keep_off_inputs(out, slides, "one of the session's slides")
            keep_off_inputs(out, run.typed_settings.input_files, "one of the session's inputs")
        check_out(out, force)
        with written_whole(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(_FORMATS[format](follower.catch_up()))
            written = file.tell()
            check_out(out, force)  # Something may have taken the name since.
    except OSError as error:
        raise unwritable(out, error) from None
    so_far = ", as far as the run has got" if follower.timeline.status == "running" else ""
    print(f"Wrote {printable(str(out))} ({size(written)}){so_far}", file=sys.stderr)
    return 0
