"""From py-spy's timed trace of a process to where the user's own code was at each moment."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PurePath

from wsiprof.events.command import CallStack, CommandStacks, Place
from wsiprof.probes.py_spy_traces import Moment, is_whole, timed_stacks

_MAX_PLACES = 12
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
# Python's own library, code with no file, and the scripts that pip writes to start a package.
_NOBODYS = re.compile(r"/lib(?:64)?/python3[\d.t]*/|^<(?!string>|stdin>)|/bin/[^/.]+$")
WAITS = re.compile(
    r"/(threading|queue|selectors|socket)\.py$|/(concurrent/futures|multiprocessing)/"
)
_PLAINLY = {"_call_impl (": "a torch module", "(data/dataloader.py)": "a DataLoader"}
_OURS = str(Path(__file__).parents[1] / "hooks")


def parse_trace(
    text: str, end: int, pid: int, loop_thread: int | None, last_seen: Mapping[int, int]
) -> CommandStacks | None:
    """The trace ended at `end`. It does not show a thread's end, so `last_seen` has those."""
    return own_stacks(timed_stacks(text, end), end, pid, loop_thread, last_seen)


def own_stacks(
    moments: Iterable[Moment],
    end: int,
    pid: int,
    loop_thread: int | None,
    last_seen: Mapping[int, int],
) -> CommandStacks | None:
    numbers: dict[CallStack, int] = {}
    spans: list[tuple[int, int, int]] = []
    for start, stop, threads in moments:
        alive = {n: frames for n, frames in threads.items() if last_seen.get(n, end) >= start}
        if stack := _at_work(alive, loop_thread if loop_thread in alive else pid):
            number = numbers.setdefault(stack, len(numbers))
            if spans and spans[-1][1:] == (start, number):
                start = spans.pop()[0]
            spans.append((start, stop, number))
    return CommandStacks(t=end, stacks=[*numbers], spans=spans) if spans else None


def _at_work(threads: Mapping[int, Sequence[Place]], first: int) -> CallStack | None:
    """The `first` thread's stack, or that of a thread which it is waiting for."""
    frames = threads.get(first, [])
    if not frames or WAITS.search(frames[-1][1]):
        working = (each for each in threads.values() if not WAITS.search(each[-1][1]))
        frames = next((each for each in working if any(is_own(p[1]) for p in each)), frames)
    return _own_part([place for place in frames if not place[1].startswith(_OURS)])


@lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    return not (_INSTALLED.search(file) or _NOBODYS.search(file) or file.startswith(_OURS))


def _own_part(frames: Sequence[Place]) -> CallStack | None:
    if not is_whole(frames):
        return None
    own = [n for n, (_, file, _) in enumerate(frames) if is_own(file)]
    if not own:  # The pipeline is an installed package, and it is the outermost one.
        packages = [
            match and match[0] for _, file, _ in frames for match in [_INSTALLED.search(file)]
        ]
        first = next(filter(None, packages), "")
        own = [n for n, package in enumerate(packages) if package == first]
    if not own:
        return None
    inner = frames[own[-1] + 1 :]
    called = next((p for p in inner if p[1][:1] != "<" and "/tqdm/" not in p[1]), None)
    calls = called and f"{called[0]} ({PurePath(*PurePath(called[1]).parts[-2:])})"
    calls = calls and next((words for sign, words in _PLAINLY.items() if sign in calls), calls)
    return CallStack(tuple(frames[n] for n in own[-_MAX_PLACES:]), calls)
