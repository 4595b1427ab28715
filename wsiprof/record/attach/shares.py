"""From a reader's stacks and the kernel's counts, what its time went on.

Stacks say where a thread was, but not whether it was running. The kernel says exactly how long it
wanted a core, but not where.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from wsiprof.record.attach.frames import Work

_WORK: tuple[Work, ...] = ("reading", "transform", "collate")
Shares = dict[Work, float]


@dataclass(frozen=True)
class Mix:
    """Shares of a thread's time: wanting a core, and `blocked`, in each kind of work."""

    running: Shares
    blocked: Shares

    @property
    def busy(self) -> float:
        return sum(self.running.values()) + sum(self.blocked.values())

    def scaled(self, running: float, blocked: float) -> "Mix":
        return Mix(_times(self.running, running), _times(self.blocked, blocked))


def mix_of(
    seen: Counter[Work], seen_running: Counter[Work], wanting: float, works_alone: bool
) -> Mix:
    """`wanting` is the share of time in which the thread wanted a core.

    `seen_running` may be empty. An idle thread that `works_alone`, as a worker does, is asleep.
    """
    wall = _as_shares(seen)
    if works_alone:
        seen_running, seen = (Counter({w: each[w] for w in _WORK}) for each in (seen_running, seen))
    running = _times(_as_shares(seen_running) or _as_shares(seen), wanting)
    # The two sets of samples differ by chance, so what is left over is scaled to the exact total.
    asleep = {work: max(0.0, share - running.get(work, 0)) for work, share in wall.items()}
    blocked = _times(_as_shares(asleep), 1 - wanting)
    return Mix(*({work: each.get(work, 0) for work in _WORK} for each in (running, blocked)))


def _as_shares(amounts: Mapping[Work, float]) -> Shares:
    whole = sum(amounts.values())
    return _times(amounts, 1 / whole) if whole else {}


def _times(amounts: Mapping[Work, float], factor: float) -> Shares:
    return {work: amount * factor for work, amount in amounts.items()}
