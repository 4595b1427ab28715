"""The engine's process. The recorder starts it, sends the run on stdin and reads its events."""

import sys

import msgspec

from wsiprof.engine.run.process import become_engine, ending_for
from wsiprof.events import RunClock
from wsiprof.protocol import RunRequest


def main(events_fd: int, origin: int) -> None:
    become_engine(events_fd)
    from wsiprof.engine.run.emitter import Emitter
    from wsiprof.engine.run.pipeline import Pipeline

    request = msgspec.json.decode(sys.stdin.buffer.read(), type=RunRequest)
    clock, emitter = RunClock(origin), Emitter(events_fd)
    pipeline = Pipeline(request, clock, emitter.emit)
    try:
        end = pipeline.run()
    except Exception as error:
        end = ending_for(error, clock, pipeline.batch_size)
    emitter.emit(end)
    emitter.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
