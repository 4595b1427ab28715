"""A lane's workers: their jobs as events, and which job each of the loader's batches came from."""

from collections import Counter, defaultdict, deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from wsiprof import events as ev
from wsiprof.record.script import messages
from wsiprof.record.script.batches import Origin
from wsiprof.record.script.slides import SlidesSeen

_MAX_UNDELIVERED = 256
#: By process. An open is reported with its process's next job, which shows that tiles were read.
Opens = dict[int, deque[messages.Open]]


class WorkerJobs:
    """`emit` marks each event with the lane and the loop."""

    def __init__(
        self, lane: int, loop: int, slides_seen: SlidesSeen, opens: Opens, emit: ev.Emit
    ) -> None:
        self._lane, self._loop = lane, loop
        self._slides_seen = slides_seen
        self._emit = emit
        self._jobs = self._delivered = 0
        self._loader_pids: list[int] = []
        self._others: list[tuple[tuple[int, int], int]] = []
        self._undelivered: dict[int, deque[Origin]] = defaultdict(
            lambda: deque(maxlen=_MAX_UNDELIVERED)
        )
        self._opens = opens
        self._libraries: set[str] = set()
        self.latest = Origin()
        self.first_loose: Origin | None = None
        self._loose_counts: Counter[int] = Counter()

    @property
    def count(self) -> int:
        return len(self._loader_pids) or len(self._others)

    def start_loader(self, loader: messages.Loader) -> None:
        self._loader_pids, self._delivered = loader.workers, 0
        self._undelivered.clear()
        self._emit(ev.WorkersStarted(t=loader.t, pids=loader.workers))

    def add(self, job: messages.Job) -> None:
        for event in self._slides_seen.note_reads(self._lane, self._loop, job):
            self._emit(event)
        if job.file and job.file[0] not in self._libraries:
            self._libraries.add(job.file[0])
            self._emit(ev.FileRead(t=job.t, library=job.file[0], path=job.file[1]))
        worker = job.worker or 0
        if job.place == "elsewhere":
            worker = self._number_of(job)
        counts: Counter[int] = Counter()
        for part in job.slides:
            counts[self._slides_seen.number(self._loop, part.path)] += part.count
        if job.first and counts:
            self.latest = Origin(next(iter(counts)), *job.first)
            for opened in self._opens.pop(job.pid, ()):
                times = {"t": opened.t, "start": opened.start}
                self._emit(ev.ReaderOpen(**times, worker=worker, slide=self.latest.slide))
        if job.place != "loader":
            self.first_loose = self.first_loose or self.latest
            if job.place == "loop":  # Other threads may be reading for a later batch.
                self._loose_counts += counts
        elif job.tiles:
            self._undelivered[worker].append(_with_shares(self.latest, counts))
        usage: dict[str, Any] = job.usage
        reads = bool(job.read_ns)
        self._emit(
            ev.WorkerBatch(
                **usage,
                t=job.t,
                worker=worker,
                slide=self.latest.slide,
                job=self._jobs,
                start=job.start,
                tiles=job.tiles or job.reads,
                read_ns=job.read_ns if reads else None,
                read_cpu_ns=job.read_cpu_ns if reads else None,
                transform_ns=(
                    None
                    if job.place == "elsewhere"
                    else max(0, job.t - job.start - job.read_ns - job.open_ns - job.collate_ns)
                ),
                collate_ns=job.collate_ns or None,
                collate_cpu_ns=job.collate_cpu_ns if job.collate_ns else None,
                bytes_read=job.bytes_read,
                pixels_covered=job.pixels_covered,
                pixels_decoded=job.pixels_decoded,
                pixels_if_cached=job.pixels_if_cached,
                gc_ns=job.gc_ns,
                threads=job.threads,
            )
        )
        self._jobs += 1

    def _number_of(self, job: messages.Job) -> int:
        """A reader of the script's own making takes the place of one that has ended."""
        reader = job.pid, job.thread
        known = [each for each, _ in self._others]
        free = (
            number
            for number, (other, end) in enumerate(self._others)
            if end <= job.start and not Path("/proc/{}/task/{}".format(*other)).exists()
        )
        number = known.index(reader) if reader in known else next(free, len(known))
        self._others[number : number + 1] = [(reader, job.t)]
        pids = [pid for (pid, _), _ in self._others]
        if pids != [pid for pid, _ in known] and not self._loader_pids:
            # Or the sampler would take them for strangers.
            self._emit(ev.WorkersStarted(t=job.start, pids=pids))
        return number

    def deliver(self) -> Origin:
        """A DataLoader takes its workers' batches in turn."""
        due = self._undelivered.get(self._delivered % max(1, len(self._loader_pids)))
        self._delivered += 1
        jobs = due or next(filter(None, self._undelivered.values()), None)
        origin = jobs.popleft() if jobs else self.latest
        return replace(origin, ready=sum(map(len, self._undelivered.values())))

    def take_loose(self) -> Origin:
        origin, self.first_loose = self.first_loose or self.latest, None
        counts, self._loose_counts = self._loose_counts, Counter()
        return _with_shares(origin, counts)


def _with_shares(origin: Origin, reads: Counter[int]) -> Origin:
    others = (
        (slide, n / reads.total()) for slide, n in reads.items() if n and slide != origin.slide
    )
    return replace(origin, others=tuple(others))
