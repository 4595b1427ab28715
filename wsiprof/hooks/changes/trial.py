"""Finds out whether a dataset gives the same items with another number of workers.

No rule about classes can tell, so a few items are fetched in a copy of the process.
"""

from __future__ import annotations

import pickle
import weakref
from itertools import islice
from typing import Any, NamedTuple

from ..batches import arrays_in, count_bytes
from . import fingerprints, room
from .calls import Calls
from .forked_copy import Copy, in_a_copy


class Trial(NamedTuple):
    """`harm` is why more workers would spoil the job, and `doubt` why its results may change.

    `batch_bytes` is 0 where it is not known, or the batch is not all in ordinary memory.
    """

    harm: str | None
    doubt: str | None = None
    batch_bytes: int = 0
    worker_bytes: int = 0


_trials: weakref.WeakKeyDictionary[Any, Trial] = weakref.WeakKeyDictionary()
_hung: set[type] = set()


def try_dataset(torch: Any, loader: Any) -> Trial:
    """Once for each loader. A kind of dataset that hangs is not waited for again."""
    if loader not in _trials and type(loader.dataset) not in _hung:
        try:
            _trials[loader] = _try_twice(torch, loader)
        except TimeoutError:
            _hung.add(type(loader.dataset))
    return _trials.get(loader) or _untried(loader, "hangs")


def _try_twice(torch: Any, loader: Any) -> Trial:
    if not (found := in_a_copy(lambda copy: _Examination(torch, loader, copy).run())):
        unfit = Trial(None, "the dataset cannot be tried safely on this machine")
        return _untried(loader, "crashes") if found is None else unfit
    trial, later = Trial(*found[:-1]), found[-1]
    # Each worker has a first item of its own, to which a stain normaliser may fit itself.
    if later is not None and not trial.harm:
        alone = in_a_copy(lambda copy: _Examination(torch, loader, copy).later_item_alone())
        if alone != (later,):
            return trial._replace(harm="the dataset's items depend on which it gave first")
    return trial


def _untried(loader: Any, outcome: str) -> Trial:
    """The copy has less than a worker has, so its failure proves nothing of workers that work."""
    if loader.num_workers:
        return Trial(None, f"the dataset {outcome} in a trial")
    return Trial(f"the dataset {outcome} in a trial")


