"""How often the user or a scheduler has asked a recording to stop."""

import signal
import time

# A scheduler signals every process of a job, and launchers, shells and the viewer pass it on.
_ECHO_SECONDS = 5.0


class StopRequests:
    """`note` is a signal handler. The echoes of one request count once, but each Ctrl-C counts."""

    def __init__(self) -> None:
        self.count = 0
        self._first_at = 0.0

    def note(self, number: int, _: object) -> None:
        if not self.count:
            self.count, self._first_at = 1, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() > self._first_at + _ECHO_SECONDS:
            self.count += 1
