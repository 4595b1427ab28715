"""A file that shows other processes, on any machine that shares its folder, that this one lives.

It needs no lock. On one machine the process is looked up, and elsewhere the file's date tells.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from wsiprof.system.atomic import pid_space, written_whole

#: The hidden folder in which runs that share a folder leave notes for each other.
NOTES = ".wsiprof"
_BEAT_SECONDS = 10
#: Longer than NFS keeps a file's attributes, which is a minute at most by default.
SILENT_SECONDS = 120
_CREATE_TRIES = 5


class _Owner(msgspec.Struct):
    space: str
    pid: int
    started: str | None
    says: Any


class Presence:
    """Lasts until it is closed, or its process ends. `says` is whatever others should know."""

    def __init__(self, path: Path, says: object) -> None:
        self.path = path
        owner = _Owner(pid_space(), os.getpid(), _start_time(os.getpid()), says)
        self._content = msgspec.json.encode(owner)
        self._closed = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="presence", daemon=True)
        write_note(path, self._content)
        self._beating.start()

    def close(self) -> None:
        self._closed.set()
        self._beating.join()
        with suppress(OSError):
            self.path.unlink()

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            with suppress(OSError):
                try:
                    os.utime(self.path)
                except FileNotFoundError:  # After a long pause, somebody took this one for dead.
                    write_note(self.path, self._content)


def said_by_living(path: Path, ours: Path) -> Any:
    """What the owner of a presence says, or None if it has gone. `ours` is our own, beside it."""
    try:
        owner = msgspec.json.decode(path.read_bytes(), type=_Owner)
    except (OSError, msgspec.DecodeError):
        return None
    if owner.space == pid_space() and owner.started:
        return owner.says if _start_time(owner.pid) == owner.started else None
    return None if is_silent(path, ours) else owner.says


def is_silent(path: Path, ours: Path) -> bool:
    """Both dates come from the file server, so the machines' clocks need not agree."""
    try:
        return _date(ours) - _date(path) > SILENT_SECONDS
    except OSError:
        return True


def write_note(path: Path, content: bytes) -> None:
    """Whole, and in spite of another run that removes the folder on finding it empty."""
    for tries_left in reversed(range(_CREATE_TRIES)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with written_whole(path) as partial:
                partial.write_bytes(content)
            return
        except (FileNotFoundError, FileExistsError):
            if not tries_left:
                raise


def remove_if_empty(folder: Path) -> None:
    """And those above it, as far as the folder of notes."""
    with suppress(OSError):
        for each in (folder, *folder.parents):
            each.rmdir()
            if each.name == NOTES:
                return


def _date(path: Path) -> float:
    with path.open("rb") as file:  # Opening makes NFS ask the server anew.
        return os.fstat(file.fileno()).st_mtime


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None once it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else fields[18].decode()
