"""A DataLoader's workers, prefetching and pinning.

They are changed only while the loader starts, so the script still sees the values that it gave.
"""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from typing import Any

from .. import jobs
from ..guard import hide_frame
from . import own_code, pinning, request, room, slide_reads
from .probation import Probation
from .trial import Trial, try_dataset

SETTINGS = ("num_workers", "prefetch_factor", "pin_memory")
HOOK = request.Change(*SETTINGS)
_USUAL_PREFETCH = 2
# Of the free memory. A worker's caches of decoded blocks have a quarter of it besides.
_MEMORY_SHARE, _SHM_SHARE = 0.5, 0.9
_MOST_A_CORE = 1.25
Values = dict[str, Any]


def install(torch: Any) -> None:
    if not (request.SAFE or any(map(request.asked, SETTINGS))):
        return
    original = torch.utils.data.DataLoader.__iter__

    @functools.wraps(original)
    def start(loader: Any) -> Any:
        try:
            if plan := HOOK.call(_plan, torch, loader):
                iterator = _start_changed(torch, original, loader, *plan)
                if iterator is not None:
                    return iterator
            return original(loader)
        except BaseException as error:
            hide_frame(error)
            raise

    torch.utils.data.DataLoader.__iter__ = start


def _start_changed(torch: Any, start: Any, loader: Any, values: Values, note: str | None) -> Any:
    """None if it cannot start like that."""
    own = {name: getattr(loader, name) for name in values}
    generator = loader.generator or torch.default_generator
    drawn, probation = generator.get_state(), None
    try:
        if "num_workers" in values and not request.asked("num_workers"):
            restart = functools.partial(_start_with, type(loader)._get_iterator, loader)
            probation = Probation(torch, loader, restart)
        iterator = _start_with(start, loader, values | (probation.values if probation else {}))
        if probation:
            probation.begin(iterator)
    except Exception as error:
        HOOK.fail(error)
        generator.set_state(drawn)
        return None
    if values.get("num_workers") and not own["num_workers"]:
        HOOK.call(_unshare_batches, torch, iterator)
    if probation and values.get("pin_memory", loader.pin_memory) and torch.cuda.is_initialized():
        HOOK.call(_prepare_pinning, torch, loader, iterator, values["num_workers"])
    for name in SETTINGS:
        if name in values and (request.asked(name) or own[name] not in (None, values[name])):
            request.applied(name, values[name], note if name == "num_workers" else None)
    return iterator


def _prepare_pinning(torch: Any, loader: Any, iterator: Any, workers: int) -> None:
    if (size := try_dataset(torch, loader).batch_bytes) and iterator._pin_memory:
        pinning.prepare_buffers(torch, iterator, workers, size)


def _start_with(start: Any, loader: Any, values: Values) -> Any:
    own = {name: getattr(loader, name) for name in values}
    try:
        for name, value in values.items():
            object.__setattr__(loader, name, value)  # A loader's own refuses a new sampler.
        return start(loader)
    finally:
        for name, value in reversed(own.items()):
            object.__setattr__(loader, name, value)


def _unshare_batches(torch: Any, iterator: Any) -> None:
    """A worker's tensor holds a file open, and a script that had no workers may keep them all."""
    iterator.__class__ = _unsharing(torch, iterator.__class__)


