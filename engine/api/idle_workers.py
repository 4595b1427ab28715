"""The workers and ring behind `read_tiles`, kept for a while in case it is called again."""

import atexit
import os
import threading
from contextlib import suppress

from wsiprof.engine.loading.loader import Loader
from wsiprof.engine.loading.pool import ProcessPool, start_pool
from wsiprof.engine.loading.ring import Ring
from wsiprof.events import Emit, Event, RunClock, WorkersStarted

LINGER_SECONDS = 30.0


class WorkerSet:
    """Serves one call at a time, whose events go to `listener`."""

    def __init__(self, workers: int, ring_bytes: int, listener: Emit) -> None:
        self.workers = workers
        self.listener = listener
        self.ring = Ring.create(ring_bytes)
        try:
            self._pool = start_pool(workers, self.ring, RunClock(0), self._emit)
        except BaseException:
            self.ring.close()
            raise
        self.loader = Loader(self.ring, self._pool, 1, self._emit)

    def living_workers(self) -> list[int]:
        """Empty if any has ever died: each call has an allowance of deaths of its own."""
        pool = self._pool
        return pool.living() if isinstance(pool, ProcessPool) and not pool.restarts else []

    def close(self) -> None:
        self.loader.close()
        self.ring.close()
        # They refer back to this object, and the ring must not wait for a garbage collection.
        del self.loader, self.ring, self._pool

    def _emit(self, event: Event) -> None:
        self.listener(event)


class IdleWorkers:
    """Room for one idle set. A call that overlaps another gets a set of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: tuple[WorkerSet, threading.Timer] | None = None
        self._parents: list[object] = []

    def acquire(self, workers: int, ring_bytes: int, listener: Emit) -> WorkerSet:
        worker_set = self._swap(None) if workers else None
        if worker_set:
            pids = worker_set.living_workers()
            if (
                len(pids) == worker_set.workers == workers
                and len(worker_set.ring.memory) >= ring_bytes
            ):
                worker_set.listener = listener
                listener(WorkersStarted(t=RunClock(0).now(), pids=pids))
                return worker_set
            worker_set.close()
        return WorkerSet(workers, ring_bytes, listener)

    def release(self, worker_set: WorkerSet) -> None:
        """`worker_set` must have no job left."""
        worker_set.listener = lambda event: None
        if surplus := self._swap(worker_set) if worker_set.workers else worker_set:
            surplus.close()

    def close(self) -> None:
        if worker_set := self._swap(None):
            worker_set.close()

    def disown(self) -> None:
        """In a forked child: the idle set is the parent's, and must be neither used nor closed."""
        self._parents.append(self._idle)
        self._lock, self._idle = threading.Lock(), None

    def _swap(self, worker_set: WorkerSet | None) -> WorkerSet | None:
        with self._lock:
            previous, self._idle = self._idle, None
            if worker_set:
                self._idle = worker_set, threading.Timer(LINGER_SECONDS, self.close)
                self._idle[1].daemon = True
                with suppress(RuntimeError):  # The interpreter is ending, and the workers with it.
                    self._idle[1].start()
        if previous:
            previous[1].cancel()
        return previous[0] if previous else None


IDLE_WORKERS = IdleWorkers()
atexit.register(IDLE_WORKERS.close)
os.register_at_fork(after_in_child=IDLE_WORKERS.disown)
