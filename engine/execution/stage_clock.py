"""Charges every nanosecond of the loop's wall time to at most one stage.

On a GPU the host runs ahead of the device, and a host wait that the device never felt costs
nothing. So time is kept on the device's timeline: a batch owns the span since the previous one
ended, and the gap before its first kernel is charged to whatever was going on meanwhile.
"""

from dataclasses import dataclass, field

from wsiprof.engine.loading.loader import TileBatch
from wsiprof.events import Batch

Span = tuple[int, int]


@dataclass(frozen=True)
class BatchTimes:
    """When a batch passed each point on its device. With no model, only the ends are known.

    `model_ends` divide `forward` among the models that ran, by their numbers. `decoding_ns` is
    the part of it that was lost to decoding on the GPU.
    """

    compute_start: int
    end: int
    forward: Span | None = None
    copy: Span | None = None
    model_ends: dict[int, int] = field(default_factory=dict)
    decoding_ns: int | None = None


class StageClock:
    def __init__(self, start: int, writes: bool) -> None:
        self.end = start
        self._writes = writes
        self._wait_spans: list[Span] = []
        self._write_spans: list[Span] = []

    def note_wait(self, start: int, end: int) -> None:
        self._wait_spans.append((start, end))

    def note_write(self, start: int, end: int) -> None:
        self._write_spans.append((start, end))

    def settle(self, batch: TileBatch, marks: BatchTimes, x: int, y: int) -> Batch:
        start = self.end
        compute_start = max(start, marks.compute_start)
        end = max(compute_start, marks.end)
        gap = (start, compute_start)
        unclaimed = compute_start - start

        def claim(spans: list[Span]) -> int:
            nonlocal unclaimed
            share = min(unclaimed, sum(_overlap(span, gap) for span in spans))
            unclaimed -= share
            return share

        held_up_by_write = claim(self._write_spans)
        ready_wait = claim([marks.copy]) if marks.copy else None
        loader_wait = claim(self._wait_spans)
        preprocess = decoding = forward = write = None
        if marks.forward:
            forward_start, forward_end = (min(end, max(compute_start, t)) for t in marks.forward)
            preprocess, forward = forward_start - compute_start, forward_end - forward_start
            decoding = marks.decoding_ns and min(marks.decoding_ns, forward)
            forward -= decoding or 0
            write = held_up_by_write + end - forward_end if self._writes else None

        self.end = end
        self._wait_spans = [span for span in self._wait_spans if span[1] > end]
        self._write_spans = [span for span in self._write_spans if span[1] > end]
        return Batch(
            t=end,
            slide=batch.slide,
            index=batch.index,
            start=start,
            tiles=len(batch.indices) - len(batch.failed),
            x=x,
            y=y,
            ready=batch.ready_behind,
            loader_wait_ns=loader_wait,
            compute_start=compute_start,
            copy_start=marks.copy[0] if marks.copy else None,
            copy_ns=marks.copy[1] - marks.copy[0] if marks.copy else None,
            ready_wait_ns=ready_wait,
            preprocess_ns=preprocess,
            gpu_decode_ns=decoding,
            forward_ns=forward,
            write_ns=write,
        )


def _overlap(a: Span, b: Span) -> int:
    return max(0, min(a[1], b[1]) - max(a[0], b[0]))
