"""`--stage`: copies of the slides on fast storage, for the length of a run."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wsiprof.errors import InputError, first_line
from wsiprof.events.facts import Staging
from wsiprof.inputs.slide_files import MANY_FILES, ORIGIN_NOTE, files_of
from wsiprof.inputs.slide_stamps import file_stamp
from wsiprof.system.atomic import scratch_path
from wsiprof.units import MIB, size

_CHUNK_BYTES = 16 * MIB


@contextmanager
def staged(
    paths: list[str], folder: str | None, stop: Callable[[], object] = bool
) -> Iterator[tuple[list[str], Staging | None]]:
    """The paths to read, and what copying took. Raises `KeyboardInterrupt` once `stop` is true."""
    if folder is None:
        yield paths, None
        return
    # Each has a folder of its own, since a slide list may give different ids to one name.
    files = [
        (file, str(number) / name)
        for number, path in enumerate(paths)
        for file, name in _files_of(Path(path))
    ]
    # Naming it first clears away the copies of a run that was killed, which may make the room.
    root = scratch_path(Path(folder).absolute(), "stage")
    try:
        needed, free = sum(file.stat().st_size for file, _ in files), shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"--stage {folder} has {size(free)} free, and the slides take {size(needed)};"
                " choose another folder"
            )
        root.mkdir(0o700)
    except OSError as error:
        raise _refusal(folder, error) from None
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        began = time.monotonic()
        try:
            for file, name in files:
                _copy(file, Path(root, name), stop)
            to_read = [_path_to_read(path, root / str(n)) for n, path in enumerate(paths)]
        except OSError as error:
            raise _refusal(folder, error) from None
        staging = Staging(folder=folder, bytes=needed, seconds=time.monotonic() - began)
        yield to_read, staging


def _path_to_read(slide: str, folder: Path) -> str:
    """A slide that is missing has no copy, and is to fail under its own name."""
    if not (copy := folder / Path(slide).name).exists():
        return slide
    (folder / ORIGIN_NOTE).write_bytes(os.fsencode(Path(slide).absolute()))
    return str(copy)


def _refusal(folder: str, error: OSError) -> InputError:
    reason = first_line(error)
    return InputError(f"cannot stage in {folder}: {reason}; give a folder that exists and has room")


def _files_of(slide: Path) -> list[tuple[Path, Path]]:
    """Each file, and its name among the copies."""
    files = [file for file in files_of(str(slide)) if file.is_file()]
    if slide.suffix.lower() == ".mrxs":
        data = slide.resolve().with_suffix("")
        inner = [(file, slide.stem / file.relative_to(data)) for file in files if file != slide]
        return [(slide, Path(slide.name)), *inner] if slide in files else []
    if len(files) > 1 or slide.suffix.lower() in MANY_FILES:
        raise InputError(
            f"--stage cannot copy {slide.name}, a slide of many files; copy its folder"
        )
    return [(file, Path(file.name)) for file in files]


def _copy(source: Path, target: Path, stop: Callable[[], object]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    status = source.stat()  # By which --resume knows a slide.
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(_CHUNK_BYTES):
            if stop():
                raise KeyboardInterrupt
            writer.write(chunk)
    if file_stamp(source) != [status.st_size, status.st_mtime_ns]:
        raise InputError(f"{source} changed while it was staged; run again once it is whole")
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
