"""Reads trials on stdin, a line each. Events go to one pipe, and a result for each to another."""

import os
import sys

import msgspec

from wsiprof.engine.run.process import become_engine, ending_for
from wsiprof.events import RunClock
from wsiprof.protocol import TrialRequest, TrialResult


def main(events_fd: int, origin: int, results_fd: int) -> None:
    become_engine(events_fd, results_fd)
    from wsiprof.engine.run.emitter import Emitter
    from wsiprof.engine.trials.server import TrialServer

    clock, emitter = RunClock(origin), Emitter(events_fd)
    server = TrialServer(clock, emitter.emit)
    with os.fdopen(results_fd, "wb") as results:
        for line in sys.stdin.buffer:
            trial = msgspec.json.decode(line, type=TrialRequest)
            try:
                result = server.run(trial) if trial.go else server.get_ready(trial)
            except Exception as error:
                end = ending_for(error, clock, server.batch_size)
                message = (end.message or "").removesuffix("; the session has the traceback")
                result = TrialResult(error=message, rejected=end.rejected)
            emitter.flush()
            results.write(msgspec.json.encode(result) + b"\n")
            results.flush()
            if result.error:
                return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
