"""From py-spy's timed trace of a process to where the user's own code was at each moment."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path, PurePath

import msgspec

from wsiprof.events.command import CallStack, CommandStacks, Place

_MAX_PLACES = 12
_THREAD = re.compile(r"thread \((\d+)\)")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
# Python's own library, code with no file, and the scripts that pip writes to start a package.
_NOBODYS = re.compile(r"/lib(?:64)?/python3[\d.t]*/|^<(?!string>|stdin>)|/bin/[^/.]+$")
_WAITS = re.compile(r"/(threading|queue|selectors)\.py$|/(concurrent/futures|multiprocessing)/")
_PLAINLY = {"_call_impl (": "a torch module", "(data/dataloader.py)": "a DataLoader"}
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")
_OURS = str(Path(__file__).parents[1] / "hooks")


class _Source(msgspec.Struct):
    filename: str
    line: int


class _Change(msgspec.Struct):
    """A frame begins or ends, `ts` microseconds into the trace."""

    name: str
    ph: str
    tid: int
    ts: int
    args: _Source


def parse_trace(
    text: str, end: int, pid: int, loop_thread: int | None, last_seen: Mapping[int, int]
) -> CommandStacks | None:
    """The trace ended at `end`. It does not show a thread's end, so `last_seen` has those."""
    try:
        changes = msgspec.json.decode(text, type=list[_Change])
    except msgspec.DecodeError:
        return None
    numbers: dict[CallStack, int] = {}
    spans: list[tuple[int, int, int]] = []
    for start, stop, threads in _moments(changes, end):
        alive = {n: frames for n, frames in threads.items() if last_seen.get(n, end) >= start}
        if stack := _at_work(alive, loop_thread if loop_thread in alive else pid):
            number = numbers.setdefault(stack, len(numbers))
            if spans and spans[-1][1:] == (start, number):
                start = spans.pop()[0]
            spans.append((start, stop, number))
    return CommandStacks(t=end, stacks=[*numbers], spans=spans) if spans else None


def _moments(changes: list[_Change], end: int) -> Iterator[tuple[int, int, dict[int, list[Place]]]]:
    """Each span in which no stack changed, with the stacks by thread."""
    stacks: dict[int, list[Place]] = defaultdict(list)
    origin = end - 1000 * changes[-1].ts if changes else 0
    for change, following in pairwise(changes):
        if change.ph == "B":
            stacks[change.tid].append((change.name, change.args.filename, change.args.line))
        else:
            del stacks[change.tid][-1:]
        if following.ts > change.ts:
            named = ((_THREAD.match(each[0][0]), each[1:]) for each in stacks.values() if each)
            threads = {int(match[1]): frames for match, frames in named if match and frames}
            yield origin + 1000 * change.ts, origin + 1000 * following.ts, threads


def _at_work(threads: Mapping[int, list[Place]], first: int) -> CallStack | None:
    """The `first` thread's stack, or that of a thread which it is waiting for."""
    frames = threads.get(first, [])
    if not frames or _WAITS.search(frames[-1][1]):
        working = (each for each in threads.values() if not _WAITS.search(each[-1][1]))
        frames = next((each for each in working if any(_is_own(p[1]) for p in each)), frames)
    return _own_part([place for place in frames if not place[1].startswith(_OURS)])


@lru_cache(maxsize=4096)
def _is_own(file: str) -> bool:
    return not (_INSTALLED.search(file) or _NOBODYS.search(file) or file.startswith(_OURS))


def _own_part(frames: Sequence[Place]) -> CallStack | None:
    # A stack that changed while it was read may have lost its outer frames.
    if not frames or not frames[0][0].endswith(_OUTERMOST):
        return None
    own = [n for n, (_, file, _) in enumerate(frames) if _is_own(file)]
    if not own:  # The pipeline is an installed package, and it is the outermost one.
        packages = [
            match and match[0] for _, file, _ in frames for match in [_INSTALLED.search(file)]
        ]
        first = next(filter(None, packages), "")
        own = [n for n, package in enumerate(packages) if package == first]
    if not own:
        return None
    called = next((place for place in frames[own[-1] + 1 :] if place[1][:1] != "<"), None)
    calls = called and f"{called[0]} ({PurePath(*PurePath(called[1]).parts[-2:])})"
    calls = calls and next((words for sign, words in _PLAINLY.items() if sign in calls), calls)
    return CallStack(tuple(frames[n] for n in own[-_MAX_PLACES:]), calls)
