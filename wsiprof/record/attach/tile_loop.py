"""Finds a job's tile loop from its stacks, and says in which of the loop's stages a stack is."""

import re
from collections import Counter, defaultdict
from typing import Literal

from wsiprof.probes.own_frames import is_own
from wsiprof.probes.py_spy_traces import Stack
from wsiprof.record.attach.code import Code, Extent
from wsiprof.record.attach.frames import is_waiting, reader_in, sign_in

Stage = Literal["loader_wait", "preprocess", "forward", "write", "outside", "imports"]
# Of the time in a loader, or in a model. A warm-up or a slide's own model has less.
_LEAST_SHARE = 0.2
_OVER_LOADER = re.compile(r" in .*loader\b", re.IGNORECASE)


class TileLoop:
    """It is the `for` or `while` in which a loader is asked for a batch, or a model is called.

    Where neither is seen, it is one over something that is named as a loader, or one that does
    much reading, itself or through one function.
    """

    def __init__(self, code: Code) -> None:
        self._code = code
        self._seen: dict[str, Counter[Extent]] = defaultdict(Counter)
        self._to_model: dict[Extent, Stack] = {}
        self._extents: list[Extent] = []
        self._only_reads = False

    def learn(self, stacks: Counter[Stack]) -> None:
        """From the time in which each was seen."""
        for seen in self._seen.values():  # A job may move on to another loop.
            for extent in seen:
                seen[extent] //= 2
        callers = []
        for stack, ns in reversed(stacks.most_common()):
            if (sign := sign_in(stack)) and sign.of != "imports":
                if around := self._around(stack[: sign.depth]):
                    self._seen[sign.of][around] += ns
                callers += [stack[: sign.depth]] if sign.of == "model" else []
        if not (self._seen or self._extents):
            self._learn_from_names(stacks)
        if not (self._seen or self._extents):
            self._learn_from_reads(stacks)
        for seen in self._seen.values():
            likely = (each for each, ns in seen.items() if ns > _LEAST_SHARE * seen.total())
            self._extents += [extent for extent in likely if extent not in self._extents]
        for stack in callers:
            for extent, depth in self._holding(stack):
                self._to_model[extent] = stack[depth:]

    def _learn_from_names(self, stacks: Counter[Stack]) -> None:
        """Slow work in the loop may leave the loader and the model out of every sample."""
        for place in {place for stack in stacks for place in stack if is_own(place[1])}:
            if (extent := self._code.loop_around(place)) and extent.lines:
                first_line = self._code.line(("", extent.file, extent.lines[0]))
                if _OVER_LOADER.search(first_line) and extent not in self._extents:
                    self._extents.append(extent)

    def _learn_from_reads(self, stacks: Counter[Stack]) -> None:
        reading: Counter[Extent] = Counter()
        for stack, ns in stacks.items():
            if not sign_in(stack) and reader_in(stack, self._code):
                nearest = [place for place in stack if is_own(place[1])][:-3:-1]
                if extent := next(filter(None, map(self._code.loop_around, nearest)), None):
                    reading[extent] += ns
        self._extents += [e for e, ns in reading.items() if ns > _LEAST_SHARE * stacks.total()]
        self._only_reads = bool(self._extents)

    def _around(self, callers: Stack) -> Extent | None:
        if extent := next(filter(None, map(self._code.loop_around, reversed(callers))), None):
            return extent
        # With no source to read, all of the function must stand for the loop.
        own = next((place for place in reversed(callers) if is_own(place[1])), None)
        return Extent(own[1], None, own[0]) if own and not self._code.line(own) else None

    def _holding(self, stack: Stack) -> list[tuple[Extent, int]]:
        """The loops that it is in, outermost first, each with the depth of its frame."""
        return [
            (e, depth) for depth, place in enumerate(stack) for e in self._extents if e.holds(place)
        ]

    def stage_of(self, stack: Stack) -> Stage:
        if sign := sign_in(stack):
            stages: dict[str, Stage] = {"loader": "loader_wait", "model": "forward"}
            return stages.get(sign.of, "imports")
        if not (loops := self._holding(stack)):
            return "outside"
        if self._only_reads and not self._to_model and reader_in(stack, self._code):
            return "loader_wait"
        if not self._is_before_model(stack, loops):
            return "write"
        is_fetching = reader_in(stack, self._code) or is_waiting(stack)
        return "loader_wait" if is_fetching else "preprocess"

    def _is_before_model(self, stack: Stack, loops: list[tuple[Extent, int]]) -> bool:
        for extent, depth in loops:
            for ours, models in zip(stack[depth:], self._to_model.get(extent, ()), strict=False):
                if ours != models:
                    return ours[:2] != models[:2] or ours[2] < models[2]
        return False
