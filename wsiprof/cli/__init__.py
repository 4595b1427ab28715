"""The `wsiprof` command. Each verb imports its own libraries only when it runs."""

import signal
import sys
from typing import NoReturn

from wsiprof.cli.streams import harden_streams
from wsiprof.errors import InputError, RunError
from wsiprof.system import shortages
from wsiprof.units import printable


def main() -> NoReturn:
    harden_streams()
    try:
        shortages.load_numpy_alone()
        # Imported here, so that an early Ctrl-C is caught like any other.
        from wsiprof.cli.commands import dispatch

        code = dispatch()
        sys.stdout.flush()
    except (InputError, RunError) as error:
        print(f"wsiprof: {printable(str(error))}", file=sys.stderr)
        code = error.exit_code
    except (RuntimeError, OSError, MemoryError) as error:
        if (shortage := shortages.explain(error)) is None:
            raise
        print(f"wsiprof: {shortage}", file=sys.stderr)
        code = 1
    except KeyboardInterrupt:
        code = 130
    # A second Ctrl-C while the interpreter shuts down would print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(code)
