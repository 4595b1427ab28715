"""Decoding threads beside the loop. In another process they would take turns with the model."""

import os
import queue
import threading
from contextlib import closing, suppress

import torch

from wsiprof.engine.loading.gpu.reader import Device, DeviceBlockReader
from wsiprof.engine.loading.loader import plan_file
from wsiprof.engine.loading.ring import batch_bytes
from wsiprof.engine.loading.worker import Result, Ticket, Worker
from wsiprof.engine.readers.plan import ReadPlan
from wsiprof.events import RunClock


class DeviceRing:
    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)

    def buffer(self, offset: int, batch_size: int, size: int) -> torch.Tensor:
        return self.memory[offset : offset + batch_bytes(batch_size, size)].view(-1, size, size, 3)


class GpuPool:
    """Each thread has a stream of its own."""

    def __init__(self, threads: int, ring: DeviceRing, device: Device, clock: RunClock) -> None:
        self._ring, self._device, self._clock = ring, device, clock
        self._closing = False
        self._tickets: queue.SimpleQueue[tuple[Ticket, int] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, args=(n,), name=f"gpu-decode-{n}", daemon=True)
            for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def warm_up(self, plan: ReadPlan) -> None:
        """Before any other job, decode the fullest on each thread, which then has its memory."""
        job = plan.fullest_job
        start, end = plan.job_offsets[job : job + 2]
        buffers = [0] * len(plan.job_batches[job])
        fd = plan_file(plan)
        try:
            for _ in self._threads:
                self.submit(Ticket(-1, 0, job, start, end - start, plan.batch_size, buffers), fd)
            for _ in self._threads:
                self._next(None)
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
        if self._device.place.type == "cuda":
            torch.cuda.empty_cache()  # Torch keeps memory by stream, and these are done with.

    def _next(self, timeout: float | None) -> Result:
        result = self._results.get(timeout=timeout)
        if isinstance(result, Exception):
            raise result
        return result

    def _work(self, number: int) -> None:
        try:
            if (place := self._device.place).type == "cuda":
                torch.cuda.set_device(place)
                # Its kernels go ahead of the model's, which then fill the room that they leave.
                torch.cuda.set_stream(torch.cuda.Stream(place, priority=-1))
            worker = Worker(
                number,
                self._ring,
                self._clock,
                lambda source: DeviceBlockReader(source, self._device),
            )
            with closing(worker):
                while (task := self._tickets.get()) and not self._closing:
                    self._results.put(worker.run(*task))
        except Exception as error:
            self._results.put(error)
