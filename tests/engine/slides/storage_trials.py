"""Run under failing_storage.c: reads slides in every way while their storage fails.

Pauses are counted and not taken, and a passing fault ends once they add up to three seconds.
"""

import ctypes
import hashlib
import json
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from wsiprof.engine.loading.worker import ReaderMaker
from wsiprof.engine.readers.choose import verified_block_index
from wsiprof.engine.readers.job import Source
from wsiprof.engine.readers.plan import plan_reads
from wsiprof.engine.slides import storage
from wsiprof.engine.slides.open import block_index, fingerprint, read_header
from wsiprof.engine.tiling.overview import build_overview
from wsiprof.errors import InputError, first_line

FAILURES = {"error": 1, "short": 2, "empty": 3, "open": 4}
shim = ctypes.CDLL(None)
failure = ctypes.c_int.in_dll(shim, "failure")
failing_part = (ctypes.c_char * 4096).in_dll(shim, "failing_part")


def read_all(header, index, begin, when):
    """Every tile, one job after another, as a worker does."""
    source = Source(header.path, header.levels[0], 32, index and index.format)
    origins = np.mgrid[:256:32, :256:32].reshape(2, -1).T
    plan = plan_reads(source, index, origins, batch_size=4, buffers=64, workers=4)
    tiles, errors = np.zeros((len(plan.batches), 4, 32, 32, 3), np.uint8), []
    if when == "opening":
        begin()
    with closing(ReaderMaker()(source)) as reader:
        if when == "reading":
            begin()
        for number, batches in enumerate(plan.job_batches):
            errors.append(reader.read(plan.job(number), [tiles[n] for n in batches]).error)
    if any(errors):
        raise InputError(errors[-1] or "")
    return tiles


def after_beginning(call):
    return lambda begin: (begin(), call())[1]


def ways_to_read():
    finest, other, *tiffs = sorted(map(str, Path("slides").iterdir()))
    for path in (finest, *tiffs):
        header = read_header(path)
        level = header.levels[0]
        calls = {"header": partial(read_header, path), "fingerprint": partial(fingerprint, header)}
        index = block_index(header, level)
        calls["index"] = lambda h=header: verified_block_index(h, h.levels[0]).counts.tolist()
        calls["overview"] = lambda h=header: build_overview(h, 4).pixels
        for name, call in calls.items():
            yield f"{name} of {path}", path, after_beginning(call)
        for when in ("opening", "reading"):
            yield f"{when} {path} by blocks", path, partial(read_all, header, index, when=when)
            if not header.needs_blocks:
                yield (
                    f"{when} {path} by OpenSlide",
                    path,
                    partial(read_all, header, None, when=when),
                )
    # Only level 0's file fails, so that OpenSlide would open the rest as a smaller slide.
    yield "header of a series", finest, after_beginning(partial(read_header, other))
    yield "opening a series", finest, partial(read_all, read_header(other), None, when="opening")


def trial(read, kind, seconds):
    """A digest of the result or else the error, and the seconds spent waiting."""
    pauses = []

    def pause(length):
        pauses.append(length)
        if sum(pauses) >= seconds:
            failure.value = 0

    time.sleep = pause
    storage._impatient_until.clear()
    try:
        result = read(lambda: setattr(failure, "value", kind))
        described = result.tobytes() if isinstance(result, np.ndarray) else repr(result).encode()
        return hashlib.sha256(described).hexdigest(), sum(pauses)
    except Exception as error:
        return first_line(error), sum(pauses)
    finally:
        failure.value = 0


if __name__ == "__main__":
    results = {}
    for name, path, read in ways_to_read():
        failing_part.value = path.encode()
        results[name] = {"sound": trial(read, 0, 0)[0]} | {
            kind: {"passing": trial(read, code, 3), "lasting": trial(read, code, 1e9)}
            for kind, code in FAILURES.items()
        }
    print(json.dumps(results))
