"""Finds out whether a dataset gives the same items with another number of workers.

No rule about classes can tell, so a few items are fetched. That is done in a forked copy of the
process, which leaves the job's own dataset and random numbers as they were.
"""

from __future__ import annotations

import marshal
import os
import random
import re
import select
import signal
import sys
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from .. import channel
from ..batches import count_bytes
from . import fingerprints, room

_PATIENCE_SECONDS = 30
# Their rounding depends on how torch divides a tensor among its threads, and a worker has one.
_ROUNDS_BY_THREADS = re.compile(
    r"(^|_)(sum|mean|std|var|norm|prod|cumsum|b?mm|matmul|einsum|dot|linear|conv\dd|softmax"
    r"|pow|exp|log|sigmoid|tanh|lstsq|svd|eigh?|interpolate)(_|$)"
)


class Trial(NamedTuple):
    """`harm` is why more workers would spoil the job, and `doubt` why its results may change."""

    harm: str | None
    doubt: str | None = None
    batch_bytes: int = 0
    worker_bytes: int = 0


def try_dataset(torch: Any, loader: Any) -> Trial:
    answer, reply = os.pipe()
    try:
        if not (pid := os.fork()):
            try:
                os.write(reply, marshal.dumps(tuple(_in_the_copy(torch, loader))))
            finally:
                os._exit(0)
    finally:
        os.close(reply)
    try:
        waiting = select.poll()
        waiting.register(answer)
        if not waiting.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError(f"the dataset gave no item in {_PATIENCE_SECONDS} s")
        told = os.read(answer, channel.MAX_WRITE)
        return Trial(*marshal.loads(told)) if told else Trial("the dataset crashes in a worker")
    finally:
        os.close(answer)
        with suppress(ProcessLookupError, ChildProcessError):  # The script may reap it.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _in_the_copy(torch: Any, loader: Any) -> Trial:
    channel.mute()
    for fd in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    places, threads = _file_places(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _examine(torch, loader, places, threads)
    except BaseException as error:
        return Trial(f"the dataset fails in a worker, with {type(error).__name__}")
    finally:
        for fd, place in places.items():  # They are shared with the job.
            with suppress(OSError):
                if os.lseek(fd, 0, os.SEEK_CUR) != place:
                    os.lseek(fd, place, os.SEEK_SET)


def _examine(torch: Any, loader: Any, places: dict[int, int], threads: int) -> Trial:
    dataset, was_inline = loader.dataset, not loader.num_workers
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    wanted = next(iter(loader._index_sampler))
    count = len(wanted) if loader._auto_collation else 1
    first, last = ([wanted[0]], [wanted[-1]]) if loader._auto_collation else (wanted, wanted)
    module = vars(sys.modules[type(dataset).__module__])
    roots = dataset, loader.collate_fn, *module.values()
    calls: set[str] = set()
    moved: list[bool] = []

    def fetch(worker: int, indices: Any) -> Any:
        info = torch.utils.data._utils.worker
        info._worker_info = info.WorkerInfo(id=worker, num_workers=2, seed=0, dataset=dataset)
        if loader.worker_init_fn and not was_inline and (is_stream or not moved):
            loader.worker_init_fn(worker)
        fetcher = torch.utils.data.dataloader._DatasetKind.create_fetcher(
            loader._dataset_kind, dataset, loader._auto_collation, loader.collate_fn, False
        )
        with _noting(torch, calls):
            item = fetcher.fetch(indices)
        moved.append(any(places.get(fd, at) != at for fd, at in _file_places().items()))
        return item

    def state() -> tuple[object, object]:
        generators, values = fingerprints.of_state(*roots)
        return [*generators, *_global_generators(torch)], values

    item = fetch(0, first)
    before = state()  # By now it has opened what it opens once.
    if not is_stream:
        fetch(0, last)
    is_repeated = fingerprints.of_item(fetch(1, first)) == fingerprints.of_item(item)
    after = state()
    harms = {
        "the dataset reads through an open file, whose position workers would share": any(moved),
        "each worker would repeat the whole of this iterable dataset": is_stream and is_repeated,
    }
    doubts = {
        "the dataset is iterable": is_stream,
        "the dataset draws random numbers": before[0] != after[0],
        "the dataset gives another item each time": not is_repeated,
        "the dataset keeps a state of its own": was_inline and before[1] != after[1],
        "the loader's worker_init_fn would now be run": was_inline and loader.worker_init_fn,
        "the transform's arithmetic is rounded otherwise on a worker's one thread": (
            was_inline and threads > 1 and any(map(_ROUNDS_BY_THREADS.search, calls))
        ),
    }
    return Trial(
        next(filter(harms.get, harms), None),
        next(filter(doubts.get, doubts), None),
        count * count_bytes(item),
        room.kib_field("/proc/self/smaps_rollup", "Private_Dirty"),
    )


def _global_generators(torch: Any) -> list[object]:
    numpy = sys.modules.get("numpy")
    states = [torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()]
    return [fingerprints.of_item(state) for state in states]


def _noting(torch: Any, calls: set[str]) -> Any:
    """A context that notes the names of the torch functions that are called in it."""
    if not hasattr(torch.overrides, "TorchFunctionMode"):
        calls.add("sum")  # Before torch 1.13 they cannot be seen, so the worst is assumed.
        return nullcontext()

    class Noting(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            calls.add(getattr(call, "__name__", ""))
            return call(*args, **(kwargs or {}))

    return Noting()


def _file_places() -> dict[int, int]:
    """The position of each file that is open for reading alone."""
    places = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            is_written = os.lstat(f"/proc/self/fd/{fd}").st_mode & 0o200
            if os.path.isfile(f"/proc/self/fd/{fd}") and not is_written:
                places[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return places
