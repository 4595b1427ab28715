"""The workers that `safe` adds stay only while each batch is what the job's own would have made.

The trial sees a few items. A dataset may still draw a random number for one tile in a million, or
be changed by its loop. The batch is then thrown away, and the job's own loader takes over from it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from .. import channel, loaders
from . import fingerprints, request

# Checking a large dataset after each small batch can cost more than the workers gain.
_MOST_CHECKING, _FREE_CHECKING_NS = 0.5, 1_000_000_000
# The workers now fill every core, and the GPU would wait whenever the loop had to queue for one.
_NICER = 5


class Unforeseen(Exception):
    """Raised in a worker, in place of its batch."""


class _Watch:
    """Of a dataset's state. With `handles`, the slides that it has open are part of that."""

    def __init__(self, dataset: Any, collate: Any, handles: bool) -> None:
        self.state, self._handles = fingerprints.State(dataset, collate), handles
        self._began, self._checking_ns = channel.now(), 0

    def check(self, change: str) -> None:
        began = channel.now()
        if self.state.has_changed(self._handles):
            raise Unforeseen(change)
        self._checking_ns += channel.now() - began
        if self._checking_ns > _FREE_CHECKING_NS + _MOST_CHECKING * (began - self._began):
            raise Unforeseen("checking the dataset took too long")


class _CheckedCollate:
    """The last step of each batch in a worker. `is_inline` is whether the job had no workers."""

    def __init__(self, loader: Any, is_inline: bool) -> None:
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._is_inline = is_inline

    def start(self, worker: int) -> None:
        os.nice(_NICER)
        if self._init:
            self._init(worker)
        dataset = sys.modules["torch"].utils.data.get_worker_info().dataset
        # A loop that had no workers may use a slide that its dataset has opened.
        self._watch = _Watch(dataset, self._collate, handles=self._is_inline)

    def __call__(self, items: Any) -> Any:
        batch = self._collate(items)
        if self._watch.state.has_drawn:
            raise Unforeseen("the dataset drew random numbers")
        self._watch.check("the dataset changed a state of its own")
        return batch


class _Replayed:
    """One pass of a sampler, which can be begun again at any batch, or at None to give none.

    A sampler may shuffle each time that it is begun, so that is passed on as many times as the
    job's own loader `begins` it. `seed` is the state of the `generator` after the first of them,
    from which torch seeds its workers.
    """

    def __init__(self, sampler: Any, begins: int, generator: Any) -> None:
        self._sampler, self._generator, self._given = sampler, generator, list[Any]()
        self.begins, self.seed = begins, None
        self.first: int | None = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.begins:
            self.begins, self._rest = self.begins - 1, iter(self._sampler)
        if self.seed is None:
            self.seed = self._generator.get_state()
        return iter(()) if self.first is None else self._from(self.first)

    def _from(self, first: int) -> Iterator[Any]:
        for number in count(first):
            if number == len(self._given):
                if (indices := next(self._rest, self)) is self:
                    return
                self._given.append(indices)
            yield self._given[number]


class Probation:
    """`restart` starts the loader, unmeasured, with only these of its attributes replaced."""

    def __init__(self, torch: Any, loader: Any, restart: Callable[[dict[str, Any]], Any]) -> None:
        self._loader, self._restart, self._workers = loader, restart, loader.num_workers
        self._generator = loader.generator or torch.default_generator
        self._sampler = _Replayed(loader._index_sampler, 2 if self._workers else 1, self._generator)
        self._replay = {"batch_sampler" if loader._auto_collation else "sampler": self._sampler}
        collate = _CheckedCollate(loader, not self._workers)
        #: What the loader must start with.
        self.values = {**self._replay, "collate_fn": collate, "worker_init_fn": collate.start}
        # What the loop changes never reaches workers, so it matters only if the job had none.
        roots = loader.dataset, loader.collate_fn
        self._watch = None if self._workers else _Watch(*roots, handles=True)
        self._own: Any = None
        self._waiting: Any = None

    def begin(self, iterator: Any) -> None:
        self._sampler.begins = 0
        if self._workers:
            # They start now and stand idle, since the loop may change the dataset before they are
            # needed, and the job's own would never have seen that.
            self._waiting = self._start_own(None)
        iterator._probation = self
        iterator.__class__ = _on_probation(iterator.__class__)

    def next_batch(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        if self._own is None:
            due = iterator._rcvd_idx  # Which counts the batches that raised errors too.
            try:
                if self._watch:
                    self._watch.check("the loop changed its dataset")
                batch = fetch(iterator)
                if self._waiting is not None and iterator._rcvd_idx == iterator._send_idx:
                    self._dismiss_waiting()
                return batch
            except StopIteration:
                if self._waiting is not None:
                    self._waiting._shutdown_workers()
                raise
            except Unforeseen as error:
                reason = str(error).strip().rpartition("Unforeseen: ")[2]
            request.declined("num_workers", f"the job's own took over once {reason}")
            iterator._shutdown_workers()
            self._own = self._take_over(due)
        return self._own._next_data()

    def _dismiss_waiting(self) -> None:
        """At the last batch, so that they exit while the model runs."""
        self._waiting._workers_done_event.set()
        for queue in self._waiting._index_queues:
            queue.put(None)

    def _start_own(self, batch: int | None) -> Any:
        """Each worker gets the seed that it would have had."""
        self._sampler.first, now = batch, self._generator.get_state()
        self._generator.set_state(self._sampler.seed)
        try:
            return self._restart(self._replay)
        finally:
            self._generator.set_state(now)

    def _take_over(self, batch: int) -> Any:
        """Each worker gets the batches that it would have had. No earlier one has left a trace."""
        repeated = batch % max(1, self._workers)

        def start(loader: Any) -> Any:
            if self._waiting is None:
                return self._start_own(batch)
            self._sampler.first = batch - repeated
            self._waiting._reset(loader, first_iter=True)
            return self._waiting

        own = loaders.as_start(start)(self._loader)
        for _ in range(repeated):
            with suppress(Exception):  # The job has had that error already.
                own._next_data()
        return own


@functools.cache
def _on_probation(kind: Any) -> type:
    def _next_data(iterator: Any) -> Any:
        return iterator._probation.next_batch(iterator, kind._next_data)

    return type(kind.__name__, (kind,), {"_next_data": _next_data})
