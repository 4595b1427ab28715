"""The slides that a watched command reads, numbered in each loop as they first appear."""

from collections import defaultdict

from wsiprof import events as ev
from wsiprof.events.facts import Slide
from wsiprof.hooks.shared.decode_model import MAP_CELLS
from wsiprof.record.script import messages
from wsiprof.record.watched_slide import watched_slide


class SlidesSeen:
    def __init__(self) -> None:
        self._numbers: dict[int, dict[str, int]] = defaultdict(dict)
        self._described: dict[tuple[str, int], messages.Slide] = {}
        # A bit for each cell: as sets, those of a cohort would take gigabytes.
        self._cells: dict[tuple[int, int, str], int] = defaultdict(int)

    def describe(self, slide: messages.Slide) -> None:
        self._described[slide.path, slide.level] = slide

    def number(self, loop: int, path: str) -> int:
        return self._numbers[loop].setdefault(path, len(self._numbers[loop]))

    def note_reads(self, lane: int, loop: int, job: messages.Job) -> list[ev.Event]:
        """The slides that are new to the lane's loop, and the parts of them that are."""
        events: list[ev.Event] = []
        for reads in job.slides:
            if not (slide := self._described.get((reads.path, reads.level))):
                continue
            number, key = self.number(loop, slide.path), (lane, loop, slide.path)
            if key not in self._cells:
                facts = _facts(slide, reads.size)
                events.append(ev.SlideOpened(t=job.start, slide=number, facts=facts))
            seen = self._cells[key]
            if new := {
                cell: cost
                for cell, cost in zip(reads.cells, reads.costs_us, strict=True)
                if 0 <= cell < MAP_CELLS**2 and not seen >> cell & 1
            }:
                self._cells[key] = seen | sum(1 << cell for cell in new)
                cells, costs = list(new), list(new.values())
                events.append(ev.TilesRead(t=job.t, slide=number, cells=cells, costs_us=costs))
        return events

    def overviews(self) -> list[ev.Event]:
        """For a command that read no tile: the slides of which it read a thumbnail."""
        slides = {slide.path: slide for slide in self._described.values()}.values()
        return [
            ev.SlideOpened(t=slide.t, slide=number, facts=_facts(slide, slide.read_size))
            for number, slide in enumerate(slides)
        ]


def _facts(slide: messages.Slide, read_size: int) -> Slide:
    """The recorder never opens the file, which would change what is in the page cache."""
    return watched_slide(
        slide.path,
        slide.slide_mpp,
        slide.downsample,
        vendor=slide.vendor,
        width=slide.width,
        height=slide.height,
        level=slide.level,
        block=slide.block,
        jpeg=slide.jpeg,
        read_size=read_size,
        reader=slide.library,
        openslide_cache_bytes=slide.cache_bytes,
    )
