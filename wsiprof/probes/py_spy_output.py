"""What py-spy prints, as events."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec

from wsiprof.events import Event, StackSamples
from wsiprof.events.facts import ThreadStack
from wsiprof.events.samples import number_frames

_MAX_DUMPED_FRAMES = 24
# A sample begins with its process's ancestry, whose command lines may hold anything, newlines too.
_SAMPLE = re.compile(r'";thread \(\w+\)(?:: )?([^;\n]*);(.*) (\d+)$', re.MULTILINE)
_PROCESS = re.compile(r'process (\d+):"')


class Role(NamedTuple):
    """What a process is to the run. With no `worker`, it runs the lane's loop."""

    lane: int
    worker: int | None = None


class Read(NamedTuple):
    """The arguments of a call of `read_region`."""

    x: int
    y: int
    level: int
    width: int
    height: int


class _Local(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    short_filename: str | None
    line: int
    locals: list[_Local] | None = None


class _Thread(msgspec.Struct):
    thread_name: str | None
    active: bool
    owns_gil: bool
    frames: list[_Frame]


def _threads(dump: str) -> list[_Thread]:
    try:
        return msgspec.json.decode(dump, type=list[_Thread])
    except msgspec.DecodeError:
        return []


def parse_read(text: str) -> Read | None:
    """From a dump with locals, if that caught the process reading a region."""
    values = {
        local.name: [*map(int, re.findall(r"-?\d+", local.repr))]
        for thread in _threads(text)
        for frame in thread.frames
        if frame.name.endswith("read_region")
        for local in frame.locals or ()
        if local.repr and "<" not in local.repr  # Or it is an object's address.
    }
    corner = values.get("location") or [*values.get("x", [0]), *values.get("y", [0])]
    numbers = [*corner, *values.get("level", []), *values.get("size", [])]
    return Read(*numbers) if len(numbers) == len(Read._fields) and min(numbers[3:]) > 0 else None


def parse_dump(text: str) -> list[ThreadStack]:
    threads = _threads(text)
    return [
        ThreadStack(
            # py-spy finds names through `threading`, and lists the main thread last.
            name=thread.thread_name or ("MainThread" if thread is threads[-1] else "unnamed"),
            running=thread.active,
            owns_gil=thread.owns_gil,
            frames=[
                f"{frame.name} ({frame.short_filename or frame.filename}:{frame.line})"
                for frame in thread.frames[:_MAX_DUMPED_FRAMES]
            ],
        )
        for thread in reversed(threads)
    ]


def parse_samples(text: str, roles: Mapping[int, Role], start: int, end: int) -> list[Event]:
    counts: dict[tuple[int, Literal["loop", "workers"]], Counter[tuple[str, ...]]]
    counts = defaultdict(Counter)
    position = 0
    for match in _SAMPLE.finditer(text):
        ancestry, position = _PROCESS.findall(text, position, match.start()), match.end()
        if ancestry and (role := roles.get(int(ancestry[-1]))):
            stack = (match[1] or "MainThread", *match[2].split(";"))
            counts[role.lane, "loop" if role.worker is None else "workers"][stack] += int(match[3])
    events: list[Event] = []
    for (lane, name), seen in counts.items():
        frames, stacks = number_frames(seen)
        events.append(
            StackSamples(t=end, lane=lane, start=start, role=name, frames=frames, stacks=stacks)
        )
    return events
