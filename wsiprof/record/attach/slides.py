"""The slides that a running job reads: their files, their headers, and what a read costs."""

import threading
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from wsiprof import events as ev
from wsiprof.analysis import thresholds as limit
from wsiprof.errors import InputError
from wsiprof.events.facts import Slide
from wsiprof.hooks.shared.decode_model import LARGE_CACHE, OPENSLIDE_DEFAULT_CACHE, BlockCache
from wsiprof.inputs.slide_names import EXTENSIONS
from wsiprof.probes.job_usage import open_files
from wsiprof.probes.py_spy import PySpy, PySpyCall
from wsiprof.probes.py_spy_output import Read, parse_read
from wsiprof.record.watched_slide import watched_slide

if TYPE_CHECKING:
    from wsiprof.engine.slides.header import Level, SlideHeader

# A dump costs 40 ms of a core. Once one read is known, a later slide is likely read the same way.
_FIRST_DUMPS, _LATER_DUMPS = 12, 2
_TILES_PLAYED = 1024
_LARGEST_TILE = 8192
# A slide's file must be found open for this part of the time that decoding should take. A few
# looks are enough only if it is nearly always open.
_BORNE_OUT, _LEAST_LOOKS, _PLAINLY_OPEN = 0.65, 35, 0.85
_DESCRIBED = ("openslide", "tiffslide", "cucim", "blocks")


class _Seen:
    """Its header is read in a thread, since the job may be slow because its storage hangs."""

    def __init__(self, path: str, pid: int, time: int, dumps: int) -> None:
        self.path, self.time, self.dumps_left = path, time, dumps
        self.header: SlideHeader | None = None
        self.jpeg: bool | None = None
        self.told: Slide | None = None
        self.looks = self.found_open = 0
        self.has_cache = False
        threading.Thread(target=self._read, args=[f"/proc/{pid}/root{path}"], daemon=True).start()

    def _read(self, path: str) -> None:
        from wsiprof.engine.slides.blocks import UnsupportedLayoutError
        from wsiprof.engine.slides.header import PLAIN_TIFF_VENDORS
        from wsiprof.engine.slides.open import block_index, read_header

        with suppress(InputError, OSError):
            header = read_header(path)
            try:
                self.jpeg = header.vendor in PLAIN_TIFF_VENDORS and (
                    block_index(header, header.levels[0]).format.is_plain_jpeg
                )
            except UnsupportedLayoutError:
                self.jpeg = False
            self.header = header


class SlideWatch:
    """One lane's. `numbers` is shared with the other lanes."""

    def __init__(self, pid: int, py_spy: PySpy, numbers: dict[str, int]) -> None:
        self._pid, self._py_spy, self._numbers = pid, py_spy, numbers
        self._slides: dict[int, _Seen] = {}
        self._dump: PySpyCall | None = None
        self._read: Read | None = None
        self.current: int | None = None

    def look(self, reader: int, now: int) -> None:
        """OpenSlide has its file open only while it decodes, so this is called often."""
        paths = [path for path in open_files(reader) if path.lower().endswith(EXTENSIONS)]
        if paths:
            path = paths[-1].encode(errors="backslashreplace").decode()
            self.current = self._numbers.setdefault(path, len(self._numbers))
            if self.current not in self._slides:
                dumps = _LATER_DUMPS if self._read else _FIRST_DUMPS
                self._slides[self.current] = _Seen(path, self._pid, now, dumps)
        if self.current is None:
            return
        slide = self._slides[self.current]
        slide.looks, slide.found_open = slide.looks + 1, slide.found_open + bool(paths)
        if self._dump and self._dump.ended:
            if (read := parse_read(self.close())) and max(read.width, read.height) <= _LARGEST_TILE:
                self._read, slide.dumps_left = read, 0
        elif paths and slide.dumps_left and not self._dump:
            slide.dumps_left -= 1
            self._dump = self._py_spy.start("dump", reader, "--json", "--locals")

    def close(self) -> str:
        dump, self._dump = self._dump, None
        return dump.finish()[0] if dump else ""

    def news(self, library: str | None) -> list[ev.SlideOpened]:
        """The slides of which more is known now. `library` is the one that reads them."""
        events = []
        for number, slide in list(self._slides.items()):
            is_settled = slide.told and number != self.current
            if slide.header and library in _DESCRIBED and not is_settled:
                facts = self._describe(slide, slide.header, library)
                if facts != slide.told:
                    slide.told = facts
                    events.append(ev.SlideOpened(t=slide.time, slide=number, facts=facts))
        return events

    def _describe(self, slide: _Seen, header: "SlideHeader", library: str) -> Slide:
        read = self._read if self._read and 0 <= self._read.level < len(header.levels) else None
        level = header.levels[read.level if read else 0]
        is_usual = library == "openslide" and not slide.has_cache
        return watched_slide(
            slide.path,
            header.stated_mpp,
            level.downsample,
            vendor=header.vendor,
            width=header.levels[0].width,
            height=header.levels[0].height,
            level=level.index,
            block=level.openslide_block,
            jpeg=slide.jpeg,
            read_size=read.width if read else None,
            reader=library,
            openslide_cache_bytes=OPENSLIDE_DEFAULT_CACHE if is_usual else None,
        )

    def amplification(self, number: int | None, reading: float) -> tuple[float, float] | None:
        """As it is, and with a large cache. `reading` is the readers' share of time in reads."""
        slide = self._slides.get(-1 if number is None else number)
        facts, read = slide and slide.told, self._read
        if not (slide and slide.header and facts and facts.read_size and read and facts.block):
            return None
        if facts.reader not in ("openslide", "tiffslide"):
            return None
        level = slide.header.levels[facts.level]
        cache = OPENSLIDE_DEFAULT_CACHE if facts.reader == "openslide" else 0
        now, cached = (_play(level, read, each) for each in (cache, LARGE_CACHE))
        if now < limit.AMPLIFICATION or not cache:
            return now, cached
        # The job may have set a cache of its own. Then it decodes for less of its reading time.
        decoding = reading * now / (now + limit.OPENSLIDE_PAINTING)
        found = slide.found_open / slide.looks
        if slide.looks < _LEAST_LOOKS and found < _PLAINLY_OPEN:
            return None
        slide.has_cache = found < _BORNE_OUT * decoding
        return cached if slide.has_cache else now, cached


@lru_cache(16)
def _play(level: "Level", read: Read, cache_bytes: int) -> float:
    """The pixels decoded for each that is used, were such reads to go on row by row."""
    assert level.openslide_block is not None
    cache = BlockCache((level.width, level.height), level.openslide_block, cache_bytes)
    left = round(read.x / level.downsample) % read.width
    top = round(read.y / level.downsample) % read.height
    across = max(1, (level.width - left) // read.width)
    # Whole rows of blocks, or those that are begun would count against the cache.
    rows = max(-(-level.openslide_block[1] // read.height), _TILES_PLAYED // across)
    rows = max(1, min(rows, (level.height - top) // read.height))
    decoded = sum(
        cache.pixels_decoded(left + x * read.width, top + y * read.height, read.width, read.height)
        for y in range(rows)
        for x in range(across)
    )
    return decoded / (rows * across * read.width * read.height)
