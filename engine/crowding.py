"""How much slower a core decodes when all the others do too.

Hyperthreads, turbo and memory bandwidth all play a part, and a virtual machine shows none of them.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np

from wsiprof.engine.slides import Pixels

_SIDE = 1024
_SPELL_SECONDS = 0.05
_ROUNDS = 2


def measure_crowding(threads: int) -> float:
    """CPU time for a decode beside this many threads, over the time for one alone."""
    noise = np.random.default_rng(0).integers(96, 160, (_SIDE, _SIDE, 3), np.uint8)
    stream = imagecodecs.jpeg8_encode(noise, level=80)

    def decode_ns(pixels: Pixels) -> float:
        began, until, count = time.thread_time_ns(), time.monotonic() + _SPELL_SECONDS, 0
        while not count or time.monotonic() < until:
            imagecodecs.jpeg8_decode(stream, out=pixels)
            count += 1
        return (time.thread_time_ns() - began) / count

    buffers = [noise.copy() for _ in range(threads)]
    alone = crowded = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            alone += pool.submit(decode_ns, noise).result()
            crowded += sum(pool.map(decode_ns, buffers)) / threads
    return max(1.0, crowded / alone)
