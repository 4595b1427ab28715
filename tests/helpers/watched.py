"""A watched command on a made-up clock: what its hooks would send, through the real translator."""

from pathlib import Path

import msgspec

from wsiprof import events as ev
from wsiprof.analysis.report.summary import summarise
from wsiprof.events.command import CallStack
from wsiprof.record.script import messages as m
from wsiprof.record.script.translator import Translator
from wsiprof.units import MS, SECOND

from scripted import GPU, Script, describe_run

BATCH = 64
THREAD = (1, "MainThread")
H100 = msgspec.structs.replace(GPU, name="NVIDIA H100 80GB HBM3")


class Watched(Script):
    """Each call moves the clock on. Times are in ms for a batch, or in seconds."""

    def __init__(self, cores=16, taken=0):
        self.run = msgspec.structs.replace(describe_run(), watched=True, slide_paths=[])
        self.run.settings["command"] = ["python", "job.py"]
        self.on(usable_cores=cores, host_cores=cores)
        self.events = [ev.CommandPart(t=0, start=0, name="whole")]
        self.t = self._sampled = self._serial = 0
        self._taken, self._translator = taken, Translator(origin=0, root=1)

    def send(self, *messages):
        self.events += self._translator.translate(list(messages), self.t)

    def until(self, time):
        while (sample := self._sampled + 200 * MS) <= time:
            self.t = self._sampled = sample
            self.add(ev.SystemSample, cpu_ns=sample, others_cpu_ns=sample * self._taken).send()
        self.t = max(self.t, round(time))

    def part(self, name, seconds):
        start = self.t
        self.until(start + seconds * SECOND)
        self.send(m.Part(pid=1, start=start, t=self.t, name=name))
        return self

    def work(self, seconds, *functions):
        """In the last of `functions`, each called by the one before it."""
        start = self.t
        self.until(start + seconds * SECOND)
        if functions:
            places = tuple((name, "/lab/job.py", 10 * n) for n, name in enumerate(functions, 1))
            self.add(ev.CommandStacks, stacks=[CallStack(places, None)], spans=[(start, self.t, 0)])
        return self

    def loop(
        self,
        batches=40,
        slide="a",
        model=("Encoder", 10**8),
        workers=4,
        forward=50,
        after=0,
        written=0,
        gc=0,
        gpu=None,
        read_size=256,
        **job,
    ):
        """A DataLoader over one slide. `job` is for `_job`."""
        began, path = self.t, f"/slides/{slide}.svs"
        options = {"prefetch": 2, "pin_memory": True, "site": read_size, "thread": THREAD}
        pids = list(range(100, 100 + workers))
        self.send(_slide(path), m.Loader(pid=1, start=began, t=began, workers=pids, **options))
        taken = []
        free = [began] * workers
        for index in range(batches):
            worker, asked = index % workers, self.t
            self._wait(index and gc, index and written)
            start = max(free[worker], taken[index - 2 * workers] if index >= 2 * workers else 0)
            reads, done = _job(pids[worker], worker, start, path, read_size, **job)
            free[worker] = done.t
            self.until(done.t)
            taken.append(self.t)
            self._serial += 1
            batch = {"serial": self._serial, "tiles": BATCH}
            self.send(reads, done, m.Waited(pid=1, start=asked, t=self.t, **batch))
            if not index:
                self.send(_model(self.t, *model, gpu))
            self.until((start := self.t) + forward * MS)
            given = {"model": model[1], "images": BATCH, "fed": True, "launched": start}
            self.send(m.Pass(pid=1, start=start, t=self.t, **batch, **given))
            self.until(self.t + (after + gc) * MS)
        self._wait(gc, written)
        self.send(m.LoaderEnded(pid=1, t=self.t))
        return self

    def _wait(self, gc, written):
        self.send(m.Wait(pid=1, t=self.t, in_flight=0, gc_ns=gc * MS, written_bytes=written))

    def end(self, exit_seconds=0.5):
        self.send(m.Exiting(pid=1, t=self.t))
        self.t += round(exit_seconds * SECOND)
        self.events += self._translator.finish(self.t, succeeded=True)
        return self.add(ev.CommandPart, start=0, name="whole").add(ev.End, status="complete")

    def summary(self):
        return summarise(self.timeline())

    def saved(self, name):
        return self.save(Path(name))


def _slide(path):
    size = {"width": 40960, "height": 30720, "slide_mpp": 0.5, "downsample": 1.0}
    reading = {"level": 0, "read_size": 256, "cache_bytes": 32 << 20, "block": (240, 240)}
    return m.Slide(pid=1, path=path, library="openslide", vendor="aperio", **size, **reading)


def _model(time, name, parameters, gpu):
    known = {"name": name, "parameters": parameters, "number": parameters, "twin": 0, "fed": True}
    running = {"device": "cuda:0" if gpu else "cpu", "precision": "fp32", "threads": 1, "gpu": gpu}
    kind = {"dense_share": 0.99, "tf32": False, "libraries": {}, "thread": THREAD}
    return m.Model(pid=1, t=time, **known, **running, **kind)


def _job(
    pid,
    worker,
    start,
    path,
    size,
    read=40,
    transform=20,
    collate=1,
    threads=1,
    queued=0,
    cached=None,
):
    cpu, place = (read + transform + collate) * MS, {"pid": pid, "thread": 0}
    reads = m.Reads(**place, path=path, level=0, size=size, count=BATCH, cells=[0], costs_us=[9])
    return reads, m.Job(
        **place,
        start=start,
        t=start + cpu,
        place="loader",
        worker=worker,
        tiles=BATCH,
        usage={"cpu_ns": cpu, "run_queue_ns": queued * MS},
        bytes_read=1 << 20,
        reads=BATCH,
        read_ns=read * MS,
        read_cpu_ns=read * MS,
        collate_ns=collate * MS,
        collate_cpu_ns=collate * MS,
        pixels_covered=BATCH * size**2,
        pixels_decoded=BATCH * size**2,
        pixels_if_cached=cached and cached * BATCH * size**2,
        first=(0, 0),
        threads=threads,
    )
