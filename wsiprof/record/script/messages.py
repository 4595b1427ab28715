"""What the hooks send, and the pipe that it comes through. Times are the monotonic clock's own."""

import fcntl
import marshal
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from wsiprof.events import kind_name
from wsiprof.events.facts import Gpu
from wsiprof.hooks.channel import LENGTH_BYTES
from wsiprof.units import MIB


class Message(msgspec.Struct, kw_only=True, tag_field="kind", tag=kind_name):
    pid: int
    t: int = 0


class Span(Message, kw_only=True):
    start: int


class Hello(Message, kw_only=True):
    parent: int
    rank: int | None


class Loader(Span, kw_only=True):
    workers: list[int]
    prefetch: int
    pin_memory: bool | None


class LoaderEnded(Message, kw_only=True):
    pass


class WorkerDied(Message, kw_only=True):
    worker: int
    exit_code: int


class Wait(Message, kw_only=True):
    """The loop begins to wait for input, with `in_flight` passes not yet reported."""

    in_flight: int


class Waited(Span, kw_only=True):
    """With a `serial`, the wait ended with a loader's batch."""

    serial: int | None = None
    tiles: int | None = None
    nbytes: int = 0
    in_loop: bool = True


class Model(Message, kw_only=True):
    name: str
    weighted: bool
    fed: bool
    device: str
    precision: str | None
    tile_size: int | None
    threads: int
    gpu: Gpu | None
    libraries: dict[str, str]


class Pass(Span, kw_only=True):
    """`tiles` are those that no earlier pass took. Unless it was `fed`, it may be a warm-up."""

    tiles: int
    serial: int | None
    fed: bool
    named: bool = False


class Job(Span, kw_only=True):
    """`first` is the first read's path, level, x and y."""

    place: Literal["loader", "loop", "elsewhere"]
    worker: int | None
    thread: int = 0
    tiles: int | None
    usage: dict[str, int | None]
    bytes_read: int | None
    reads: int = 0
    read_ns: int
    open_ns: int = 0
    read_cpu_ns: int
    collate_ns: int = 0
    collate_cpu_ns: int = 0
    pixels_covered: int
    pixels_decoded: int | None
    pixels_if_cached: int | None = None
    first: tuple[str, int, int, int] | None
    cells: list[int]


class Open(Span, kw_only=True):
    path: str


class Slide(Message, kw_only=True):
    path: str
    library: Literal["blocks", "openslide", "tiffslide", "cucim"]
    level: int
    read_size: int
    cache_bytes: int | None
    vendor: str
    width: int
    height: int
    slide_mpp: float | None
    downsample: float
    block: tuple[int, int] | None


class Stage(Span, kw_only=True):
    name: str


class Gil(Message, kw_only=True):
    wait_ns: int
    holder: str | None


class HookFailed(Message, kw_only=True):
    subject: str
    reason: str


class Dropped(Message, kw_only=True):
    count: int


_AnyMessage = (
    Hello
    | Loader
    | LoaderEnded
    | WorkerDied
    | Wait
    | Waited
    | Model
    | Pass
    | Job
    | Open
    | Slide
    | Stage
    | Gil
    | HookFailed
    | Dropped
)


class Mailbox:
    """A named pipe in a folder that only this user can enter."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="wsiprof-")) / "events"
        os.mkfifo(self.path, 0o600)
        self._fd = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        with suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, MIB)

    def read(self) -> list[Message]:
        """One read empties the pipe, and writes are atomic, so no message is ever split."""
        try:
            data = os.read(self._fd, 2 * MIB)
        except BlockingIOError:
            return []
        messages, at = [], 0
        while at < len(data):
            body = at + LENGTH_BYTES
            at = body + int.from_bytes(data[at:body], "little")
            messages.append(msgspec.convert(marshal.loads(data[body:at]), _AnyMessage))
        return messages

    def close(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)
        os.close(self._fd)
