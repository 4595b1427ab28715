"""How an engine's process begins, and how it words its failures."""

import os
import signal
import traceback

from wsiprof import children
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import End, RunClock
from wsiprof.hooks.tracer import allow_stack_dumps


def become_engine(*pipes: int) -> None:
    """Call this before any slow import, so that the process is soon tied to its parent."""
    children.die_with_parent()
    allow_stack_dumps()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for fd in pipes:
        os.set_inheritable(fd, False)


def ending_for(error: Exception, clock: RunClock, batch_size: int | None) -> End:
    if isinstance(error, InputError | RunError):
        rejected = isinstance(error, InputError)
        return End(t=clock.now(), status="failed", message=str(error), rejected=rejected)
    kind = type(error).__name__
    message = f"the engine failed with {kind}: {first_line(error)}; the session has the traceback"
    if kind == "OutOfMemoryError" and batch_size and batch_size > 1:
        message = f"the GPU ran out of memory; try --batch-size {batch_size // 2}"
    return End(t=clock.now(), status="failed", message=message, traceback=traceback.format_exc())
