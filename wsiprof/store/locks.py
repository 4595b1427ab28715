"""Who may write to a path: the locks that recorders hold, and the check of every `--out`."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from wsiprof.errors import InputError, first_line
from wsiprof.inputs.slide_names import EXTENSIONS

_TURN_SECONDS = 2.0


def is_locked(fd: int) -> bool | None:
    """Whether a recorder holds this file, or None if its file system cannot say."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False


def lock(fd: int) -> None:
    with suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(fd, fcntl.LOCK_EX)


def check_out(path: Path, force: bool) -> None:
    """Raises `InputError` unless `path` is free, or may be replaced."""
    if not os.path.lexists(path):
        return
    try:
        if not path.is_file():
            raise InputError(f"--out {path} is not a regular file; give a file name")
        with path.open("rb") as file:
            # A recorder that has just swapped in another file has let go of this one.
            if is_locked(file.fileno()) or not is_at(file.fileno(), path):
                raise InputError(f"{path} is being recorded right now; choose another --out")
    except OSError as error:
        raise unwritable(path, error) from None
    if not force:
        raise InputError(f"{path} exists; pass --force to replace it, or choose another --out")


def keep_off_inputs(path: Path, inputs: Iterable[str], what: str = "a slide or an input") -> None:
    """Not even --force may replace a slide, or anything else that the command reads."""
    if path.name.lower().endswith(EXTENSIONS):
        raise InputError(f"--out {path} is named like a slide; choose another name")
    for other in inputs if os.path.lexists(path) else ():
        same = False
        with suppress(OSError, ValueError):  # It may be on another machine, or be no path.
            same = path.samefile(other)
        if same:
            raise InputError(f"--out {path} names {what}; choose another name")


def is_at(fd: int, path: Path) -> bool:
    return os.path.samestat(os.fstat(fd), path.stat())


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {path}: {first_line(error)}; choose another --out")


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Makes checking a path, creating it and locking it one step for recorders that race."""
    with ExitStack() as stack:
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            # The wait is bounded, since a job may itself be run under `flock FOLDER`.
            deadline = time.monotonic() + _TURN_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
