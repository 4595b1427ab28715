"""A process that waits beside a viewer, to put the terminal right if the viewer is killed."""

import os
import pickle
import subprocess
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from wsiprof.system import children
from wsiprof.units import printable

# Keyboard protocol, mouse, focus, paste, resize reports and held frames off. Then the ordinary
# screen, with wrapping, a cursor and plain colours.
_RESET = (
    "\x1b[<u"
    + "".join(f"\x1b[?{mode}l" for mode in (1000, 1003, 1015, 1006, 1016, 1004, 2004, 2048, 2026))
    + "\x1b[?1049l\x1b[?7h\x1b[?25h\x1b[0m"
)
_TERMINAL, _LOCAL_MODES = 1, 3


@contextmanager
def guarded_terminal(last_words: str = "The viewer was killed.") -> Iterator[None]:
    guard = children.spawn(
        "wsiprof.cli.terminal_guard",
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with guard:
        try:
            assert guard.stdin
            guard.stdin.write(pickle.dumps((termios.tcgetattr(_TERMINAL), last_words)))
            guard.stdin.flush()
            yield
        finally:
            guard.kill()


def main() -> None:
    modes, last_words = pickle.loads(sys.stdin.buffer.read())  # Which ends when the viewer does.
    with suppress(OSError, termios.error):  # The terminal may have gone too.
        # A shell that is back at its prompt has set modes of its own, and those allow Ctrl-C.
        if not termios.tcgetattr(_TERMINAL)[_LOCAL_MODES] & termios.ISIG:
            termios.tcsetattr(_TERMINAL, termios.TCSAFLUSH, modes)
        os.write(_TERMINAL, f"{_RESET}\r\n{printable(last_words)}\r\n".encode(errors="replace"))


if __name__ == "__main__":
    main()
