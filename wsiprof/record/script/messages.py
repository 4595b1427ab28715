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


class PythonStarted(Message, kw_only=True):
    pass


class Traceable(Message, kw_only=True):
    pass


class Part(Span, kw_only=True):
    name: Literal["imports", "model_load", "model_reload"]


class Exiting(Message, kw_only=True):
    pass


class Loader(Span, kw_only=True):
    """`site` stands for the chain of calls that started it."""

    site: int
    thread: tuple[int, str]
    workers: list[int]
    prefetch: int
    pin_memory: bool | None


class LoaderEnded(Message, kw_only=True):
    pass


class WorkerDied(Message, kw_only=True):
    worker: int
    exit_code: int


class Wait(Message, kw_only=True):
    """The loop begins to wait for input, with `in_flight` passes not yet reported.

    It is `loose` if it is for no loader, and `in_loop` unless another thread prefetches. The
    amounts are since the wait before.
    """

    in_flight: int
    loose: bool = False
    in_loop: bool = True
    gc_ns: int | None = None
    written_bytes: int | None = None


class Waited(Span, kw_only=True):
    """With a `serial`, the wait ended with a loader's batch. If `queued`, it was for a queue."""

    serial: int | None = None
    tiles: int | None = None
    nbytes: int = 0
    queued: bool = False
    in_loop: bool = True


class Model(Message, kw_only=True):
    """A model begins its first pass, or its first since a loader was started."""

    number: int
    name: str
    parameters: int | None
    twin: int
    fed: bool
    thread: tuple[int, str]
    device: str
    precision: str | None
    libraries: dict[str, str]
    tile_size: int | None = None
    threads: int | None = None
    dense_share: float | None = None
    tf32: bool | None = None
    gpu: Gpu | None = None

    @property
    def weighted(self) -> bool:
        return self.parameters != 0


class Pass(Span, kw_only=True):
    """Of its `images`, `tiles` are those that no earlier pass took.

    Unless it was `fed`, it may be a warm-up. With no `model`, it is a named stage. On a GPU it
    may start some time after it was `launched`.
    """

    model: int | None
    images: int | None
    tiles: int
    serial: int | None
    fed: bool
    launched: int


class Reads(Message, kw_only=True):
    """Reads of one level of a slide, in the job that this thread reports next."""

    thread: int
    path: str
    level: int
    size: int
    count: int
    cells: list[int]
    costs_us: list[int]


class Job(Span, kw_only=True):
    """`first` places its first read of a slide. `file` is a library and a path, for other reads."""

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
    first: tuple[int, int] | None
    file: tuple[str, str | None] | None = None
    gc_ns: int | None = None
    threads: int | None = None
    slides: list[Reads] = []

    @property
    def source(self) -> tuple[object, ...]:
        """What it read and how. Another source may mean another loop, or the next slide."""
        if self.slides:
            return self.slides[0].path, self.slides[0].level, self.slides[0].size
        library, path = self.file or (None, None)
        # Tiles in files of their own have a folder for each slide.
        return library, path and (path.rpartition("/")[0] if library == "Pillow" else path)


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
    jpeg: bool | None = None


class Stage(Span, kw_only=True):
    name: str


class Gil(Message, kw_only=True):
    wait_ns: int
    holder: str | None


class HookFailed(Message, kw_only=True):
    subject: str
    reason: str


class Changed(Message, kw_only=True):
    """With no `value`, the setting was left as it was."""

    setting: str
    value: str | None
    note: str | None
    least_cosine: float | None = None
    for_results: bool = False


class Dropped(Message, kw_only=True):
    count: int


_AnyMessage = (
    Hello
    | PythonStarted
    | Traceable
    | Part
    | Exiting
    | Reads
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
    | Changed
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
