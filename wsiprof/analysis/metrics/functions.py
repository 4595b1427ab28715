"""The few functions of the user's own that explain a part of a command's time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from wsiprof.events.command import CallStack, Place

# Time goes to the innermost function that has this share of the part. Without that, a function
# that calls many small ones would vanish behind them.
_NOTABLE = 0.15
_LEAST_LISTED = 0.03
_MOST_LISTED = 5
_Path = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Function:
    """`seconds` include what it calls, and `line` is where it spent most of them.

    `callers` are innermost first. `calls` is a library function that took most of its time.
    """

    function: str
    file: str
    line: int
    seconds: float
    callers: list[str]
    calls: str | None

    @property
    def place(self) -> str:
        return _describe((self.function, self.file, self.line))

    def in_words(self, callers_named: int = 1) -> str:
        # The line from which a script's top level calls a function adds little.
        callers = [
            each for each in self.callers[:callers_named] if not each.startswith("<module> ")
        ]
        text = self.place + (f", called from {' < '.join(callers)}" if callers else "")
        return text + (f", mostly in {self.calls}" if self.calls else "")


def _describe(place: Place) -> str:
    return f"{place[0].rpartition('<locals>.')[2]} ({place[1].rpartition('/')[2]}:{place[2]})"


def hottest_functions(
    stacks: Sequence[tuple[CallStack, int]], seconds: float
) -> list[Function] | None:
    """`stacks` has the time in which each was seen, during a part that took `seconds`."""
    stacks = [(stack, ns) for stack, ns in stacks if stack.places and ns > 0]
    if not (sampled := sum(ns for _, ns in stacks)):
        return None
    under: Counter[_Path] = Counter()
    for stack, ns in stacks:
        under.update(dict.fromkeys(_paths(stack), ns))
    at_line: Counter[tuple[_Path, int]] = Counter()
    placed = []
    for stack, ns in stacks:
        paths = _paths(stack)
        path = next((p for p in reversed(paths) if under[p] >= _NOTABLE * sampled), paths[0])
        placed.append((path, line := stack.places[len(path) - 1][2], stack, ns))
        at_line[path, line] += ns
    groups: dict[tuple[_Path, int | None], list[tuple[CallStack, int]]] = defaultdict(list)
    for path, line, stack, ns in placed:
        # A script with no functions of its own is told apart by its lines.
        apart = path[-1][0] in ("<module>", "main") and at_line[path, line] >= _NOTABLE * sampled
        groups[path, line if apart else None].append((stack, ns))
    found = [_function(len(path), each, seconds / sampled) for (path, _), each in groups.items()]
    found.sort(key=lambda function: -function.seconds)
    return [each for each in found[:_MOST_LISTED] if each.seconds >= _LEAST_LISTED * seconds]


def _paths(stack: CallStack) -> list[_Path]:
    functions = tuple(place[:2] for place in stack.places)
    return [functions[: depth + 1] for depth in range(len(functions))]


def _function(depth: int, stacks: list[tuple[CallStack, int]], scale: float) -> Function:
    chains: Counter[tuple[Place, ...]] = Counter()
    calls: Counter[str | None] = Counter()
    for stack, ns in stacks:
        chains[stack.places[:depth]] += ns
        calls[stack.calls if len(stack.places) == depth else None] += ns
    *callers, place = chains.most_common(1)[0][0]
    called, ns = calls.most_common(1)[0]
    callers_text = [*map(_describe, reversed(callers))]
    mostly = called if 2 * ns > calls.total() else None
    return Function(*place, calls.total() * scale, callers_text, mostly)
