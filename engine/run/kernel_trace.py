"""`--kernel-trace`: a second of the loop under torch.profiler, on tiles that are read again."""

import json
import math
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import profiler

from wsiprof.engine.execution.runner import Runner
from wsiprof.engine.planning.prepare import PreparedSlide
from wsiprof.engine.run.loaders import Loaders
from wsiprof.events.facts import Kernel, KernelTrace

_SECONDS = 1.0
_MAX_SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.0005
_TOP_KERNELS = 10
_MAX_NAME = 200

TraceEvent = dict[str, Any]


def trace_loop(
    loader: Loaders, runner: Runner, slide: PreparedSlide, prefetch: int, stop: Callable[[], bool]
) -> KernelTrace:
    loader.fall_silent()

    def run(seconds: float, most_batches: float) -> int:
        deadline, batches, tiles = time.monotonic() + seconds, 0, 0
        while not stop() and batches < most_batches and (not tiles or time.monotonic() < deadline):
            if loader.wants_plan:
                loader.add(slide.number, slide.plan)
            if not runner.full and (batch := loader.take()):
                batches, tiles = batches + 1, tiles + len(batch.indices)
                runner.submit(batch, loader.release)
            else:
                loader.pump(_POLL_SECONDS)
            runner.collect()
        while runner.busy:
            runner.collect()
        return tiles

    on_gpu = runner.asynchronous
    activity = profiler.ProfilerActivity.CUDA if on_gpu else profiler.ProfilerActivity.CPU
    schedule = profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with (
        warnings.catch_warnings(action="ignore"),
        profiler.profile(activities=[activity], schedule=schedule) as recording,
    ):
        # Batches that piled up while the profiler started would hide a starved loop.
        run(_MAX_SETTLE_SECONDS, 2 * prefetch)
        recording.step()
        began = time.monotonic()
        tiles = run(_SECONDS, math.inf)
        seconds = time.monotonic() - began
    with tempfile.TemporaryDirectory() as folder:
        recording.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        events = json.loads(path.read_bytes())["traceEvents"]
    return summarise_trace(events, seconds, tiles, on_gpu)


def summarise_trace(
    events: list[TraceEvent], seconds: float, tiles: int, on_gpu: bool
) -> KernelTrace:
    """`events` are in Chrome's trace format, which counts microseconds."""
    kernels = [e for e in events if e.get("cat") == ("kernel" if on_gpu else "cpu_op")]
    if not kernels:
        raise RuntimeError("it saw no kernel; another profiler may hold the device")
    if not on_gpu:
        kernels = _outermost(kernels)
    copies = [event for event in events if event.get("cat") == "gpu_memcpy"]
    up, down = ([e for e in copies if way in e["name"]] for way in ("HtoD", "DtoH"))

    def share(chosen: list[TraceEvent]) -> float:
        return min(1.0, _covered_us(chosen) / 1e6 / seconds)

    def per_tile(chosen: list[TraceEvent]) -> float | None:
        return sum(event["args"]["bytes"] for event in chosen) / tiles if on_gpu else None

    durations = defaultdict(list)
    for kernel in kernels:
        durations[kernel["name"]].append(kernel["dur"])
    top = sorted(durations.items(), key=lambda item: -sum(item[1]))[:_TOP_KERNELS]
    overlap = share(kernels) + share(up + down) - share(kernels + up + down)
    return KernelTrace(
        seconds=seconds,
        tiles=tiles,
        compute_fraction=share(kernels),
        host_to_device_fraction=share(up) if on_gpu else None,
        device_to_host_fraction=share(down) if on_gpu else None,
        overlap_fraction=max(0.0, overlap) if on_gpu else None,
        host_to_device_bytes_per_tile=per_tile(up),
        device_to_host_bytes_per_tile=per_tile(down),
        top_kernels=[
            Kernel(name=name[:_MAX_NAME], calls=len(times), total_ms=sum(times) / 1000)
            for name, times in top
        ],
    )


def _covered_us(events: list[TraceEvent]) -> float:
    covered, reached = 0.0, -math.inf
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered


def _outermost(operators: list[TraceEvent]) -> list[TraceEvent]:
    """Operators call each other, and only the caller's time should count."""
    outer: list[TraceEvent] = []
    for event in sorted(operators, key=lambda event: (event["ts"], -event["dur"])):
        if not outer or event["ts"] >= outer[-1]["ts"] + outer[-1]["dur"]:
            outer.append(event)
    return outer
