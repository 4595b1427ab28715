"""The workers and ring behind `read_tiles`, kept for a while in case it is called again."""

import atexit
import os
import threading
from contextlib import suppress

from wsiprof.engine.loader import Loader
from wsiprof.engine.pool import ProcessPool, start_pool
from wsiprof.engine.ring import Ring
from wsiprof.events import Emit, Event, RunClock, WorkersStarted

LINGER_SECONDS = 30.0


class Crew:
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


class _Parking:
    """Room for one idle crew. A second call that overlaps the first gets a crew of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: tuple[Crew, threading.Timer] | None = None
        self._parents: list[object] = []

    def hire(self, workers: int, ring_bytes: int, listener: Emit) -> Crew:
        crew = self._swap(None) if workers else None
        if crew:
            pids = crew.living_workers()
            if len(pids) == crew.workers == workers and len(crew.ring.memory) >= ring_bytes:
                crew.listener = listener
                listener(WorkersStarted(t=RunClock(0).now(), pids=pids))
                return crew
            crew.close()
        return Crew(workers, ring_bytes, listener)

    def park(self, crew: Crew) -> None:
        """`crew` must have no job left."""
        crew.listener = lambda event: None
        if surplus := self._swap(crew) if crew.workers else crew:
            surplus.close()

    def dismiss(self) -> None:
        if crew := self._swap(None):
            crew.close()

    def disown(self) -> None:
        """In a forked child: the crew is the parent's, and must be neither used nor closed."""
        self._parents.append(self._parked)
        self._lock, self._parked = threading.Lock(), None

    def _swap(self, crew: Crew | None) -> Crew | None:
        with self._lock:
            previous, self._parked = self._parked, None
            if crew:
                self._parked = crew, threading.Timer(LINGER_SECONDS, self.dismiss)
                self._parked[1].daemon = True
                with suppress(RuntimeError):  # The interpreter is ending, and the crew with it.
                    self._parked[1].start()
        if previous:
            previous[1].cancel()
        return previous[0] if previous else None


PARKING = _Parking()
atexit.register(PARKING.dismiss)
os.register_at_fork(after_in_child=PARKING.disown)
