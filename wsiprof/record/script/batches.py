"""Cuts a watched loop's time into batches, so that every nanosecond goes to at most one stage.

Time is kept on the model's device, as in the engine: a wait that the GPU never felt costs nothing.
A turn runs from its wait for input, through the model, to the start of the next such wait.
"""

from dataclasses import dataclass

from wsiprof.events import Batch

_MAX_WAITS = 10_000


@dataclass(frozen=True)
class Origin:
    """Where a batch came from. `since` is when its loop was entered, if it is the first.

    `others` are further slides that it has tiles of, each with its share.
    """

    slide: int = 0
    x: int = 0
    y: int = 0
    ready: int = 0
    since: int | None = None
    others: tuple[tuple[int, float], ...] = ()


@dataclass
class _Turn:
    start: int
    end: int
    forward_ns: int | None
    tiles: int
    origin: Origin


class Turns:
    def __init__(self, start: int) -> None:
        self.end = start
        #: When input last arrived.
        self.last_wait = -1
        self._waits: list[tuple[int, int]] = []
        self._waits_seen = False
        self._open: _Turn | None = None
        self._index, self._slide = 0, -1
        self._gc_ns: int | None = None
        self._written: int | None = None

    @property
    def reached(self) -> int:
        """The end of the latest pass or turn."""
        return self._open.end if self._open else self.end

    def note_aside(self, gc_ns: int | None, written: int | None, outside: bool) -> None:
        """These go with the next batch to be settled, unless they came from `outside` the loop."""
        if gc_ns is not None:
            self._gc_ns = (self._gc_ns or 0) + (0 if outside else gc_ns)
        if written is not None:
            self._written = (self._written or 0) + (0 if outside else written)

    def note_wait(self, start: int, end: int, is_input: bool = True) -> None:
        self._waits_seen = True
        if is_input:
            self.last_wait = end
        # Many readers' spans overlap, and merging them keeps the list short.
        while self._waits and start < self._waits[-1][1] and self._waits[-1][0] < end:
            first, last = self._waits.pop()
            start, end = min(start, first), max(end, last)
        self._waits.append((start, end))
        if len(self._waits) > 2 * _MAX_WAITS:  # A loader of no images has no turn to settle them.
            del self._waits[:_MAX_WAITS]

    def add_pass(self, start: int, end: int, tiles: int, origin: Origin) -> list[Batch]:
        """A pass that brings no new tiles belongs to the turn before it."""
        if (turn := self._open) and not tiles and turn.forward_ns is not None:
            turn.forward_ns += max(0, end - max(start, turn.end))
            turn.end = max(turn.end, end)
            return []
        settled = self.settle(start)
        start = max(start, self.end)
        self._open = _Turn(start, max(start, end), max(0, end - start), tiles, origin)
        return settled

    def add_without_model(self, received: int, tiles: int, origin: Origin) -> list[Batch]:
        settled = self.settle(received)
        received = max(received, self.end)
        self._open = _Turn(received, received, None, tiles, origin)
        return settled

    def settle(self, by: int | None = None, waits_now: bool = False) -> list[Batch]:
        """End the open turn at the first wait after it, if one began `by` then."""
        turn, self._open = self._open, None
        if turn is None:
            return []
        begins = [start for start, end in self._waits if end > turn.end and start <= (by or 0)]
        end = max(turn.end, min(begins, default=by if by and waits_now else turn.end))
        since = max(self.end, min(turn.origin.since or 0, turn.start))
        waited = _covered(self._waits, since, turn.start)
        if turn.origin.since is not None or turn.origin.slide != self._slide:
            self._index, self._slide = 0, turn.origin.slide
        ran = turn.forward_ns is not None
        batch = Batch(
            t=end,
            slide=turn.origin.slide,
            index=self._index,
            start=self.end,
            tiles=turn.tiles,
            x=turn.origin.x,
            y=turn.origin.y,
            ready=turn.origin.ready,
            loader_wait_ns=waited if self._waits_seen else None,
            compute_start=turn.start,
            preprocess_ns=turn.end - since - waited - (turn.forward_ns or 0) if ran else None,
            forward_ns=turn.forward_ns,
            write_ns=end - turn.end if ran and self._waits_seen else None,
            gc_ns=self._gc_ns,
            written_bytes=self._written,
        )
        self._gc_ns = self._written = None
        self.end, self._index = end, self._index + 1
        self._waits = [wait for wait in self._waits if wait[1] > end]
        return [batch]


def _covered(spans: list[tuple[int, int]], start: int, end: int) -> int:
    """How much of `start` to `end` lies in the spans, which may overlap."""
    covered = 0
    for first, last in sorted(spans):
        covered += max(0, min(last, end) - max(first, start))
        start = max(start, min(last, end))
    return covered
