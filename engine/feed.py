"""The run's slides in order, each prepared while the one before it is being read."""

from collections import deque
from dataclasses import replace
from typing import Protocol

from wsiprof.engine.prepare import PreparedSlide, SlideRequest
from wsiprof.errors import InputError
from wsiprof.events import Emit, Limit, Notice, RunClock, SlideFailed, SlideOpened


class Plans(Protocol):
    def ask(self, request: SlideRequest) -> None: ...

    def answer(self, timeout: float | None) -> PreparedSlide | str | None: ...


class SlideFeed:
    """`template` is the request for every slide, but for its number, path and tile allowance."""

    def __init__(
        self,
        paths: list[str],
        template: SlideRequest,
        planner: Plans,
        clock: RunClock,
        emit: Emit,
    ) -> None:
        self._paths = paths
        self._template = template
        self._planner = planner
        self._clock = clock
        self._emit = emit
        self._next = 0
        self._asked = False
        self._tiles_left = template.max_tiles
        self._repeats: deque[PreparedSlide] = deque()
        self.failures: list[str] = []

    @property
    def more_to_prepare(self) -> bool:
        return self._next < len(self._paths) and self._tiles_left != 0

    @property
    def repeats(self) -> bool:
        return self._template.settings.loop

    @property
    def exhausted(self) -> bool:
        return not self.more_to_prepare and not self._repeats

    def first(self) -> PreparedSlide | None:
        """Wait for the first slide that has tiles. If every slide is bad, the input is."""
        while self.more_to_prepare:
            if slide := self.poll(timeout=None):
                return slide
        if len(self.failures) == len(self._paths):
            others = len(self.failures) - 1
            raise InputError(self.failures[0] + (f" ({others} more failed)" if others else ""))
        return None

    def look_ahead(self) -> None:
        if self.more_to_prepare and not self._asked:
            number, path = self._next, self._paths[self._next]
            self._planner.ask(
                replace(self._template, number=number, path=path, max_tiles=self._tiles_left)
            )
            self._asked = True

    def poll(self, timeout: float | None = 0) -> PreparedSlide | None:
        """The next slide with tiles, if it is ready."""
        if not self.more_to_prepare:
            self._repeats.rotate(-1)
            return self._repeats[-1] if self._repeats else None
        self.look_ahead()
        reply = self._planner.answer(timeout)
        if reply is None:
            return None
        number, self._next, self._asked = self._next, self._next + 1, False
        if isinstance(reply, str):
            self.failures.append(reply)
            self._emit(SlideFailed(t=self._clock.now(), slide=number, message=reply))
            return None
        self._announce(reply)
        if not reply.facts.tiles:
            return None
        self._template = replace(self._template, share=reply.share)
        if self._tiles_left is not None:
            self._tiles_left -= reply.facts.tiles
        if self.repeats:
            self._repeats.append(reply)
        return reply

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
