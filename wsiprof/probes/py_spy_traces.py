"""The stacks that `py-spy record` writes for one process. Frames are outermost first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec

from wsiprof.events.command import Place

Stack = tuple[Place, ...]
#: A thread has the kernel's number. Before Python 3.11, py-spy knows only Python's, in hex.
_THREAD = re.compile(r"thread \((\d+|0[xX][0-9a-fA-F]+)\)")
_FRAME = re.compile(r";([^;]+?) \(([^;]*?)(?::(\d+))?\)(?=;|$)")
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")


class Moment(NamedTuple):
    """A span in which no thread's stack changed."""

    start: int
    end: int
    threads: dict[int, Stack]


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


def record_options(form: str, rate: int, seconds: int, idle: bool = True) -> list[str]:
    """`form` is "chrometrace" for `timed_stacks`, and "raw" for `counted_stacks`."""
    options = ["--threads", "--full-filenames", "--format", form, *(["--idle"] if idle else [])]
    return [*options, "--rate", str(rate), "--duration", str(seconds)]


def timed_stacks(text: str, end: int) -> Iterator[Moment]:
    """The trace ended at `end`."""
    try:
        changes = msgspec.json.decode(text, type=list[_Change])
    except msgspec.DecodeError:
        return
    stacks: dict[int, list[Place]] = defaultdict(list)
    origin = end - 1000 * changes[-1].ts if changes else 0
    for change, following in pairwise(changes):
        if change.ph == "B":
            stacks[change.tid].append((change.name, change.args.filename, change.args.line))
        else:
            del stacks[change.tid][-1:]
        if following.ts > change.ts:
            named = ((_THREAD.match(each[0][0]), each[1:]) for each in stacks.values() if each)
            threads = {int(name[1], 0): tuple(frames) for name, frames in named if name and frames}
            yield Moment(origin + 1000 * change.ts, origin + 1000 * following.ts, threads)


def counted_stacks(text: str) -> dict[int, Counter[Stack]]:
    """By thread, how often each whole stack was seen."""
    counts: dict[int, Counter[Stack]] = defaultdict(Counter)
    for line in text.splitlines():
        frames, _, count = line.rpartition(" ")
        stack = tuple((name, file, int(at or 0)) for name, file, at in _FRAME.findall(frames))
        if (thread := _THREAD.match(frames)) and count.isdigit() and is_whole(stack):
            counts[int(thread[1], 0)][stack] += int(count)
    return counts


def is_whole(frames: Sequence[Place]) -> bool:
    """A stack that changed while it was read may have lost its outer frames."""
    return bool(frames) and frames[0][0].endswith(_OUTERMOST)
