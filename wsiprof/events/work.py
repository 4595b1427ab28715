"""What the loop and its workers do, and how long it takes."""

from wsiprof.events.base import Event
from wsiprof.events.facts import KernelTrace


class LoaderStarted(Event, frozen=True, kw_only=True):
    """A DataLoader that was started at `start` gave its first batch."""

    start: int


class LoaderEnded(Event, frozen=True, kw_only=True):
    """A DataLoader had no more batches."""


class StageTimed(Event, frozen=True, kw_only=True):
    """A `wsiprof.stage` of the script's own."""

    name: str
    start: int


class WorkersStarted(Event, frozen=True, kw_only=True):
    """The reader processes, by worker number. They replace any earlier ones."""

    pids: list[int]


class WorkerDied(Event, frozen=True, kw_only=True):
    worker: int
    exit_code: int


class ReaderOpen(Event, frozen=True, kw_only=True):
    worker: int
    slide: int
    start: int


class FileRead(Event, frozen=True, kw_only=True):
    """A watched loop reads through a library that knows files and not slides. `path` is one."""

    library: str
    path: str | None


class WorkerBatch(Event, frozen=True, kw_only=True):
    """One job of one worker: a few blocks or regions, read and cut into tiles.

    `read_ns` is storage plus decoding, which only the blocks reader can tell apart. `tiles` are
    those that this job completes, and `pixels_covered` is their area at the read level.
    `kernel_ns` is part of `cpu_ns`. `disk_bytes` missed the page cache. `reference_ns` is a fixed
    decode, timed after the job. `held_ns` is a wait for buffers between decoding and cutting. That
    is idle time, so `start` is put later by as much.

    In a watched run a job is one batch. `read_cpu_ns` is spent opening and reading, `collate_ns`
    in the loader's collate function, and `transform_ns` is the rest of its time. `gc_ns` is the
    garbage collector's part of those. `threads` of its process wanted a core meanwhile.
    `pixels_if_cached` would be decoded through a 1 GiB cache.

    Under `attach` it is all of a worker's work in a slice of time, with no `tiles`. Only the ratios
    of its pixels then have a meaning.
    """

    worker: int
    slide: int
    job: int
    start: int
    tiles: int | None
    read_ns: int | None
    cpu_ns: int
    pixels_covered: int
    storage_ns: int | None = None
    decode_ns: int | None = None
    run_queue_ns: int | None = None
    bytes_read: int | None = None
    pixels_decoded: int | None = None
    kernel_ns: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    disk_bytes: int | None = None
    reference_ns: int | None = None
    read_cpu_ns: int | None = None
    transform_ns: int | None = None
    collate_ns: int | None = None
    collate_cpu_ns: int | None = None
    pixels_if_cached: int | None = None
    held_ns: int | None = None
    gc_ns: int | None = None
    threads: int | None = None
    merged: int | None = None


class Batch(Event, frozen=True, kw_only=True):
    """One turn of the loop, from the end of the previous batch (`start`) to its own (`t`).

    Loader wait, ready wait, preprocess, GPU decode, forward and write never overlap, and leave a
    remainder. GPU decode is the time by which decoding later batches held this one's model up.
    The copy overlaps earlier batches; the part that delays this one is the ready wait. `ready`
    counts the batches that were waiting behind this one. `x` and `y` place its first tile.
    In a watched loop `gc_ns` is the garbage collector's part of the turn, and `written_bytes` is
    what the loop's thread wrote.
    Where a long run was rolled up, one event has the sums of `merged` batches, and so for jobs.
    Under `attach` it is a slice of time, divided as the samples were, with no tiles and no queue.
    """

    slide: int
    index: int
    start: int
    tiles: int | None
    x: int | None
    y: int | None
    ready: int | None
    loader_wait_ns: int | None
    compute_start: int
    copy_start: int | None = None
    copy_ns: int | None = None
    ready_wait_ns: int | None = None
    preprocess_ns: int | None = None
    gpu_decode_ns: int | None = None
    forward_ns: int | None = None
    write_ns: int | None = None
    gc_ns: int | None = None
    written_bytes: int | None = None
    merged: int | None = None


class Waiting(Event, frozen=True, kw_only=True):
    """The loop has had nothing to do but wait for the loader since `start`."""

    start: int


class Standstill(Event, frozen=True, kw_only=True):
    """A job that is attached to has used no core and no GPU since `start`, or is `over` that."""

    start: int
    over: bool = False


class GilProbe(Event, frozen=True, kw_only=True):
    """The loop let go of the GIL and waited this long to get it back from the thread `holder`."""

    wait_ns: int
    holder: str | None = None


class KernelTraced(Event, frozen=True, kw_only=True):
    trace: KernelTrace
