"""Decoding threads beside the loop. In another process they would take turns with the model."""

import os
import queue
import threading
from contextlib import closing, suppress

import numpy as np
import torch

from wsiprof.engine.loading.gpu.nvjpeg import NvJpeg
from wsiprof.engine.loading.gpu.reader import MAX_MEAN_ERROR, DeviceBlockReader
from wsiprof.engine.loading.loader import plan_file
from wsiprof.engine.loading.ring import batch_bytes
from wsiprof.engine.loading.worker import Result, Ticket, Worker
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.errors import InputError, first_line
from wsiprof.events import DecodeChecked, Emit, RunClock
from wsiprof.system.cgroup import usable_cores

# Only cards with no JPEG engine use these, for Huffman decoding.
_MAX_HELPER_THREADS = 8


class DeviceRing:
    def __init__(self, size: int, device: str) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)

    def buffer(self, offset: int, batch_size: int, size: int) -> torch.Tensor:
        return self.memory[offset : offset + batch_bytes(batch_size, size)].view(-1, size, size, 3)


class GpuPool:
    """Each thread has a decoder and a stream of its own."""

    def __init__(self, threads: int, ring: DeviceRing, clock: RunClock) -> None:
        self._ring = ring
        self._clock = clock
        self._helpers = max(1, min(_MAX_HELPER_THREADS, usable_cores() // threads))
        self._errors: dict[object, float] = {}
        self._closing = False
        self._tickets: queue.SimpleQueue[tuple[Ticket, int] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, args=(n,), name=f"gpu-decode-{n}", daemon=True)
            for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def warm_up(self, slide: int, plan: ReadPlan, emit: Emit) -> None:
        """Decode the fullest job on every thread, the first time against the CPU's decoder."""
        job = int(np.bincount(plan.job_of_tile).argmax())
        start, end = plan.job_offsets[job : job + 2]
        buffers = [0] * len(plan.job_batches[job])
        ticket = Ticket(-1, slide, job, start, end - start, plan.batch_size, buffers)
        fd = plan_file(plan)
        try:
            for count in (1, len(self._threads)):
                for _ in range(count):
                    self.submit(ticket, fd)
                for result in [self._next(None) for _ in range(count)]:
                    checks = [e for e in result.events if isinstance(e, DecodeChecked)]
                    if any(check.mean_error > MAX_MEAN_ERROR for check in checks):
                        raise InputError(f"{result.error}; use --decode cpu")
                    for check in checks:
                        emit(check)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each library has its own classes.
            raise InputError(
                f"decoding on the GPU failed: {first_line(error)}; use --decode cpu"
            ) from None
        finally:
            os.close(fd)

    def submit(self, ticket: Ticket, plan_fd: int) -> None:
        self._tickets.put((ticket, plan_fd))

    def collect(self, timeout: float) -> list[Result]:
        results: list[Result] = []
        with suppress(queue.Empty):
            while True:
                results.append(self._next(0 if results else timeout))
        return results

    def close(self) -> None:
        self._closing = True
        for _ in self._threads:
            self._tickets.put(None)
        for thread in self._threads:
            thread.join()

    def _next(self, timeout: float | None) -> Result:
        result = self._results.get(timeout=timeout)
        if isinstance(result, Exception):
            raise result
        return result

    def _work(self, number: int) -> None:
        try:
            device = self._ring.memory.device
            torch.cuda.set_device(device)
            # Its short kernels go ahead of the model's long ones.
            torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
            decoder = NvJpeg(device, self._helpers)
            worker = Worker(
                number,
                self._ring,
                self._clock,
                lambda source: DeviceBlockReader(source, decoder, self._errors),
            )
            with closing(worker):
                while (task := self._tickets.get()) and not self._closing:
                    self._results.put(worker.run(*task))
        except Exception as error:
            self._results.put(error)
