"""The slides that a watched command reads, numbered as they first appear."""

from collections import defaultdict

from wsiprof import events as ev
from wsiprof.events.facts import Slide
from wsiprof.hooks.shared.decode_model import MAP_CELLS
from wsiprof.inputs.slide_names import slide_id
from wsiprof.record.script import messages


class SlidesSeen:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._described: dict[tuple[str, int], messages.Slide] = {}
        # A bit for each cell: as sets, those of a cohort would take gigabytes.
        self._cells: dict[tuple[int, str], int] = defaultdict(int)

    def describe(self, slide: messages.Slide) -> None:
        self._described[slide.path, slide.level] = slide

    def number(self, path: str) -> int:
        return self._numbers.setdefault(path, len(self._numbers))

    def note_reads(self, lane: int, job: messages.Job) -> list[ev.Event]:
        """The slide, if it is new to the lane, and the parts of it that are."""
        if job.first is None or not (slide := self._described.get(job.first[:2])):
            return []
        number, events = self.number(slide.path), list[ev.Event]()
        if (lane, slide.path) not in self._cells:
            events.append(ev.SlideOpened(t=job.start, lane=lane, slide=number, facts=_facts(slide)))
        seen = self._cells[lane, slide.path]
        if new := {cell for cell in job.cells if 0 <= cell < MAP_CELLS**2 and not seen >> cell & 1}:
            self._cells[lane, slide.path] = seen | sum(1 << cell for cell in new)
            events.append(ev.TilesRead(t=job.t, lane=lane, slide=number, cells=sorted(new)))
        return events


def _facts(slide: messages.Slide) -> Slide:
    """The recorder never opens the file, which would change what is in the page cache."""
    unknown = ("file_bytes", "fingerprint", "tiles", "batches", "coords_sha256")
    return Slide(
        **dict.fromkeys((*unknown, "blocks_refusal", "blocks_tile_ns", "tiling_ns")),
        id=slide_id(slide.path),
        path=slide.path,
        vendor=slide.vendor,
        synthetic=False,
        width=slide.width,
        height=slide.height,
        slide_mpp=slide.slide_mpp,
        tile_mpp=slide.slide_mpp and slide.slide_mpp * slide.downsample,
        level=slide.level,
        downsample=slide.downsample,
        block=slide.block,
        read_size=slide.read_size,
        reader=slide.library,
        supertile=1,
        openslide_cache_bytes=slide.cache_bytes,
    )
