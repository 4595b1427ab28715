"""A long run on a made-up clock, written through the recorder's own book. See long_run.py."""

import io
import json
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import psutil
from PIL import Image

from wsiprof import events as ev
from wsiprof.events import facts
from wsiprof.probes.machine import describe_machine
from wsiprof.record.writer import SessionWriter
from wsiprof.settings import Settings
from wsiprof.store.journal import Journal
from wsiprof.units import MS, SECOND

BATCHES_A_SECOND, BATCH, WORKERS = 100, 256, 15
STALL_EVERY = 86_400  # Batches: a hundred stalls a day.
START = 5 * SECOND
GPU = facts.Gpu(name="Made-up GPU", uuid="0", memory_bytes=80 << 30)


def timings(seconds: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The loader waits and the forward times of each second's batches, the same at every call."""
    random = np.random.default_rng(0)
    for second in range(seconds):
        waits = random.lognormal(np.log(0.2 * MS), 1, BATCHES_A_SECOND).astype(np.int64)
        numbers = second * BATCHES_A_SECOND + np.arange(BATCHES_A_SECOND)
        waits[numbers % STALL_EVERY == STALL_EVERY // 2] += 2 * SECOND
        yield waits, random.lognormal(np.log(9.5 * MS), 0.1, BATCHES_A_SECOND).astype(np.int64)


def _map(batches: int) -> facts.SlideMap:
    """About as large as a real one."""
    random, thumbnail = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(random.integers(120, 220, (144, 192, 3), np.uint8)).save(thumbnail, "JPEG")
    grid = zlib.compress(np.sort(random.integers(0, batches, 144 * 192)).astype("<i4").tobytes())
    return facts.SlideMap(
        width=192, height=144, thumbnail=thumbnail.getvalue(), batch_grid=grid, job_grid=grid
    )


def _slide(path: str, batches: int) -> facts.Slide:
    return facts.Slide(
        **{"id": Path(path).stem, "path": path, "vendor": "aperio", "synthetic": True},
        **{"file_bytes": 1 << 30, "fingerprint": "f" * 64, "coords_sha256": "c" * 64},
        **{"width": 81920, "height": 61440, "slide_mpp": 0.5, "tile_mpp": 0.5, "level": 0},
        **{"downsample": 1.0, "block": (256, 256), "read_size": 224, "supertile": 1},
        **{"tiles": batches * BATCH, "batches": batches, "reader": "blocks", "tiling_ns": MS},
        **dict.fromkeys(["blocks_refusal", "blocks_tile_ns", "openslide_cache_bytes"]),
    )


def _samples(tick: int, noise: int) -> Iterator[ev.Event]:
    t = tick * 100 * MS
    yield ev.GpuSample(
        t=t, utilization=0.95, memory_bytes=20 << 30, power_w=600 + noise % 997 / 13,
        sm_clock_mhz=1755, memory_clock_mhz=2619, temperature_c=60 + noise % 5, clock_events=4,
    )  # fmt: skip
    if tick % 5 == 0:
        yield ev.GpuProcesses(t=t, others=0, others_busy=0.0)
    if tick % 2 == 0:
        us = t // 1000 + noise % 999
        pressure = ev.Pressure(us // 10, us // 50, 0, 0, us // 40, us // 50)
        yield ev.GpuBusy(t=t, start=t - 200 * MS, fraction=0.94 + noise % 3 / 100)
        yield ev.GilProbe(t=t, wait_ns=noise % 90_000)
        yield ev.LoopSample(
            t=t, cpu_ns=us * 300, run_queue_ns=us, threads_cpu_ns=us * 400, threads_run_queue_ns=us
        )
        yield ev.SystemSample(
            t=t, host=pressure, cgroup=pressure, cpu_ns=us * 9000, rss_bytes=(2 << 30) + noise,
            minor_faults=us // 99, major_faults=0, others_cpu_ns=us * 50, others_kernel_ns=us,
        )  # fmt: skip


def events(run: facts.Run, seconds: int) -> Iterator[ev.Event]:
    each = -(-seconds * BATCHES_A_SECOND // len(run.slide_paths))
    engine = facts.Engine(
        model="made-up", device="cuda:0", batch_size=BATCH, workers=WORKERS, prefetch=4,
        tile_size=224, precision="fp16",
    )  # fmt: skip
    yield ev.EngineReady(t=SECOND, engine=engine, gpu=GPU)
    yield ev.Ceiling(t=START, tiles_per_second=BATCH / 0.0095, batch_ns=9 * MS, batches=3)
    yield ev.Phase(t=START, name="steady")
    t, tick, number, slide_map = START, START // (100 * MS), 0, _map(each)
    for waits, forwards in timings(seconds):
        for wait, forward in zip(waits.tolist(), forwards.tolist(), strict=True):
            start, t = t, t + wait + forward
            slide, index = divmod(number, each)
            if not index:
                described = _slide(run.slide_paths[slide], each)
                yield ev.SlideOpened(t=start, slide=slide, facts=described, map=slide_map)
                for worker in range(WORKERS):
                    yield ev.ReaderOpen(t=start, start=start - 40_000, worker=worker, slide=slide)
            while (tick + 1) * 100 * MS < t:
                yield from _samples(tick := tick + 1, forward)
            job = forward * 9
            yield ev.WorkerBatch(
                t=t - forward, worker=number % WORKERS, slide=slide, job=index,
                start=t - forward - job, tiles=BATCH, read_ns=job * 7 // 10, cpu_ns=job - wait % MS,
                pixels_covered=BATCH * 224**2, storage_ns=job // 20, decode_ns=job * 13 // 20,
                run_queue_ns=wait % MS, bytes_read=forward // 3, pixels_decoded=BATCH * 230**2,
                kernel_ns=wait % 9999, minor_faults=wait % 7, major_faults=0, disk_bytes=0,
            )  # fmt: skip
            yield ev.Batch(
                t=t, slide=slide, index=index, start=start, tiles=BATCH, x=index, y=wait % 999,
                ready=wait % 4, loader_wait_ns=wait, compute_start=start + wait, ready_wait_ns=0,
                copy_start=start - MS, copy_ns=forward // 9, preprocess_ns=0, forward_ns=forward,
            )  # fmt: skip
            if index == each - 1:
                path = f"/data/features/{described.id}.h5"
                yield ev.EmbeddingsSaved(t=t, slide=slide, path=path, tiles=each * BATCH)
            number += 1
    yield ev.Phase(t=t, name="finish")
    yield ev.End(t=t + SECOND, status="complete")


def main(out: Path, seconds: int, slides: int) -> None:
    """Prints what the recording cost. `out` with ".killed" added is its last journal."""
    run = facts.Run(
        id="day", started_at="2026-01-01T00:00:00.000+00:00", monotonic_origin_ns=0,
        wsiprof_version="0", wsiprof_commit=None, command=[], machine=describe_machine(),
        settings=msgspec.to_builtins(Settings()),
        slide_paths=[f"/data/slides/TCGA-00-{n:05}-01Z-00-DX1.svs" for n in range(slides)],
    )  # fmt: skip
    journal, process = Journal(out, run, force=True), psutil.Process()
    book, memory, pauses, largest = SessionWriter(journal, run), [], [], 0
    for count, event in enumerate(events(run, seconds)):
        if isinstance(event, ev.End):
            Path(f"{out}.killed").write_bytes(out.read_bytes())
        book.add(event)
        if count % 1000 == 0 or isinstance(event, ev.End):
            largest, began = max(largest, out.stat().st_size), time.process_time()
            book.save()
            pauses.append(time.process_time() - began)
            memory.append(process.memory_info().rss)
    book.finish()
    journal.accept()
    journal.close()
    status = Path("/proc/self/status").read_text()
    cost = {
        "memory": [max(part) for part in np.array_split(np.array(memory, float), 4)],
        "peak": int(status.partition("VmHWM:")[2].split()[0]) * 1024,
        "largest": max(largest, out.stat().st_size),
        "longest_pause": max(pauses),
        "saving_seconds": sum(pauses),
        "cpu_seconds": time.process_time(),
    }
    print(json.dumps(cost))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
