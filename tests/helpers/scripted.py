"""Runs of known behaviour, played on a made-up clock and a made-up GPU."""

import io
import zlib
from collections import Counter

import msgspec
import numpy as np
from PIL import Image

from wsiprof import events as ev
from wsiprof.analysis.timeline.timeline import Timeline
from wsiprof.events import codec, facts
from wsiprof.settings import Settings
from wsiprof.store import format
from wsiprof.units import MS, SECOND

BATCH = 64
GPU = facts.Gpu(
    name="Test GPU", uuid="0", memory_bytes=80 << 30, power_limit_w=700, max_sm_clock_mhz=1980
)


def describe_run(name="slide.svs", **settings):
    machine = facts.Machine(
        host="elsewhere",
        system="Linux",
        cpu="Test CPU",
        host_cores=16,
        usable_cores=16,
        cpu_quota=None,
        memory_bytes=1 << 36,
        libraries={},
    )
    return facts.Run(
        id="run",
        started_at="2026-01-01T00:00:00.000+00:00",
        monotonic_origin_ns=0,
        wsiprof_version="0",
        wsiprof_commit=None,
        command=[],
        settings=msgspec.to_builtins(Settings(**settings)),
        slide_paths=[f"/slides/{name}"],
        machine=machine,
    )


def _map(batches):
    thumbnail = io.BytesIO()
    Image.new("RGB", (40, 30), (200, 100, 170)).save(thumbnail, "JPEG")
    grid = zlib.compress((np.arange(1200) * batches // 1200).astype("<i4").tobytes())
    return facts.SlideMap(
        width=40, height=30, thumbnail=thumbnail.getvalue(), batch_grid=grid, job_grid=grid
    )


class Script:
    """Starts up for 3 s. Each call then moves the clock on, sampling every 200 ms as it goes."""

    def __init__(self, name="slide.svs", gpu=True, workers=4, forward_ms=20, planned=1000, **slide):
        self.run = describe_run(name)
        self.events, self.t = [], 0
        self._gpu, self._workers, self._forward_ms = gpu, workers, forward_ms
        self._sampled = self._index = self._slide = 0
        self._steady = False
        self.utilization, self.stopped, self.dead = 0.0, (), ()
        self.gpu_readings = {"sm_clock_mhz": 1485, "clock_events": 4}
        self.rss_bytes = 2 << 30
        # How fast each running total grows, per nanosecond. PSI is a share of time.
        self.rates = {"cpu_ns": 5, "host_memory": 0.001, "cgroup_memory": 0.001}
        self._totals = Counter()
        for phase in ("model_load", "tiling", "warmup"):
            self.idle(0.5)
            self.add(ev.Phase, name=phase)
        described = {
            **dict.fromkeys(["blocks_refusal", "blocks_tile_ns", "openslide_cache_bytes"]),
            **{"id": name, "path": self.run.slide_paths[0], "vendor": "aperio", "synthetic": False},
            **{"file_bytes": 1 << 30, "fingerprint": "f", "coords_sha256": "c", "tiling_ns": MS},
            **{"width": 40960, "height": 30720, "slide_mpp": 0.5, "tile_mpp": 0.5, "level": 0},
            **{"downsample": 1.0, "block": (4096, 4096), "read_size": 224, "supertile": 1},
            **{"tiles": planned * BATCH, "batches": planned, "reader": "blocks", **slide},
        }
        self.add(ev.SlideOpened, slide=0, facts=facts.Slide(**described), map=_map(planned))
        engine = facts.Engine(
            model="resnet50",
            device="cuda:0" if gpu else "cpu",
            batch_size=BATCH,
            workers=workers,
            prefetch=4,
            tile_size=224,
            precision="fp16" if gpu else "fp32",
            weights=facts.Weights(kind="random", sha256="w", parameters=1),
        )
        self.add(ev.EngineReady, engine=engine, gpu=GPU if gpu else None)
        if not gpu:
            self.add(ev.Limit, subject="GPU", reason="the model runs on the CPU")
        self.add(ev.WorkersStarted, pids=list(range(workers)))
        self.idle(1.5)
        rate = BATCH * 1000 / forward_ms
        self.add(ev.Ceiling, tiles_per_second=rate, batch_ns=forward_ms * MS, batches=3)
        self.add(ev.Phase, name="steady")
        self._steady, self._batch_start = True, self.t

    def add(self, kind, **fields):
        self.events.append(kind(t=self.t, **fields))
        return self

    def on(self, **machine):
        described = msgspec.structs.replace(self.run.machine, **machine)
        self.run = msgspec.structs.replace(self.run, machine=described)
        return self

    def idle(self, seconds):
        end = self.t + round(seconds * SECOND)
        while self._sampled + 200 * MS <= end:
            start, self._sampled = self._sampled, self._sampled + 200 * MS
            self.t = self._sampled
            self._totals.update({name: rate * 200 * MS for name, rate in self.rates.items()})
            totals = {name: round(total) for name, total in self._totals.items()}
            us = self.t // 1000
            for scope in ("host", "cgroup"):
                memory = totals.pop(f"{scope}_memory") // 1000
                totals[scope] = ev.Pressure(us // 10, us // 50, memory, memory, us // 4, us // 5)
            self.add(
                ev.SystemSample,
                **totals,
                rss_bytes=self.rss_bytes,
                minor_faults=self.t // MS,
                major_faults=0,
                stopped_pids=self.stopped,
                dead_pids=self.dead,
            )
            if self._gpu:
                self.add(ev.GpuBusy, start=start, fraction=self.utilization)
                readings = {"memory_bytes": 20 << 30, "power_w": 350.0, **self.gpu_readings}
                self.add(
                    ev.GpuSample,
                    utilization=self.utilization,
                    temperature_c=60,
                    **readings,
                )
        self.t = end
        return self

    def next_slide(self, number):
        self._slide, self._index = number, 0
        return self

    def hang(self, seconds):
        """The loop waits, and no batch comes."""
        self.utilization = 0.0
        for _ in range(round(seconds * 5)):
            self.idle(0.2).add(ev.Waiting, start=self._batch_start)
        return self

    def batches(
        self,
        count,
        wait_ms=0,
        utilization=None,
        job_ms=10,
        on_cpu=1.0,
        amplification=1,
        queued=0.0,
        **job,
    ):
        forward, storage = self._forward_ms * MS, job.pop("storage", 0.1)
        for _ in range(count):
            turn = wait_ms + self._forward_ms
            self.utilization = self._forward_ms / turn if utilization is None else utilization
            self.idle(turn / 1000)
            length, covered = round(job_ms * MS), BATCH * 224**2
            self.add(
                ev.WorkerBatch,
                worker=self._index % self._workers,
                slide=self._slide,
                job=self._index,
                start=self.t - length,
                tiles=BATCH,
                read_ns=length * 9 // 10,
                storage_ns=round(length * storage),
                decode_ns=round(length * (0.9 - storage)),
                run_queue_ns=round(length * queued),
                bytes_read=1 << 20,
                **job,
                cpu_ns=round(length * on_cpu),
                pixels_covered=covered,
                pixels_decoded=covered * amplification,
            )
            self.add(
                ev.Batch,
                slide=self._slide,
                index=self._index,
                start=self._batch_start,
                tiles=BATCH,
                x=self._index * 7,
                y=self._index * 3,
                ready=0 if wait_ms else 3,
                loader_wait_ns=self.t - forward - self._batch_start,
                compute_start=self.t - forward,
                preprocess_ns=0,
                forward_ns=forward,
                **({"copy_ns": MS, "ready_wait_ns": 0} if self._gpu else {}),
            )
            self._batch_start, self._index = self.t, self._index + 1
        return self

    def end(self, status="complete", message=None):
        return (
            self.add(ev.Phase, name="finish").idle(0.4).add(ev.End, status=status, message=message)
        )

    def timeline(self):
        timeline = Timeline(self.run)
        for event in self.events:
            timeline.add(event)
        return timeline

    def journal(self):
        head = msgspec.json.encode(format.Head(format.JOURNAL_FORMAT, format.VERSION, self.run))
        return head + b"\n" + b"".join(map(codec.encode, self.events))

    def save(self, path):
        path.write_bytes(self.journal())
        return path


def cohort(waits_ms, first=0, more=0, **slide):
    """Slides of 50 batches, each with its loader wait, or None to fail. `more` are not begun."""
    script = Script(planned=50, workers=1, **slide)
    paths = [f"/slides/s{number}.svs" for number in range(first + len(waits_ms) + more)]
    script.run = msgspec.structs.replace(script.run, slide_paths=paths)
    opened = next(event for event in script.events if isinstance(event, ev.SlideOpened))
    script.events.remove(opened)
    for number, wait in enumerate(waits_ms, first):
        if wait is None:
            script.add(ev.SlideFailed, slide=number, message=f"{paths[number]} is truncated")
            continue
        described = msgspec.structs.replace(opened.facts, id=f"s{number}", path=paths[number])
        script.add(ev.SlideOpened, slide=number, facts=described, map=opened.map)
        script.next_slide(number).batches(50, wait, job_ms=wait + 20 if wait else 10)
    return script


def on_gpu(script, uuid):
    for position, event in enumerate(script.events):
        if isinstance(event, ev.EngineReady):
            gpu = msgspec.structs.replace(GPU, uuid=uuid)
            script.events[position] = msgspec.structs.replace(event, gpu=gpu)
    return script


def with_lane(script, other):
    """The run, ended, with `other` as its second lane."""
    script.add(ev.Phase, name="finish")
    for event in other.add(ev.Phase, name="finish").events:
        if not isinstance(event, ev.SystemSample):
            script.events.append(msgspec.structs.replace(event, lane=1))
    script.idle(max(0, other.t - script.t) / SECOND + 0.4).add(ev.End, status="complete")
    script.events.sort(key=lambda event: event.t)
    return script


def rank_of(script, rank, count, minute=0, gpus=8):
    slides = len(script.run.slide_paths) * count
    share = facts.Share(
        rank=rank, count=count, launcher="srun", job="1", cohort_slides=slides, cohort_sha256="c"
    )
    on_gpu(script, str(rank % gpus))
    started = f"2026-01-01T00:{minute:02}:00.000+00:00"
    script.run = msgspec.structs.replace(script.run, share=share, started_at=started)
    return script
