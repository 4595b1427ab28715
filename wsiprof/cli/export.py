"""`wsiprof export`: a session for other viewers."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from wsiprof.analysis.timeline import Timeline
from wsiprof.bench_file import is_bench
from wsiprof.errors import InputError
from wsiprof.export.batches import csv_lines
from wsiprof.export.page import html_page
from wsiprof.export.perfetto import trace_lines
from wsiprof.export.redaction import RedactedTimeline
from wsiprof.session import Follower, load
from wsiprof.slide_files import EXTENSIONS
from wsiprof.store.claims import check_out, unwritable
from wsiprof.units import printable, size
from wsiprof.whole_file import written_whole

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
    first, *others = load(session).parts
    if others:
        raise InputError(f"{session} stands for several ranks; export each, such as {first.path}")
    follower = Follower(session := first.path)
    if redact:
        follower.timeline = RedactedTimeline(follower.timeline.head)
    try:
        _check_out(out, session, force)
        with written_whole(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(_FORMATS[format](follower.catch_up()))
            written = file.tell()
            check_out(out, force)  # Something may have taken the name since.
    except OSError as error:
        raise unwritable(out, error) from None
    so_far = ", as far as the run has got" * (follower.timeline.status == "running")
    print(f"Wrote {printable(str(out))} ({size(written)}){so_far}", file=sys.stderr)
    return 0


def _check_out(out: Path, session: Path, force: bool) -> None:
    if out.name.lower().endswith(EXTENSIONS):
        raise InputError(f"--out {out} is named like a slide; choose another name")
    if _is_same(out, str(session)):
        raise InputError(f"--out {out} is the session itself; choose another name")
    if out.exists() and any(_is_same(out, slide) for slide in load(session).run["slide_paths"]):
        raise InputError(f"--out {out} is one of the session's slides; choose another name")
    check_out(out, force)


def _is_same(out: Path, slide: str) -> bool:
    try:
        return out.samefile(slide)
    except (OSError, ValueError):  # The slides may be on another machine.
        return False
