"""One lane's slides in order, each prepared while the one before it is being read."""

from collections import deque
from dataclasses import replace
from typing import Protocol

from wsiprof.config import Settings
from wsiprof.engine.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.resume import OutdatedError, is_finished
from wsiprof.engine.slide_queue import SlideQueue
from wsiprof.errors import InputError
from wsiprof.events import Emit, Limit, Notice, RunClock, SlideFailed, SlideOpened, SlideSkipped
from wsiprof.slide_files import SlideEntry


class Plans(Protocol):
    def ask(self, request: SlideRequest) -> None: ...

    def answer(self, timeout: float | None) -> PreparedSlide | str | None: ...


def settings_for(slide: SlideEntry, settings: Settings) -> Settings:
    """With what the slide's row in a list says."""
    mask = None if settings.coords else slide.mask or settings.mask
    return replace(settings, slide_mpp=slide.slide_mpp or settings.slide_mpp, mask=mask)


class SlideFeed:
    """`template` is the request for every slide, but for what is the slide's own.

    The first `doubtful` slides have embeddings already, which may be out of date.
    """

    def __init__(
        self,
        queue: SlideQueue,
        template: SlideRequest,
        planner: Plans,
        clock: RunClock,
        emit: Emit,
        doubtful: int = 0,
    ) -> None:
        self._queue = queue
        self._template = template
        self._planner = planner
        self._clock = clock
        self._emit = emit
        self._doubtful = set(range(doubtful))
        self._asked: int | None = None
        self._repeats: deque[PreparedSlide] = deque()
        self.failures: list[str] = []

    @property
    def more_to_prepare(self) -> bool:
        return self._asked is not None or self._queue.waiting > 0

    @property
    def repeats(self) -> bool:
        return self._template.settings.loop

    @property
    def exhausted(self) -> bool:
        return not self.more_to_prepare and not self._repeats

    def first(self, may_refuse: bool = True) -> PreparedSlide | None:
        """Wait for the first slide that has tiles. If every slide is bad, the input is."""
        while self.more_to_prepare:
            if slide := self.poll(timeout=None):
                return slide
        if may_refuse and 0 < len(self.failures) == len(self._queue.slides):
            others = len(self.failures) - 1
            raise InputError(self.failures[0] + (f" ({others} more failed)" if others else ""))
        return None

    def look_ahead(self) -> None:
        if self._asked is None and self._queue.plentiful:
            self._ask(self._queue.take())

    def poll(self, timeout: float | None = 0) -> PreparedSlide | None:
        """The next slide with tiles, if it is ready."""
        if not self.more_to_prepare:
            self._repeats.rotate(-1)
            return self._repeats[-1] if self._repeats else None
        if self._asked is None:
            self._ask(self._queue.take())
        if self._asked is None or (reply := self._planner.answer(timeout)) is None:
            return None
        number, self._asked = self._asked, None
        if not isinstance(reply, str) and number in self._doubtful:
            self._doubtful.remove(number)
            try:
                folder = self._template.settings.embeddings or ""
                if is_finished(folder, reply.facts, reply.coords):
                    self._emit(SlideSkipped(t=self._clock.now(), slide=number))
                    return None
            except OutdatedError as error:
                reply = str(error)
        if isinstance(reply, str):
            self.failures.append(reply)
            self._emit(SlideFailed(t=self._clock.now(), slide=number, message=reply))
            return None
        if (left := self._queue.tiles_left) and (reply.facts.tiles or 0) > left:
            self._ask(number)  # It was tiled whole to be compared.
            return None
        self._queue.take_tiles(reply.facts.tiles or 0)
        self._announce(reply)
        if not reply.facts.tiles:
            return None
        self._template = replace(self._template, share=reply.share)
        if self.repeats:
            self._repeats.append(reply)
        return reply

    def _ask(self, number: int | None) -> None:
        self._asked = number
        if number is not None:
            slide, template = self._queue.slides[number], self._template
            # A finished slide is compared whole, whatever is left of --max-tiles.
            limit = self._queue.tiles_left or template.max_tiles
            self._planner.ask(
                replace(
                    template,
                    number=number,
                    path=slide.path,
                    id=slide.id,
                    settings=settings_for(slide, template.settings),
                    max_tiles=None if number in self._doubtful else limit,
                )
            )

    def _announce(self, slide: PreparedSlide) -> None:
        now = self._clock.now()
        self._emit(SlideOpened(t=now, slide=slide.number, facts=slide.facts, map=slide.map))
        for message in slide.notices:
            self._emit(Notice(t=now, message=message))
        if slide.facts.reader == "openslide":
            amplification = (
                "estimated from the block grid and the cache size, as OpenSlide counts no decodes"
                if slide.facts.block
                else "this format does not give its block size"
            )
            self._emit(Limit(t=now, subject="read amplification", reason=amplification))
            reason = "OpenSlide does not tell storage and decoding apart"
            self._emit(Limit(t=now, subject="storage wait", reason=reason))
