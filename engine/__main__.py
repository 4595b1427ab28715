"""The engine's process. The recorder starts it, sends the run on stdin and reads its events."""

import os
import signal
import sys
import traceback

import msgspec

from wsiprof import children
from wsiprof.config import Settings
from wsiprof.errors import InputError, RunError, first_line
from wsiprof.events import End, RunClock
from wsiprof.hooks.tracer import allow_stack_dumps


def main(events_fd: int, origin: int) -> None:
    children.die_with_parent()
    allow_stack_dumps()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(events_fd, False)
    # Imported late, so that the process is tied to its parent before anything slow happens.
    from wsiprof.engine.emitter import Emitter
    from wsiprof.engine.pipeline import Pipeline

    settings, paths = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Settings, list[str]])
    clock, emitter = RunClock(origin), Emitter(events_fd)
    pipeline = Pipeline(settings, paths, clock, emitter.emit)
    try:
        end = pipeline.run()
    except InputError as error:
        end = End(t=clock.now(), status="failed", message=str(error), rejected=True)
    except RunError as error:
        end = End(t=clock.now(), status="failed", message=str(error))
    except Exception as error:
        message = _explain(error, pipeline.batch_size)
        end = End(t=clock.now(), status="failed", message=message, traceback=traceback.format_exc())
    emitter.emit(end)
    emitter.close()


def _explain(error: Exception, batch_size: int | None) -> str:
    kind = type(error).__name__
    if kind == "OutOfMemoryError" and batch_size and batch_size > 1:
        return f"the GPU ran out of memory; try --batch-size {batch_size // 2}"
    return f"the engine failed with {kind}: {first_line(error)}; the session has the traceback"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
