"""Cheap ways to tell whether a slide has changed, and whether two paths hold the same one."""

import hashlib
import os
from pathlib import Path

from wsiprof.inputs.slide_files import files_of

_SPANS, _LEAST_SPANS, _SPAN_BYTES = 16, 3, 4096


def file_stamp(path: str | Path) -> list[int] | None:
    """The size and the date, or None for a file that is not there."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def slide_stamp(path: str) -> str:
    """Changes with the size or the date of any of the slide's files."""
    return hashlib.sha256(str([file_stamp(file) for file in files_of(path)]).encode()).hexdigest()


def slide_contents(path: str) -> str | None:
    """The same for every copy of a slide. It covers each file's size and a few spans of it."""
    files, digests = files_of(path), []
    spans = max(_LEAST_SPANS, _SPANS // len(files))
    try:
        for name in files:
            with name.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest, last = hashlib.sha256(str(size).encode()), max(0, size - _SPAN_BYTES)
                for span in range(spans):
                    digest.update(os.pread(file.fileno(), _SPAN_BYTES, last * span // (spans - 1)))
            digests.append(digest.digest())
    except OSError:
        return None
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
