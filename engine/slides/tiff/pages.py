"""Opening a TIFF, walking its pages, and telling whether it is cut short."""

import io
import logging
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage

from wsiprof.engine.slides.storage import SteadyFile, StorageError

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The most that a writer leaves between two blocks, to align them.
_PADDING_BYTES = 4096

# Damage is reported in our own words, once.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def is_tiff(path: str) -> bool:
    with SteadyFile(path) as file:
        return file.read_at(0, 4) in _SIGNATURES


@contextmanager
def steady_tiff(path: str, is_ndpi: bool = False) -> Iterator[TiffFile]:
    """Raises `StorageError` at the end for any read that failed, as tifffile passes over some."""
    with io.BufferedReader(raw := SteadyFile(path)) as stream:
        try:
            with TiffFile(stream, is_ndpi=True) if is_ndpi else TiffFile(stream) as file:
                yield file
        finally:
            if raw.fault:
                raise raw.fault


@contextmanager
def open_tiff(path: str) -> Iterator[TiffFile | None]:
    """None for other formats, and for damage that is for OpenSlide to judge.

    Raises `EOFError` for a TIFF that has pages past its own end. OpenSlide opens some such files.
    """
    is_ours = is_tiff(path)
    with ExitStack() as stack:
        file, cut = None, False
        try:
            if is_ours:
                file = stack.enter_context(steady_tiff(path))
                file.pages.cache = True
                cut = _lacks_pages(file)
        except StorageError:
            raise
        except (struct.error, IndexError):
            cut = True
        except Exception:
            file = None
        if cut:
            raise EOFError(path)
        yield file


def page_at(file: TiffFile, offset: int) -> TiffPage:
    file.filehandle.seek(offset)
    return TiffPage(file, 0)


def whole_page(page: TiffPage | TiffFrame) -> TiffPage:
    return page if isinstance(page, TiffPage) else page_at(page.parent, page.offset)


def pages_of(file: TiffFile) -> Iterator[TiffPage]:
    """tifffile's own walk never ends where damage has linked the pages in a ring."""
    seen = set()
    for page in file.pages:
        if page.offset in seen:
            return
        seen.add(page.offset)
        yield whole_page(page)


def subpages_of(page: TiffPage) -> list[TiffPage]:
    return [page_at(page.parent, offset) for offset in page.subifds or ()]


def check_whole(pages: Iterable[TiffPage]) -> None:
    """Raises `EOFError` where the file ends among a page's blocks, or before most of them.

    Any other block that points past the end has a damaged entry, and costs only itself.
    """
    for page in pages:
        size = page.parent.filehandle.size
        ranges = np.array([page.dataoffsets, page.databytecounts], np.float64)
        offsets, counts = ranges[:, ranges[1] > 0]
        past = offsets + counts > size
        if not past.any():
            continue
        last_sound = offsets[~past].max(initial=0)
        at_the_end = past & (offsets > last_sound) & (offsets <= size + _PADDING_BYTES)
        if at_the_end.any() or past.mean() > 0.5:
            raise EOFError(page.parent.filehandle.path)


def _lacks_pages(file: TiffFile) -> bool:
    """A page that is lost may have been a level."""
    if not file.pages:
        return True
    size = file.filehandle.size
    for page in pages_of(file):
        if any(offset >= size for offset in page.subifds or ()):
            return True
        subpages_of(page)  # Raises if one is cut.
    file.filehandle.seek(file.pages.next_page_offset or 0)
    link = file.filehandle.read(file.tiff.offsetsize)
    return bool(struct.unpack(file.tiff.offsetformat, link)[0] >= size)
