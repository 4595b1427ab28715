"""How an engine's process begins, and how it words its failures."""

import os
import re
import signal
import traceback

from wsiprof.errors import InputError, RunError
from wsiprof.events import End, RunClock
from wsiprof.hooks.shared.ptrace import allow_stack_dumps
from wsiprof.system import children, shortages

# Only torch's own allocator raises OutOfMemoryError. The runtime and its libraries just say so.
_OUT_OF_GPU_MEMORY = re.compile(r"CUDA (\w+ )?error: out of memory|CU\w+_STATUS\w*_ALLOC\w*_FAILED")


def become_engine(*pipes: int) -> None:
    """Call this before any slow import, so that the process is soon tied to its parent."""
    children.die_with_parent()
    allow_stack_dumps()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for fd in pipes:
        os.set_inheritable(fd, False)


def ending_for(error: Exception, clock: RunClock, batch_size: int | None) -> End:
    """`batch_size` is None until the model has been loaded."""
    if _ran_out_of_gpu_memory(error):
        message = f"the GPU ran out of memory{_memory_advice(batch_size)}"
    elif shortage := shortages.explain(error):
        message = shortage
    elif isinstance(error, InputError | RunError):
        rejected = isinstance(error, InputError)
        return End(t=clock.now(), status="failed", message=str(error), rejected=rejected)
    else:
        reason = children.describe_error(error)
        message = f"the engine failed with {reason}; the session has the traceback"
    return End(t=clock.now(), status="failed", message=message, traceback=traceback.format_exc())


def _ran_out_of_gpu_memory(error: BaseException | None) -> bool:
    """It may have been reworded on its way here, as a model that cannot be built or run."""
    if error is None:
        return False
    found = type(error).__name__ == "OutOfMemoryError" or _OUT_OF_GPU_MEMORY.search(str(error))
    return bool(found) or _ran_out_of_gpu_memory(error.__context__)


def _memory_advice(batch_size: int | None) -> str:
    if batch_size and batch_size > 1:
        return f"; try --batch-size {batch_size // 2}"
    when = "even with --batch-size 1" if batch_size else "loading the model, at any batch size"
    return f" {when}; see what else holds it with nvidia-smi, or choose another --device or --model"