@functools.cache
def _unsharing(torch: Any, kind: Any) -> type:
    def unshared(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.clone() if value.is_shared() else value
        if isinstance(fields := getattr(value, "__dict__", None), dict):  # As of a dataclass.
            fields.update(
                {n: unshared(v) for n, v in fields.items() if isinstance(v, torch.Tensor)}
            )
        return value

    def _next_data(iterator: Any) -> Any:
        return torch.utils._pytree.tree_map(unshared, kind._next_data(iterator))

    return type(kind.__name__, (kind,), {"_next_data": _next_data})


def _plan(torch: Any, loader: Any) -> tuple[Values, str | None] | None:
    """The values to set, and what the user should know of the workers."""
    if jobs.in_loader() or getattr(loader, "_iterator", None) is not None:
        return None  # A loader within a dataset, or one whose workers persist.
    room.claim_share()
    slide_reads.READER.call(slide_reads.load_server)  # Or each worker would, for each loader.
    free = room.measure()
    values, trial = _plan_workers(torch, loader, free)
    workers = values.get("num_workers", loader.num_workers)
    if request.asked("prefetch_factor") and not workers:
        request.declined("prefetch_factor", "the loader has no workers")
    if request.SAFE or request.asked("pin_memory"):
        queued = workers * (values.get("prefetch_factor") or loader.prefetch_factor or 0)
        values |= _plan_pinning(torch, loader, queued, free, trial)
    doubt = trial and trial.doubt
    return (values, doubt and f"results may change, as {doubt}") if values else None


def _plan_workers(torch: Any, loader: Any, free: room.Room) -> tuple[Values, Trial | None]:
    own, count, depth = loader.num_workers, *map(request.asked, SETTINGS[:2])
    is_ours = count is None and request.SAFE
    workers = _useful_workers(torch, loader, free.cores) if is_ours else int(count or own)
    prefetch = int(depth or loader.prefetch_factor or _USUAL_PREFETCH)
    trial = None
    if workers != own:
        trial = _try(torch, loader) if workers else Trial(None, "the loop now reads for itself")
        refusal = trial.harm or (trial.doubt if is_ours else None)
        is_risky = bool(refusal)
        if not refusal and workers > own:
            most = _most_workers(trial, prefetch, free)
            if is_ours and not depth and most < workers:
                prefetch, most = 1, _most_workers(trial, 1, free)
            if most <= own or not (is_ours or most >= workers):
                refusal = "there is too little memory or /dev/shm for their batches"
            workers = min(workers, most)
        if refusal:
            request.declined("num_workers", refusal, for_results=is_risky)
            workers, count, trial = own, None, trial._replace(doubt=None)
            prefetch = int(depth or loader.prefetch_factor or _USUAL_PREFETCH)
    elif is_ours:
        request.declined("num_workers", "more would have no core, or no batch to make")
    values: Values = {"num_workers": workers} if count or workers != own else {}
    if workers and (depth or workers != own):
        values["prefetch_factor"] = prefetch
    if workers and not own:  # As in the trial. Any other way would run the script again.
        values["multiprocessing_context"] = "fork"
    if own and not workers:
        values["timeout"] = 0
    return values, trial


def _useful_workers(torch: Any, loader: Any, cores: int) -> int:
    batches = cores
    with suppress(TypeError):  # Its sampler may have no length.
        batches = cores if loader._dataset_kind else len(loader)
    # A model on the CPU needs cores too, and its threads all wait for the one that is displaced.
    spare = cores // 2
    if torch.cuda.is_initialized():
        # A few batches left over would take a whole round, in which most cores stand idle.
        evenly = -(-batches // max(1, batches // cores))
        spare = evenly if evenly <= _MOST_A_CORE * cores else cores
    return int(max(loader.num_workers, min(spare, batches) if min(cores, batches) > 1 else 0))


def _try(torch: Any, loader: Any) -> Trial:
    if sys.modules["multiprocessing"].current_process().daemon:
        return Trial("the loop runs in a pool's process, which may start no others")
    if not request.asked("num_workers") and loader._dataset_kind:
        return Trial(None, "the dataset is iterable")
    return try_dataset(torch, loader)


def _most_workers(trial: Trial, prefetch: int, free: room.Room) -> int:
    """Each has its batches in /dev/shm, and the items of the next, and a pinned copy may follow."""
    queued = max(1, prefetch * trial.batch_bytes)
    in_memory = _MEMORY_SHARE * free.memory / (trial.worker_bytes + trial.batch_bytes + queued)
    return int(min(in_memory, (_SHM_SHARE * free.shm - trial.batch_bytes) / queued))


def _plan_pinning(
    torch: Any, loader: Any, queued: int, free: room.Room, trial: Trial | None
) -> Values:
    given = request.asked("pin_memory")
    if given == "false":
        return {"pin_memory": False}
    if loader.pin_memory:
        reason = "the loader already pins its batches"
    # Pinning opens the current GPU, which would take memory on one that the job does not use.
    elif not (torch.cuda.is_initialized() and torch.cuda.memory_allocated()):
        reason = "the job has nothing on its current GPU"
    elif given:
        return {"pin_memory": True}
    elif not queued:
        reason = "with no workers, the loop would have to pin the batches itself"
    elif hazard := own_code.pinning_hazard():
        reason = hazard
    elif not (size := (trial or _try(torch, loader)).batch_bytes):
        reason = "it is not known how large the batches are, or whether they can be pinned"
    # Torch rounds pinned buffers up to a power of two.
    elif 2 * queued * size > free.memory / 4:
        reason = "there is too little memory to pin the queue of batches"
    else:
        return {"pin_memory": True}
    request.declined("pin_memory", reason)
    return {}
