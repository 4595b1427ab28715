"""Stack samples as a call tree, and stack dumps as a few lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from wsiprof.analysis.timeline.lane import MAIN_THREAD, Lane
from wsiprof.events import StackDump, StackSamples

_HOTTEST = 10
# Frames that every stack passes through, and that say nothing about the work.
_PLUMBING = (
    *("_run_module_as_main ", "_run_code ", "_call_impl ", "_wrapped_call_impl "),
    *("decorate_context ", "_bootstrap ", "_bootstrap_inner "),
)


@dataclass
class CallTree:
    """`own` counts the samples that ended in this function, and `total` also those below it."""

    total: int = 0
    own: int = 0
    callees: dict[str, "CallTree"] = field(default_factory=lambda: defaultdict(CallTree))


@dataclass(frozen=True)
class StackRow:
    """Shares are of the thread's own samples."""

    depth: int
    frame: str
    total: float
    own: float


def is_plumbing(frame: str) -> bool:
    name = frame.partition(" ")[0].rpartition(".")[2]
    is_hook = name in ("wrapper", "call") and "hooks/" in frame
    return is_hook or f"{name} " in _PLUMBING


def samples_between(lane: Lane, role: str, start: int, end: int) -> list[StackSamples]:
    return [s for s in lane.stack_samples if s.role == role and s.t > start and s.start < end]


def call_tree(lane: Lane, samples: Iterable[StackSamples]) -> CallTree:
    """The root's callees are the threads, beginning with the one that does the work."""
    counts: dict[tuple[str, ...], int] = defaultdict(int)
    for sample in samples:
        frames = dict(enumerate(sample.frames))
        for stack, count in (entry for entry in sample.stacks if entry[1] > 0):
            counts[tuple(frames.get(number, "?") for number in stack)] += count
    root = CallTree()
    for names, count in counts.items():
        node = root
        for frame in (frame for frame in names if not is_plumbing(frame)):
            node = node.callees[frame]
            node.total += count
        node.own += count
    root.callees = dict(sorted(root.callees.items(), key=lambda item: lane.thread_order(item[0])))
    return root


def _threads(root: CallTree) -> list[tuple[str, CallTree]]:
    return list(root.callees.items())


def tree_rows(root: CallTree, least: float) -> list[StackRow]:
    """Each thread at depth 0, then its functions of at least this share. Branches are indented."""
    rows = []
    for name, thread in _threads(root):
        pending = [(name, thread, 0)]
        while pending:
            frame, node, depth = pending.pop()
            rows.append(StackRow(depth, frame, node.total / thread.total, node.own / thread.total))
            shown = [item for item in node.callees.items() if item[1].total >= least * thread.total]
            deeper = depth + (len(shown) > 1 or not depth)
            pending += [(*item, deeper) for item in sorted(shown, key=lambda item: item[1].total)]
    return rows


def _hottest(thread: CallTree) -> list[StackRow]:
    own: Counter[str] = Counter()
    total: Counter[str] = Counter()
    pending = [(item, frozenset[str]()) for item in thread.callees.items()]
    while pending:
        (frame, node), callers = pending.pop()
        own[frame] += node.own
        if frame not in callers:  # Recursion counts once.
            total[frame] += node.total
        pending += [(item, callers | {frame}) for item in node.callees.items()]
    return [
        StackRow(1, frame, total[frame] / thread.total, count / thread.total)
        for frame, count in own.most_common(_HOTTEST)
        if count
    ]


def flat_rows(root: CallTree) -> list[StackRow]:
    """Each thread at depth 0, then the functions in which it was seen most."""
    return [
        row
        for name, thread in _threads(root)
        for row in (StackRow(0, name, 1, 0), *_hottest(thread))
    ]


def hottest(root: CallTree) -> dict[str, float]:
    """The first thread's share of time in each of the functions in which it was seen most."""
    return {row.frame: row.own for _, thread in _threads(root)[:1] for row in _hottest(thread)}


@dataclass(frozen=True)
class DumpedStack:
    """Threads that were in the same place. `frames` are innermost first."""

    who: str
    state: str
    frames: list[str]


def group_dumps(dumps: Iterable[StackDump]) -> list[DumpedStack]:
    places: dict[tuple[bool, str, str, tuple[str, ...]], list[str]] = defaultdict(list)
    for dump in sorted(dumps, key=lambda dump: -1 if dump.worker is None else dump.worker):
        for thread in dump.threads:
            state = "running" if thread.running else "waiting"
            if thread.owns_gil and len(dump.threads) > 1:
                state += ", holds the GIL"
            frames = tuple(frame for frame in thread.frames if not is_plumbing(frame))
            places[dump.worker is None, thread.name, state, frames].append(str(dump.worker))
    stacks = []
    for (is_loop, thread_name, state, frames), numbers in places.items():
        noun = "workers" if len(numbers) > 1 else "worker"
        who = "loop" if is_loop else f"{noun} {', '.join(numbers)}"
        if thread_name != MAIN_THREAD:
            who += f", thread {thread_name}"
        stacks.append(DumpedStack(who, state, list(frames)))
    return stacks