class _Examination:
    def __init__(self, torch: Any, loader: Any, copy: Copy) -> None:
        self._torch, self._loader, self._copy, self._calls = torch, loader, copy, Calls(torch)
        self._is_inline, self._is_stream = not loader.num_workers, bool(loader._dataset_kind)
        self._threads = torch.get_num_threads()
        self._later: int | None = None
        self._has_moved = self._sampler_draws = False
        torch.set_num_threads(1)

    def run(self) -> tuple[Any, ...]:
        """A `Trial`, and the checksum of a later item if that can be foreseen."""
        return (*self._judge(), self._later)

    def later_item_alone(self) -> tuple[int]:
        later = self._indices()[1]
        self._start_worker(0)
        return (fingerprints.checksum(self._fetch(later)),)

    def _judge(self) -> Trial:
        try:
            trial = self._examine()
        except BaseException as error:
            trial = _untried(self._loader, f"fails with {type(error).__name__}")
        if self._copy.tried_to_write:
            return Trial(None, "the dataset writes files")
        if self._calls.wrote and self._is_inline:
            return Trial("what the dataset writes would be lost in a worker")
        return trial

    def _indices(self) -> tuple[Any, Any, int]:
        """What fetches the first item alone, the same for a later one, and a batch's size."""
        drawn, sampler = fingerprints.generator_states(), iter(self._loader._index_sampler)
        batches = [next(sampler)]
        # Workers make the loader ask its sampler sooner. Those that it has ask at once too.
        drawn = drawn if self._is_inline else fingerprints.generator_states()
        batches += islice(sampler, 1)
        self._sampler_draws = drawn != fingerprints.generator_states()
        first, later = batches[0], batches[-1]
        return (
            (first[:1], later[-1:], len(first))
            if self._loader._auto_collation
            else (first, later, 1)
        )

    def _examine(self) -> Trial:
        loader, inline, (first, later, count) = self._loader, self._is_inline, self._indices()
        self._start_worker(0)
        untouched = self._state()
        item = self._fetch(first)
        before = self._state()  # By now it has opened what it opens once.
        if self._is_stream:
            self._start_worker(1)
        of_later = None if self._is_stream else fingerprints.checksum(self._fetch(later))
        is_repeated = fingerprints.checksum(self._fetch(first)) == fingerprints.checksum(item)
        after = self._state()
        is_fixed = is_repeated and before.generators == after.generators and not self._sampler_draws
        self._later = of_later if is_fixed else None
        is_plain = all(map(self._is_plain, arrays_in(item)))
        harms = {
            "the dataset reads through an open file, whose position workers would share": (
                self._has_moved
            ),
            "each worker would repeat the whole of this iterable dataset": (
                self._is_stream and is_repeated
            ),
            "the dataset keeps a state of its own": inline and before.values != after.values,
            "a worker could not hand its batches on": inline and not (is_plain and _pickles(item)),
        }
        doubts = {
            "the dataset is iterable": self._is_stream,
            "the dataset draws random numbers": before.generators != after.generators,
            "the loader's sampler would draw its random numbers sooner": self._sampler_draws,
            "the dataset gives another item each time": not is_repeated,
            "the dataset keeps a state of its own": before.values != after.values,
            "the dataset keeps something from its first item": untouched.values != before.values,
            "the dataset opens a slide on first use, which the loop would then find unopened": (
                inline and not untouched.has_handles_of(after)
            ),
            "the loader gives its batches in any order": not getattr(loader, "in_order", True),
            "the loader keeps its workers between passes": loader.persistent_workers,
            "the loader's worker_init_fn would now be run": inline and loader.worker_init_fn,
            "workers would share a connection that is open": inline and after.has_socket,
            "the dataset holds too much to check": not after.is_whole,
            "the transform may round otherwise on a worker's one thread": (
                inline and self._threads > 1 and self._calls.may_round
            ),
        }
        return Trial(
            next(filter(harms.get, harms), None),
            next(filter(doubts.get, doubts), None),
            count * count_bytes(item)
            if is_plain and not any(map(_overlaps, arrays_in(item)))
            else 0,
            room.kib_field("/proc/self/smaps_rollup", "Private_Dirty"),
        )

    def _start_worker(self, number: int) -> None:
        workers, dataset = self._torch.utils.data._utils.worker, self._loader.dataset
        workers._worker_info = workers.WorkerInfo(id=number, num_workers=2, seed=0, dataset=dataset)
        if self._loader.worker_init_fn and not self._is_inline:
            self._loader.worker_init_fn(number)

    def _fetch(self, indices: Any) -> Any:
        loader = self._loader
        fetcher = self._torch.utils.data.dataloader._DatasetKind.create_fetcher(
            loader._dataset_kind, loader.dataset, loader._auto_collation, self._collate, False
        )
        with self._calls.noting():
            item = fetcher.fetch(indices)
        self._has_moved |= self._copy.has_moved
        return item

    def _collate(self, items: Any) -> Any:
        """In a worker it would ask for shared memory, which the copy may not have."""
        workers = self._torch.utils.data._utils.worker
        info, workers._worker_info = workers._worker_info, None
        try:
            return self._loader.collate_fn(items)
        finally:
            workers._worker_info = info

    def _is_plain(self, array: Any) -> bool:
        if not isinstance(array, self._torch.Tensor):
            return True
        return array.device.type == "cpu" and not (array.is_sparse or array.grad_fn)

    def _state(self) -> fingerprints.State:
        return fingerprints.State(self._loader.dataset, self._loader.collate_fn)


def _overlaps(array: Any) -> bool:
    """An expanded tensor cannot be pinned."""
    return hasattr(array, "stride") and 0 in array.stride()


def _pickles(item: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(item))
    except Exception:
        return False
    return True
