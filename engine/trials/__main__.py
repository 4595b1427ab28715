"""Reads orders on stdin, a line each. Events go to one pipe, and an outcome for each to another."""

import os
import sys

import msgspec

from wsiprof.engine.run.process import become_engine, ending_for
from wsiprof.events import RunClock
from wsiprof.protocol import TrialRequest, TrialResult


def main(events_fd: int, origin: int, outcomes_fd: int) -> None:
    become_engine(events_fd, outcomes_fd)
    from wsiprof.engine.run.emitter import Emitter
    from wsiprof.engine.trials.server import TrialServer

    clock, emitter = RunClock(origin), Emitter(events_fd)
    rig = TrialServer(clock, emitter.emit)
    with os.fdopen(outcomes_fd, "wb") as outcomes:
        for line in sys.stdin.buffer:
            order = msgspec.json.decode(line, type=TrialRequest)
            try:
                outcome = rig.run(order) if order.go else rig.get_ready(order)
            except Exception as error:
                end = ending_for(error, clock, rig.batch_size)
                message = (end.message or "").removesuffix("; the session has the traceback")
                outcome = TrialResult(error=message, rejected=end.rejected)
            emitter.flush()
            outcomes.write(msgspec.json.encode(outcome) + b"\n")
            outcomes.flush()
            if outcome.error:
                return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
