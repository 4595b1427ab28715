"""A watched command's wall time, in parts that add up to it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from wsiprof.analysis.metrics.functions import Function, hottest_functions
from wsiprof.analysis.metrics.spans import spread
from wsiprof.analysis.timeline.command import CommandLog
from wsiprof.analysis.timeline.series import Floats, sum_of_known
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events.command import CallStack, PartName, PartTotal
from wsiprof.units import SECOND

_ORDER = get_args(PartName)
# Where the spans of several processes overlap, the later of these wins.
_LAYERS: tuple[PartName, ...] = ("exit", "model_load", "imports", "loop")
_WORDS = {
    "model_load": "model load",
    "before": "before any loop",
    "between": "between loops",
    "after": "after the loop",
}
_Key = tuple[PartName, int]


@dataclass(frozen=True)
class JobPart:
    """`functions` is None where no stack was sampled.

    A loop has its number, its model and its tiles. The report's figures are of the `main` one.
    """

    name: PartName
    seconds: float
    functions: list[Function] | None
    loop: int | None = None
    model: str | None = None
    tiles: int | None = None
    main: bool = False

    @property
    def label(self) -> str:
        if self.name != "loop":
            return _WORDS.get(self.name, self.name)
        return "loop" if self.main else f"{self.model or 'other'} loop"

    @property
    def grows(self) -> bool:
        """Whether more slides would make it longer."""
        return self.name not in ("imports", "model_load", "exit")


def job_parts(timeline: Timeline, at: int, main: int) -> list[JobPart] | None:
    """Up to `at`, with `main` as the main loop. None where they were not recorded or are lost."""
    log = timeline.command
    if log.start is None or (log.totals and at < log.totals.t):
        return None
    tiles = {
        loop: sum_of_known(lane.tiles_until(at) for lane in lanes.values())
        for loop, lanes in timeline.loops.items()
    }
    parts = []
    for total in part_totals(log, at):
        seconds = total.ns / SECOND
        # A Python that is ending cannot be sampled, and its last stack would seem to linger.
        functions = None if total.name == "exit" else hottest_functions(total.stacks, seconds)
        if total.name != "loop":
            parts.append(JobPart(total.name, seconds, functions))
            continue
        engines = (lane.engine for lane in timeline.loops.get(total.loop, {}).values())
        model = next((engine.model for engine in engines if engine and engine.has_model), None)
        about = total.loop, model, tiles.get(total.loop), total.loop == main
        parts.append(JobPart("loop", seconds, functions, *about))
    return parts


def part_totals(log: CommandLog, until: int) -> list[PartTotal]:
    earlier = log.totals.parts if log.totals else []
    start = log.totals.t if log.totals else log.start or 0
    end = max(start, min(until, log.end or until))
    edges, labels = _label(log, start, end, any(part.name == "loop" for part in earlier))
    spent: Counter[_Key] = Counter()
    seen: dict[_Key, Counter[CallStack]] = defaultdict(Counter)
    goes_on = any(name == "loop" and mask.any() for (name, _), mask in labels.items())
    for part in earlier:
        key: _Key = ("between" if goes_on and part.name == "after" else part.name, part.loop)
        spent[key] += part.ns
        seen[key].update(dict(part.stacks))
    stacks, numbers, bounds = _samples(log)
    for key, mask in labels.items():
        starts, ends = edges[:-1][mask], edges[1:][mask]
        spent[key] += int((ends - starts).sum())
        if len(starts) and stacks:
            inside = spread(starts, ends, ends - starts, bounds)[::2]
            sums = np.bincount(numbers, inside).tolist()
            seen[key].update({stacks[n]: round(ns) for n, ns in enumerate(sums) if ns >= 1})
    return [
        PartTotal(name=key[0], loop=key[1], ns=spent[key], stacks=seen[key].most_common())
        for key in sorted(+spent, key=lambda key: (_ORDER.index(key[0]), key[1]))
    ]


def _label(
    log: CommandLog, start: int, end: int, looped: bool
) -> tuple[Floats, dict[_Key, NDArray[np.bool_]]]:
    """Edges from `start` to `end`, and for each part which of the spans between them are its."""
    spans: dict[_Key, list[tuple[int, int]]] = defaultdict(list)
    for part in log.parts_until(end):
        if part.name in _LAYERS and part.start < end and part.t > start:
            spans[part.name, part.loop if part.name == "loop" else 0].append((part.start, part.t))
    bounds = {key: np.clip(pairs, start, end).T for key, pairs in spans.items()}
    edges = np.unique(np.concatenate([[start, end], *(each.ravel() for each in bounds.values())]))
    left, labels = np.ones(len(edges) - 1, bool), {}
    main = log.main_loop
    for key in sorted(bounds, key=lambda key: (-_LAYERS.index(key[0]), key[1] != main)):
        begun, over = (np.sort(times).searchsorted(edges[:-1], "right") for times in bounds[key])
        labels[key] = left & (begun > over)
        left &= ~labels[key]
    loops = np.zeros(len(left), int) + sum(m for (name, _), m in labels.items() if name == "loop")
    has_begun, is_over = (loops.cumsum() > 0) | looped, loops.cumsum() == loops.sum()
    labels["before", 0] = left & ~has_begun
    labels["between", 0] = left & has_begun & ~is_over
    labels["after", 0] = left & has_begun & is_over
    return edges.astype(np.float64), labels


def _samples(log: CommandLog) -> tuple[list[CallStack], list[int], Floats]:
    """The stacks, the number of each sample's, and the samples' starts and ends in turn."""
    known: dict[CallStack, int] = {}
    numbers, bounds = [], []
    for event in log.stacks:
        own = dict(enumerate(known.setdefault(stack, len(known)) for stack in event.stacks))
        for start, end, number in event.spans:
            if number in own:
                numbers.append(own[number])
                bounds += [start, end]
    return list(known), numbers, np.maximum.accumulate(np.array(bounds, np.float64))
