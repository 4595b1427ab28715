"""How fast a core decodes just now, which forecasts need.

Hyperthreads, turbo and memory bandwidth all play a part, and a virtual machine shows none of them.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from statistics import fmean

import imagecodecs
import numpy as np

from wsiprof.engine.readers.blocks import decode_buffer

_REFERENCE_SIDE = 256
_CROWDING_SIDE = 1024
_SPELL_SECONDS = 0.1


@cache
def _noise_jpeg(side: int) -> bytes:
    noise = np.random.default_rng(0).integers(96, 160, (side, side, 3), np.uint8)
    return bytes(imagecodecs.jpeg8_encode(noise, level=80))


def _decode_ns(side: int, seconds: float = 0) -> float:
    stream = _noise_jpeg(side)
    pixels = decode_buffer((side, side, 3))
    imagecodecs.jpeg8_decode(stream, out=pixels)  # Untimed, since it finds the caches cold.
    began, until, count = time.thread_time_ns(), time.monotonic() + seconds, 0
    while not count or time.monotonic() < until:
        imagecodecs.jpeg8_decode(stream, out=pixels)
        count += 1
    return (time.thread_time_ns() - began) / count


def reference_ns() -> int:
    """CPU time for one fixed small decode. It all takes under a millisecond."""
    return round(_decode_ns(_REFERENCE_SIDE))


def _decode_on(core: int, start: threading.Barrier) -> float:
    # The scheduler would take longer than the whole spell to spread the threads out.
    with suppress(OSError):
        os.sched_setaffinity(0, {core})
    start.wait()
    _decode_ns(_CROWDING_SIDE, _SPELL_SECONDS)
    return _decode_ns(_CROWDING_SIDE, _SPELL_SECONDS)


def measure_crowding(threads: int) -> float:
    """CPU time for a decode beside this many threads, over the time for one alone."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    alone = _decode_ns(_CROWDING_SIDE, _SPELL_SECONDS)
    with ThreadPoolExecutor(len(cores)) as pool:
        crowded = fmean(pool.map(partial(_decode_on, start=threading.Barrier(len(cores))), cores))
    return max(1.0, crowded / alone)
