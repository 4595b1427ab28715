"""A lane's workers: their jobs as events, and which job each of the loader's batches came from."""

from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from wsiprof import events as ev
from wsiprof.record.script import messages
from wsiprof.record.script.batches import Origin
from wsiprof.record.script.slides import SlidesSeen

_MAX_UNDELIVERED = 256


class WorkerJobs:
    def __init__(self, lane: int, slides_seen: SlidesSeen, emit: ev.Emit) -> None:
        self._lane = lane
        self._slides_seen = slides_seen
        self._emit = emit
        self._jobs = self._delivered = 0
        self._loader_pids: list[int] = []
        self._others: list[tuple[tuple[int, int], int]] = []
        self._undelivered: dict[int, deque[Origin]] = defaultdict(
            lambda: deque(maxlen=_MAX_UNDELIVERED)
        )
        self._opens: dict[int, deque[messages.Open]] = defaultdict(lambda: deque(maxlen=1024))
        self.latest = Origin()
        self.first_loose: Origin | None = None

    @property
    def count(self) -> int:
        return len(self._loader_pids) or len(self._others)

    def start_loader(self, loader: messages.Loader) -> None:
        self._loader_pids, self._delivered = loader.workers, 0
        self._undelivered.clear()
        self._emit(ev.WorkersStarted(t=loader.t, lane=self._lane, pids=loader.workers))

    def note_open(self, opened: messages.Open) -> None:
        """It is reported with its process's next job, which shows that tiles were read."""
        self._opens[opened.pid].append(opened)

    def add(self, job: messages.Job) -> None:
        for event in self._slides_seen.note_reads(self._lane, job):
            self._emit(event)
        worker = job.worker or 0
        if job.place == "elsewhere":
            worker = self._number_of(job)
        if job.first:
            self.latest = Origin(self._slides_seen.number(job.first[0]), *job.first[2:])
            for opened in self._opens.pop(job.pid, ()):
                times = {"t": opened.t, "start": opened.start}
                self._emit(
                    ev.ReaderOpen(**times, lane=self._lane, worker=worker, slide=self.latest.slide)
                )
        if job.place != "loader":
            self.first_loose = self.first_loose or self.latest
        elif job.tiles:
            self._undelivered[worker].append(self.latest)
        usage: dict[str, Any] = job.usage
        reads = bool(job.read_ns)
        self._emit(
            ev.WorkerBatch(
                **usage,
                t=job.t,
                lane=self._lane,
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
            self._emit(ev.WorkersStarted(t=job.start, lane=self._lane, pids=pids))
        return number

    def deliver(self) -> Origin:
        """A DataLoader takes its workers' batches in turn."""
        due = self._undelivered.get(self._delivered % max(1, len(self._loader_pids)))
        self._delivered += 1
        jobs = due or next(filter(None, self._undelivered.values()), None)
        origin = jobs.popleft() if jobs else self.latest
        return Origin(origin.slide, origin.x, origin.y, sum(map(len, self._undelivered.values())))

    def take_loose(self) -> Origin:
        origin, self.first_loose = self.first_loose or self.latest, None
        return origin
