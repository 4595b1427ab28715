"""The file system that a path is on."""

import os
from functools import lru_cache
from pathlib import PurePath

import psutil


def file_system(path: str) -> tuple[str, str] | None:
    """Its type and its mount point. The file itself is not opened."""
    return _of_folder(str(PurePath(os.path.realpath(path)).parent)) if path[:1] == "/" else None


@lru_cache(maxsize=256)
def _of_folder(folder: str) -> tuple[str, str] | None:
    # Of two mounts in one place, the later hides the earlier.
    mounts = reversed(psutil.disk_partitions(all=True))
    around = (mount for mount in mounts if PurePath(folder).is_relative_to(mount.mountpoint))
    mount = max(around, key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.fstype, mount.mountpoint) if mount else None
