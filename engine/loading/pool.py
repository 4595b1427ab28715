"""The reader workers, as the loop sees them."""

import pickle
import select
import socket
import time
from collections import deque
from typing import Protocol

from wsiprof.engine.loading.ring import Ring
from wsiprof.engine.loading.worker import MAX_MESSAGE, Result, Ticket, Worker
from wsiprof.errors import RunError
from wsiprof.events import Emit, Notice, RunClock, WorkerDied, WorkersStarted
from wsiprof.system import children

MAX_RESTARTS = 3
_CHECK_SECONDS = 0.1


class Pool(Protocol):
    def submit(self, ticket: Ticket, plan_fd: int) -> None: ...

    def collect(self, timeout: float) -> list[Result]:
        """Finished jobs, waiting up to `timeout` seconds if there are none."""

    def close(self) -> None: ...


def start_pool(workers: int, ring: Ring, clock: RunClock, emit: Emit) -> Pool:
    if not workers:
        return InlinePool(ring, clock)
    (pool := ProcessPool(workers, ring, clock, emit)).wait_until_started()
    return pool


class InlinePool:
    """Runs each job in the caller, when it would otherwise wait."""

    def __init__(self, ring: Ring, clock: RunClock) -> None:
        self._worker = Worker(0, ring, clock)
        self._queue: deque[tuple[Ticket, int]] = deque()

    def submit(self, ticket: Ticket, plan_fd: int) -> None:
        self._queue.append((ticket, plan_fd))

    def collect(self, timeout: float) -> list[Result]:
        if timeout and self._queue:
            return [self._worker.run(*self._queue.popleft())]
        time.sleep(timeout)
        return []

    def close(self) -> None:
        self._worker.close()


class ProcessPool:
    """Processes that all take jobs from one packet socket.

    The kernel hands each packet to one idle worker, so the load balances itself, and there is no
    lock for a frozen or killed worker to hold.
    """

    def __init__(self, workers: int, ring: Ring, clock: RunClock, emit: Emit) -> None:
        self.workers = workers
        self._ring = ring
        self._clock = clock
        self._emit = emit
        self._unfinished: dict[tuple[int, int], tuple[Ticket, int]] = {}
        self.restarts = 0
        self._next_check = 0.0
        self._start()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._readable = select.poll()
        self._readable.register(self._channel, select.POLLIN)
        self._unsent = deque(self._unfinished.values())
        self._processes: list[children.Child] = []
        try:
            with theirs:
                fds = (self._ring.fd, theirs.fileno())
                for number in range(self.workers):
                    arguments = (number, *fds, self._clock.origin)
                    self._processes.append(
                        children.spawn(
                            "wsiprof.engine.loading.worker",
                            *arguments,
                            env=children.SINGLE_THREADED,
                            pass_fds=fds,
                        )
                    )
        except BaseException:
            self.close()
            raise

    def wait_until_started(self) -> None:
        """Call this before the first job is submitted."""
        try:
            ready = 0
            while ready < self.workers:
                ready += len(self._receive(_CHECK_SECONDS))
                if (dead := self._first_dead()) is not None:
                    ending = self._processes[dead].describe_end()
                    raise RunError(f"on starting, a reader worker {ending}")
        except BaseException:
            self.close()
            raise
        self._emit(WorkersStarted(t=self._clock.now(), pids=[p.pid for p in self._processes]))

    def submit(self, ticket: Ticket, plan_fd: int) -> None:
        self._unfinished[ticket.plan, ticket.job] = ticket, plan_fd
        self._unsent.append((ticket, plan_fd))
        self._send()

    def collect(self, timeout: float) -> list[Result]:
        results = [Result(*pickle.loads(message)) for message in self._receive(timeout)]
        for result in results:
            del self._unfinished[result.plan, result.job]
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECONDS
            if (dead := self._first_dead()) is not None:
                self._replace_workers(dead)
        self._send()
        return results

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        self._channel.close()

    def living(self) -> list[int]:
        return [process.pid for process in self._processes if process.poll() is None]

    def _send(self) -> None:
        while self._unsent:
            ticket, plan_fd = self._unsent[0]
            try:
                socket.send_fds(self._channel, [pickle.dumps(tuple(ticket))], [plan_fd])
            except OSError:  # The socket is full, or the workers died; `collect` sees to both.
                return
            self._unsent.popleft()

    def _receive(self, timeout: float) -> list[bytes]:
        messages = []
        if self._readable.poll(timeout * 1000):
            try:
                while message := self._channel.recv(MAX_MESSAGE):
                    messages.append(message)
            except (BlockingIOError, ConnectionResetError):
                pass
        return messages

    def _first_dead(self) -> int | None:
        codes = enumerate(process.poll() for process in self._processes)
        return next((number for number, code in codes if code is not None), None)

    def _replace_workers(self, number: int) -> None:
        """Restart them all: the dead one's job is unknown, and none may run twice at once."""
        process, now = self._processes[number], self._clock.now()
        self._emit(WorkerDied(t=now, worker=number, exit_code=process.returncode))
        self.restarts += 1
        death = f"reader worker {number} {process.describe_end()}"
        if self.restarts > MAX_RESTARTS:
            raise RunError(f"workers have died {self.restarts} times, and last {death}")
        if process.ran_out_of_memory:
            self._emit(Notice(t=now, message=death))
        self.close()
        self._start()
        self.wait_until_started()
