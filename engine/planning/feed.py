"""One lane's slides in order, each prepared while the one before it is being read."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from wsiprof import events as ev
from wsiprof.engine.planning.prepare import PreparedSlide, SlideRequest
from wsiprof.engine.planning.replies import Failed, Found, Passed, Progress, Remark, Reply, Request
from wsiprof.engine.planning.slide_queue import SlideQueue
from wsiprof.errors import InputError, RunError
from wsiprof.inputs.slide_files import original_of
from wsiprof.inputs.slide_names import SlideEntry
from wsiprof.protocol import settings_for


class Plans(Protocol):
    def ask(self, request: Request) -> None: ...

    def answer(self, timeout: float | None) -> Reply | None: ...


class SlideFeed:
    """`template` is the request for every slide, but for what is the slide's own.

    A feed that `relieves` goes on to other tasks' slides once the queue is empty. `on_empty` is
    given each slide that has no tiles. `choose` settles how each later slide is to be read.
    """

    def __init__(
        self,
        queue: SlideQueue,
        template: SlideRequest,
        planner: Plans,
        clock: ev.RunClock,
        emit: ev.Emit,
        relieves: bool = False,
    ) -> None:
        self._queue = queue
        self._template = template
        self._planner = planner
        self._clock = clock
        self._emit = emit
        self._relieves = relieves
        self.on_empty: Callable[[PreparedSlide], None] | None = None
        self.choose: Callable[[PreparedSlide], PreparedSlide] = lambda slide: slide
        self._is_asking = False
        self._number: int | None = None
        self._ready: PreparedSlide | None = None
        self._repeats: deque[PreparedSlide] = deque()
        self._failures: list[Failed] = []

    @property
    def more_to_prepare(self) -> bool:
        may_relieve = self._relieves and self._queue.tiles_left != 0
        return self._is_asking or bool(self._ready) or self._queue.waiting > 0 or may_relieve

    @property
    def repeats(self) -> bool:
        return self._template.settings.loop

    @property
    def exhausted(self) -> bool:
        return not self.more_to_prepare and not self._repeats

    def begin(self) -> None:
        """Set the planner to work, unless it is. Never waits."""
        if not (self._is_asking or self._ready):
            self._ask_next()

    def first(self, may_refuse: bool = True) -> PreparedSlide | None:
        """Wait for the first slide that has tiles, which the caller must `open`.

        If every slide is bad, the input is.
        """
        while self.more_to_prepare:
            if slide := self._take(timeout=None):
                return slide
        bad = [failure.message for failure in self._failures if not failure.crashed]
        if may_refuse and 0 < len(bad) == len(self._queue.slides):
            raise InputError(bad[0] + (f" ({len(bad) - 1} more failed)" if bad[1:] else ""))
        return None

    def look_ahead(self) -> None:
        """Keep the planner at work on the next slide. Never waits."""
        if not self.more_to_prepare or self._ready:
            return
        if not self._is_asking and (self._queue.plentiful or not self._queue.waiting):
            self._ask_next()
        self._listen(0)

    def poll(self) -> PreparedSlide | None:
        """The next slide with tiles, if it is ready."""
        if not self.more_to_prepare:
            self._repeats.rotate(-1)
            return self._repeats[-1] if self._repeats else None
        if slide := self._take(0):
            self.open(slide := self.choose(slide))
        return slide

    def _take(self, timeout: float | None) -> PreparedSlide | None:
        self.begin()
        self._listen(timeout)
        slide, self._ready = self._ready, None
        if slide:
            self._queue.take_tiles(slide.facts.tiles or 0)
            self._template = replace(self._template, budget=slide.budget)
        return slide

    def _ask_next(self) -> None:
        if (number := self._queue.take()) is not None:
            self._ask(number, self._queue.slides[number])
        elif self._relieves and self._queue.tiles_left != 0:
            self._is_asking, self._number = True, None
            self._planner.ask(None)

    def _ask(self, number: int, slide: SlideEntry) -> None:
        template = self._template
        self._is_asking, self._number = True, number
        self._planner.ask(
            replace(
                template,
                number=number,
                path=slide.path,
                id=slide.id,
                listed=slide,
                settings=settings_for(slide, template.settings),
                max_tiles=self._queue.tiles_left or template.max_tiles,
            )
        )

    def _listen(self, timeout: float | None) -> None:
        while self._is_asking and (reply := self._planner.answer(timeout)) is not None:
            self._is_asking = isinstance(reply, Remark | Progress)
            if self._number is None:
                self._take_over(reply)
            else:
                self._take_in(self._number, reply)

    def _take_over(self, reply: Reply) -> None:
        if isinstance(reply, Failed):
            raise RunError(reply.message)
        assert isinstance(reply, Found)
        if (slide := reply.slide) is None:
            self._relieves = False
            return
        number = self._queue.next_number()
        path = str(original_of(slide.path))
        self._emit(ev.SlideTaken(t=self._clock.now(), slide=number, path=path, id=slide.id))
        self._ask(number, slide)

    def _take_in(self, number: int, reply: Reply) -> None:
        now = self._clock.now()
        match reply:
            case Remark():
                self._emit(ev.Notice(t=now, message=reply.message))
            case Progress():
                self._emit(ev.OverviewProgress(t=now, slide=number, fraction=reply.fraction))
            case Passed():
                self._emit(ev.SlideSkipped(t=now, slide=number, to_peer=reply.to_peer))
            case Failed():
                self._failures.append(reply)
                self._emit(ev.SlideFailed(t=now, slide=number, message=reply.message))
            case PreparedSlide() if reply.facts.tiles:
                self._ready = reply
            case PreparedSlide():
                self.open(reply)
                if self.on_empty:
                    self.on_empty(reply)

    def open(self, slide: PreparedSlide) -> None:
        """Announce a slide, as it is to be read."""
        if self.repeats and slide.facts.tiles:
            self._repeats.append(slide)
        now = self._clock.now()
        self._emit(ev.SlideOpened(t=now, slide=slide.number, facts=slide.facts, map=slide.map))
        for message in slide.notices:
            self._emit(ev.Notice(t=now, message=message))
        if slide.facts.reader == "openslide":
            amplification = (
                "estimated from the block grid and the cache size, as OpenSlide counts no decodes"
                if slide.facts.block
                else "this format does not give its block size"
            )
            self._emit(ev.Limit(t=now, subject="read amplification", reason=amplification))
            reason = "OpenSlide does not tell storage and decoding apart"
            self._emit(ev.Limit(t=now, subject="storage wait", reason=reason))
