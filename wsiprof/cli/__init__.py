"""The `wsiprof` command. Each verb imports its own libraries only when it runs."""

import os
import sys
from typing import NoReturn

from cyclopts import App, CycloptsError

from wsiprof import __version__
from wsiprof.cli import commands
from wsiprof.errors import InputError, RunError
from wsiprof.units import printable

app = App(
    name="wsiprof",
    help="A live terminal profiler for whole-slide image inference. Start with `wsiprof demo`.",
    version=__version__,
    result_action="return_value",
)
for position, command in enumerate(commands.ALL):
    app.command(command, sort_key=position)


def main() -> NoReturn:
    try:
        code = app(exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        _fail(f"{' '.join(str(error).split()).rstrip('.')} (see --help)", 2)
    except InputError as error:
        _fail(str(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:  # Whoever was reading, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    sys.exit(code or 0)


def _fail(message: str, code: int) -> NoReturn:
    print(f"wsiprof: {printable(message)}", file=sys.stderr)
    sys.exit(code)
