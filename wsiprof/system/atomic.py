"""Files that appear whole or not at all, and the scraps that a killed writer leaves."""

import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_SCRAP = re.compile(r"\.wsiprof-([0-9a-f]{8})-(\d+)-[0-9a-f]{12}\.(partial|stage)")
# Whether a process on another machine lives cannot be told, but no file takes this long to write.
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a name to write to, which replaces `path` if the block ends without an error."""
    partial = scratch_path(path.parent, "partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def scratch_path(folder: Path, kind: str) -> Path:
    """A hidden name that says whose it is, so that a later process can clear it away."""
    sweep(folder.absolute())
    return folder / f".wsiprof-{pid_space()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.{kind}"


@cache  # Once is enough, and a folder of embeddings is slow to list.
def sweep(folder: Path) -> None:
    """Remove what killed processes left here."""
    with suppress(OSError):
        for scrap in filter(None, (_SCRAP.fullmatch(entry.name) for entry in folder.iterdir())):
            path, (space, pid, kind) = folder / scrap[0], scrap.groups()
            with suppress(OSError):
                if space == pid_space():
                    abandoned = _has_gone(int(pid))
                else:
                    age = time.time() - path.stat().st_mtime
                    abandoned = kind == "partial" and age > _ABANDONED_SECONDS
                if abandoned:
                    shutil.rmtree(path) if kind == "stage" else path.unlink()


def _has_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return True
    return False


@cache
def pid_space() -> str:
    """The same for processes that see each other's ids: those of one boot and one container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        container = Path("/proc/self/ns/pid").readlink()
    except OSError:
        return uuid.uuid4().hex[:8]
    return f"{zlib.crc32(boot.encode() + bytes(container)):08x}"
