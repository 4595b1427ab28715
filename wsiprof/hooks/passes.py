"""Timing a pass of the model. On a GPU that takes CUDA events, which are never waited for."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Any

from . import channel

_PATIENCE_AT_EXIT_SECONDS = 2.0
_NS_PER_MS = 1_000_000


class Pass:
    """`stream` is None on a CPU. `facts` go to the recorder with its times."""

    def __init__(self, torch: Any, stream: Any, facts: dict[str, Any]) -> None:
        self.facts = facts
        self.stream = stream
        self.start = self.end = channel.now()
        if stream is not None:
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            self.events[0].record(stream)

    def mark_end(self) -> None:
        """May be called again, as the pass goes on."""
        self.end = channel.now()
        if self.stream is not None:
            self.events[1].record(self.stream)


class PassQueue:
    """Reports passes in order, each once its device has finished it."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._waiting: deque[Pass] = deque()
        # For each device, an event whose time on the host's clock is known.
        self._anchors: dict[Any, tuple[Any, int]] = {}
        os.register_at_fork(after_in_child=self._waiting.clear)

    def add(self, ended: Pass) -> None:
        self._waiting.append(ended)
        self.report()

    def report(self) -> int:
        """Returns how many are still running."""
        while self._waiting:
            try:
                first = self._waiting.popleft()
            except IndexError:  # Another thread took it.
                break
            if first.stream is not None and not self._place_on_host_clock(first):
                self._waiting.appendleft(first)
                break
            channel.send("pass", t=first.end, start=first.start, **first.facts)
        return len(self._waiting)

    def report_at_exit(self) -> None:
        deadline = time.monotonic() + _PATIENCE_AT_EXIT_SECONDS
        while self.report() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _place_on_host_clock(self, timed: Pass) -> bool:
        # Asking about an event would spoil a CUDA graph that is being captured.
        if self._torch.cuda.is_current_stream_capturing() or not timed.events[1].query():
            return False
        anchor, anchor_ns = self._anchors.get(timed.stream.device, (timed.events[0], timed.start))
        start, end = (anchor_ns + round(anchor.elapsed_time(e) * _NS_PER_MS) for e in timed.events)
        # The clocks drift apart. Nothing ran before it was launched, or after it was seen done.
        drift = max(0, timed.start - start, timed.end - end) + min(0, channel.now() - end)
        timed.start, timed.end = start + drift, end + drift
        self._anchors[timed.stream.device] = timed.events[1], timed.end
        return True
